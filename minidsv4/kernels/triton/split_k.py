# mypy: allow-untyped-defs, allow-incomplete-defs
"""Split-K GEMMs with float32 results, for weights with few rows, such as the router's and mHC's.

Their outputs alone would give too few tiles to fill a GPU. So K is cut into *splits*, whose
*partials* are summed by the kernel that reads them next.

The order of that sum follows from the weight's shape alone. The splits are dealt out in turn to a
few *chains*. Each chain's splits are added one after another, and then the chains are added. Few
rows get a program for each split. Many get one for each chain, which writes far less.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.dot import dot
from minidsv4.kernels.triton.launch import launch, pdl_wait

MIN_SPLIT_SIZE = 256
DECODE_BLOCK_M = 16
DECODE_BLOCK_N = 32  # partials are padded to a multiple of this
MAX_PROGRAMS_PER_ROW_TILE = 384
MAX_CHAIN_OUTPUTS = 256  # that a row's chains write together, unless it has only one
MIN_CHAIN_PROGRAMS = 64  # with fewer, the splits get a program each


@dataclass(frozen=True)
class Splits:
    size: int  # along K
    count: int
    num_chains: int  # a power of two
    width: int  # of a partial: the outputs, and padding


@dataclass(slots=True)
class Partials:
    values: Tensor  # float32 [rows, splits or chains, width]
    splits: Splits

    def arguments(self) -> dict[str, Any]:
        """The kernel arguments that `sum_partials` takes."""
        return dict(partials_ptr=self.values, num_partials=self.values.shape[1], SPLITS=self.splits)


@functools.cache
def choose_splits(num_outputs: int, in_features: int) -> Splits:
    num_tiles_n = cdiv(num_outputs, DECODE_BLOCK_N)
    width = num_tiles_n * DECODE_BLOCK_N
    max_count = cdiv(in_features, MIN_SPLIT_SIZE)
    factor = next_power_of_2(cdiv(max_count * num_tiles_n, MAX_PROGRAMS_PER_ROW_TILE))
    size = MIN_SPLIT_SIZE * min(factor, max_count)
    count = cdiv(in_features, size)
    max_chains = max(1, min(count, MAX_CHAIN_OUTPUTS // width))
    return Splits(size, count, num_chains=1 << (max_chains.bit_length() - 1), width=width)


@triton.jit
def _load_tile(ptr, rows, num_rows, start, end, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """[rows, BLOCK_K] from column `start` on, with zeros from `end` on."""
    offs_k = start + tl.arange(0, BLOCK_K)[None, :]
    return tl.load(ptr + rows[:, None] * K + offs_k, (rows[:, None] < num_rows) & (offs_k < end), 0)


@triton.jit
def _accumulate(x, weight, high, low, gram):
    """Add x · weightᵀ to `high` and `low`, and x · xᵀ to `gram`, whose diagonal is Σ x².

    Unlike `tl.sum`, tensor cores add in the same order whatever the tile's shape. Where Σ x² is
    not used, the compiler drops its product.
    """
    gram = dot(x, x.T, gram)
    weight_high = weight.to(x.dtype)
    high = dot(x, weight_high.T, high)
    if x.dtype != weight.dtype:
        # A second bfloat16 product has the next eight bits of float32 weights.
        weight_low = (weight - weight_high.to(tl.float32)).to(x.dtype)
        low = dot(x, weight_low.T, low)
    return high, low, gram


@triton.jit
def _end_split(high, low):
    """high + low. Triton would turn a plain `+` into the accumulator of a short split's product."""
    return tl.fma(low, 1.0, high)


