# mypy: allow-untyped-defs, allow-incomplete-defs
"""Split-K GEMMs with float32 results, for weights with few rows: the router's and mHC's.

Their outputs alone would give too few tiles to fill a GPU. The *partials*, float32
[rows, splits, outputs or more], are summed by the kernel that reads them next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.sizes import cdiv
from minidsv4.kernels.triton.dot import dot
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, launch, pdl_wait

BLOCK_N = 32  # partials are padded to a multiple of this
BLOCK_K = 128
BLOCK_SPLITS = tl.constexpr(32)  # that are loaded at once to be summed
MAX_DECODE_ROWS = 256


@triton.jit(do_not_specialize=["M"])
def split_k_gemm_kernel(
    x_ptr,
    weight_ptr,
    partials_ptr,
    M,
    K: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    SUM_SQUARES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid (row tiles, splits, column tiles). The splits take the tiles of K in turn."""
    pdl_wait()
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for k in range(split * BLOCK_K, K, num_splits * BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), 0)
        weight_mask = (offs_n < N) & (offs_k[:, None] < K)
        weight = tl.load(weight_ptr + offs_n * K + offs_k[:, None], weight_mask, 0)
        weight_high = weight.to(x.dtype)
        acc = dot(x, weight_high, acc)
        if x.dtype != weight.dtype:
            # A second bfloat16 product adds the next eight bits of float32 weights.
            weight_low = (weight - weight_high.to(tl.float32)).to(x.dtype)
            acc = dot(x, weight_low, acc)
        squares += x.to(tl.float32) * x.to(tl.float32)

    if SUM_SQUARES:
        acc = tl.where(offs_n == N, tl.sum(squares, 1, keep_dims=True), acc)
    tl.store(partials_ptr + (offs_m * num_splits + split) * PADDED_N + offs_n, acc, offs_m < M)


def split_k_gemm(x: Tensor, weight: Tensor, sum_squares: bool = False) -> Tensor:
    """The partials of x [rows, in] · weightᵀ. With `sum_squares`, Σ x² follows the outputs."""
    num_rows = x.shape[0]
    out_features, in_features = weight.shape
    if num_rows > MAX_DECODE_ROWS:
        block_m = 64
        num_programs = 2 * PROGRAMS_TO_FILL_GPU
        num_stages = 3
    else:
        block_m = 16
        num_programs = PROGRAMS_TO_FILL_GPU
        num_stages = 1  # little shared memory, so that it fits on an SM with a decode step's GEMMs

    num_tiles_m = cdiv(num_rows, block_m)
    num_tiles_n = cdiv(out_features + 1 if sum_squares else out_features, BLOCK_N)
    max_splits = cdiv(in_features, 2 * BLOCK_K)
    num_splits = max(1, min(max_splits, num_programs // (num_tiles_m * num_tiles_n)))
    partials = x.new_empty(num_rows, num_splits, num_tiles_n * BLOCK_N, dtype=torch.float32)
    launch(
        split_k_gemm_kernel,
        (num_tiles_m, num_splits, num_tiles_n),
        x_ptr=x,
        weight_ptr=weight,
        partials_ptr=partials,
        M=num_rows,
        K=in_features,
        N=out_features,
        PADDED_N=num_tiles_n * BLOCK_N,
        SUM_SQUARES=sum_squares,
        BLOCK_M=block_m,
        BLOCK_N=BLOCK_N,
        BLOCK_K=BLOCK_K,
        num_stages=num_stages,
    )
    return partials


def linear_partials(x: Tensor, weight: Tensor) -> Tensor:
    """The partials of x · weightᵀ. A large product is left to cuBLAS, and has one split."""
    # In a decode step, cuBLAS would wait for an SM that it has to itself.
    if x.shape[0] <= 64 and weight.shape[0] <= 4096:
        return split_k_gemm(x, weight)
    if x.dtype == torch.float32:
        return (x @ weight.T)[:, None]
    return torch.mm(x, weight.T, out_dtype=torch.float32)[:, None]


@triton.jit
def sum_partials(
    partials_ptr, row, num_splits, offs_n, PADDED_N: tl.constexpr, BLOCK_SPLITS: tl.constexpr
):
    """The outputs `offs_n` of one row."""
    acc = tl.zeros((BLOCK_SPLITS, offs_n.shape[0]), tl.float32)
    for start in range(0, num_splits, BLOCK_SPLITS):
        offs_split = start + tl.arange(0, BLOCK_SPLITS)[:, None]
        ptrs = partials_ptr + (row * num_splits + offs_split) * PADDED_N + offs_n[None, :]
        acc += tl.load(ptrs, (offs_split < num_splits) & (offs_n < PADDED_N), 0)
    return tl.sum(acc, 0)


@triton.jit(do_not_specialize=["num_splits"])
def split_k_reduce_kernel(
    partials_ptr,
    num_splits,
    out_ptr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows, column tiles). One warp sums all splits of BLOCK_N outputs, with no barrier."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    out = sum_partials(partials_ptr, row, num_splits, offs_n, PADDED_N, BLOCK_SPLITS)
    tl.store(out_ptr + row * N + offs_n, out, offs_n < N)


def reduce_partials(partials: Tensor, out_features: int) -> Tensor:
    """float32 [rows, out_features], where no later kernel sums them."""
    num_rows, num_splits, padded_n = partials.shape
    if num_splits == 1 and padded_n == out_features:
        return partials[:, 0]
    out = partials.new_empty(num_rows, out_features)
    launch(
        split_k_reduce_kernel,
        (num_rows, cdiv(out_features, BLOCK_N)),
        partials_ptr=partials,
        num_splits=num_splits,
        out_ptr=out,
        N=out_features,
        PADDED_N=padded_n,
        BLOCK_N=BLOCK_N,
        num_warps=1,
    )
    return out