@triton.jit
def _store_partials(
    acc,
    gram,
    partials_ptr,
    offs_m,
    offs_n,
    M,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    SUM_SQUARES: tl.constexpr,
):
    if SUM_SQUARES:
        offs = tl.arange(0, gram.shape[0])
        diagonal = tl.sum(tl.where(offs[:, None] == offs[None, :], gram, 0), 1, keep_dims=True)
        acc = tl.where(offs_n[None, :] == N, diagonal, acc)
    partials = offs_m[:, None] * tl.num_programs(1) + tl.program_id(1)
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < WIDTH)
    tl.store(partials_ptr + partials * WIDTH + offs_n[None, :], acc, mask)


@triton.jit(do_not_specialize=["M"])
def split_k_decode_kernel(
    x_ptr,
    weight_ptr,
    partials_ptr,
    M,
    K: tl.constexpr,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    SUM_SQUARES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid (column tiles, splits, row tiles).

    It runs alongside a decode step's GEMMs, which leave little shared memory, and behind whose
    loads its own must queue. So it fetches the weight a tile ahead, starting before the wait.
    """
    offs_m = tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(1) * SPLITS.size
    end = tl.minimum(start + SPLITS.size, K)
    weight = _load_tile(weight_ptr, offs_n, N, start, end, K, BLOCK_K)
    pdl_wait()

    high = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    low = tl.zeros_like(high)
    gram = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    for offset in range(0, SPLITS.size, BLOCK_K):
        next_weight = _load_tile(weight_ptr, offs_n, N, start + offset + BLOCK_K, end, K, BLOCK_K)
        x = _load_tile(x_ptr, offs_m, M, start + offset, end, K, BLOCK_K)
        high, low, gram = _accumulate(x, weight, high, low, gram)
        weight = next_weight
    acc = _end_split(high, low)
    _store_partials(acc, gram, partials_ptr, offs_m, offs_n, M, N, SPLITS.width, SUM_SQUARES)


@triton.jit(do_not_specialize=["M"])
def split_k_prefill_kernel(
    x_ptr,
    weight_ptr,
    partials_ptr,
    M,
    K: tl.constexpr,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    SUM_SQUARES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid (column tiles, splits or chains, row tiles). The programs take the splits in turn.

    One loop covers all of a program's splits, so that its pipeline never drains.
    """
    TILES_PER_SPLIT: tl.constexpr = SPLITS.size // BLOCK_K
    pdl_wait()
    offs_m = tl.program_id(2).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    num_splits = tl.cdiv(SPLITS.count - tl.program_id(1), tl.num_programs(1))

    high = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    low = tl.zeros_like(high)
    gram = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
    chain_acc = tl.zeros_like(high)
    chain_gram = tl.zeros_like(gram)
    for step in range(num_splits * TILES_PER_SPLIT):
        split = tl.program_id(1) + step // TILES_PER_SPLIT * tl.num_programs(1)
        tile = step % TILES_PER_SPLIT
        k = split * SPLITS.size + tile * BLOCK_K
        x = _load_tile(x_ptr, offs_m, M, k, K, K, BLOCK_K)
        weight = _load_tile(weight_ptr, offs_n, N, k, K, K, BLOCK_K)
        high, low, gram = _accumulate(x, weight, high, low, gram)
        if tile == TILES_PER_SPLIT - 1:
            chain_acc += _end_split(high, low)
            chain_gram += gram
            high = tl.zeros_like(high)
            low = tl.zeros_like(low)
            gram = tl.zeros_like(gram)
    _store_partials(
        chain_acc, chain_gram, partials_ptr, offs_m, offs_n, M, N, SPLITS.width, SUM_SQUARES
    )


def _decode_block_k(weight: Tensor, splits: Splits) -> int:
    """As deep as fits into the shared memory and the registers that a GEMM leaves of an SM."""
    if weight.dtype == torch.float32:
        return 64
    return splits.size if splits.size == MIN_SPLIT_SIZE else 128


def _prefill_tile(num_rows: int, width: int) -> tuple[int, int]:
    """BLOCK_M and BLOCK_N."""
    is_large = width >= 128 and next_power_of_2(num_rows) * width >= 1 << 20
    if is_large and current_gpu().has_async_mma:
        return 128, 128
    return 64, min(width, 64)


def linear_partials(x: Tensor, weight: Tensor, sum_squares: bool = False) -> Partials:
    """The partials of x [rows, in] · weightᵀ. With `sum_squares`, Σ x² follows the outputs."""
    num_rows = x.shape[0]
    out_features, in_features = weight.shape
    splits = choose_splits(out_features + 1 if sum_squares else out_features, in_features)
    num_partials = splits.count
    max_decode_rows = 256 if splits.width <= 64 else 64  # each row tile reads the whole weight
    # Without tensor cores, larger tiles take very long to compile.
    if num_rows <= max_decode_rows or x.dtype == torch.float32:
        kernel = split_k_decode_kernel
        block_m = DECODE_BLOCK_M
        block_n = DECODE_BLOCK_N
        block_k = _decode_block_k(weight, splits)
        num_stages = 1
    else:
        kernel = split_k_prefill_kernel
        block_m, block_n = _prefill_tile(num_rows, splits.width)
        block_k = 128
        num_stages = 3
        num_tiles = cdiv(num_rows, block_m) * cdiv(splits.width, block_n)
        if num_tiles * splits.num_chains >= MIN_CHAIN_PROGRAMS:
            num_partials = splits.num_chains

    values = x.new_empty(num_rows, num_partials, splits.width, dtype=torch.float32)
    launch(
        kernel,
        (cdiv(splits.width, block_n), num_partials, cdiv(num_rows, block_m)),
        x_ptr=x.contiguous(),
        weight_ptr=weight,
        partials_ptr=values,
        M=num_rows,
        K=in_features,
        N=out_features,
        SPLITS=splits,
        SUM_SQUARES=sum_squares,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=8 if block_m == 128 else 4,
        num_stages=num_stages,
    )
    return Partials(values, splits)


@triton.jit
def sum_partials(partials_ptr, num_partials, SPLITS: tl.constexpr, row, offs_n):
    """The outputs `offs_n` of one row.

    Do not specialise on `num_partials`: one compiled kernel must add the chains at every row count.
    """
    NUM_SPLITS: tl.constexpr = SPLITS.count
    NUM_CHAINS: tl.constexpr = SPLITS.num_chains
    chains = tl.arange(0, NUM_CHAINS)[:, None]
    acc = tl.zeros((NUM_CHAINS, offs_n.shape[0]), tl.float32)
    for start in tl.static_range(0, NUM_SPLITS, NUM_CHAINS):
        partials = start + chains
        ptrs = partials_ptr + (row * num_partials + partials) * SPLITS.width + offs_n[None, :]
        acc += tl.load(ptrs, (partials < num_partials) & (offs_n[None, :] < SPLITS.width), 0)
    return tl.sum(acc, 0)


@triton.jit(do_not_specialize=["num_partials"])
def split_k_reduce_kernel(
    partials_ptr,
    num_partials,
    SPLITS: tl.constexpr,
    out_ptr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows, column tiles). One warp sums all partials of BLOCK_N outputs, with no barrier."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    out = sum_partials(partials_ptr, num_partials, SPLITS, row, offs_n)
    tl.store(out_ptr + row * N + offs_n, out, offs_n < N)


def reduce_partials(partials: Partials, out_features: int) -> Tensor:
    """float32 [rows, out_features], where no later kernel sums them."""
    num_rows, num_partials, width = partials.values.shape
    if num_partials == 1 and width == out_features:
        return partials.values[:, 0]
    out = partials.values.new_empty(num_rows, out_features)
    block_n = min(128, next_power_of_2(width))
    launch(
        split_k_reduce_kernel,
        (num_rows, cdiv(out_features, block_n)),
        **partials.arguments(),
        out_ptr=out,
        N=out_features,
        BLOCK_N=block_n,
        num_warps=1,
    )
    return out
