# mypy: allow-untyped-defs, allow-incomplete-defs
"""Projections: which go to the project's GEMMs, and which to cuBLAS."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.cuda import skinny_gemm
from minidsv4.kernels.gemm import Gemm
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.linear import SwiGLU
from minidsv4.kernels.ops.quantization import E4M3, UNQUANTIZED, QuantizedTensor
from minidsv4.kernels.sizes import cdiv
from minidsv4.kernels.triton.gemm import has_cuda_kernels, run_gemm, swiglu_tile, takes_fp8_inputs
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.rounding import quantize_per_token
from minidsv4.kernels.triton.split_k import linear_partials, reduce_partials

MAX_SPLIT_K_FEATURES = 4096  # a weight with more rows fills the GPU without a split


@triton.jit
def swiglu_kernel(
    x_ptr,
    limit,
    alpha,
    up_shift,
    out_ptr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows, channel tiles). A program makes BLOCK_D outputs of twice as many inputs."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1) * BLOCK_D
    offs_in = 2 * start + tl.arange(0, 2 * BLOCK_D)[None, :]
    offs_out = start + tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(x_ptr + row * 2 * WIDTH + offs_in, offs_in < 2 * WIDTH, 0).to(tl.float32)
    out = swiglu_tile(x, limit, alpha, up_shift)
    tl.store(out_ptr + row * WIDTH + offs_out, out, offs_out < WIDTH)


def swiglu(x: Tensor, activation: SwiGLU) -> Tensor:
    num_rows = x.shape[0]
    width = x.shape[1] // 2
    block_d = 512  # a 16-byte load of bfloat16 for each of 128 threads
    out = x.new_empty(num_rows, width)
    launch(
        swiglu_kernel,
        (num_rows, cdiv(width, block_d)),
        x_ptr=x,
        limit=activation.limit,
        alpha=activation.alpha,
        up_shift=activation.up_shift,
        out_ptr=out,
        WIDTH=width,
        BLOCK_D=block_d,
    )
    return out


def linear(x: Tensor, weight: QuantizedTensor, activation: SwiGLU | None = None) -> Tensor:
    gemm = Gemm(x, weight, activation=activation)
    if skinny_gemm.is_skinny(gemm) or is_batch_invariant() or not _suits_scaled_mm(gemm):
        return run_gemm(gemm)

    x_fp8, x_scale = quantize_per_token(x)
    y = torch._scaled_mm(
        x_fp8,
        weight.data.view(E4M3).T,
        scale_a=x_scale,
        scale_b=weight.scale.T,
        out_dtype=x.dtype,
        use_fast_accum=True,
    )
    return swiglu(y, activation) if activation else y


def _suits_scaled_mm(gemm: Gemm) -> bool:
    """cuBLAS's FP8 GEMM takes a scale for each row, and outputs in multiples of 16."""
    suits_shape = gemm.x.dim() == 2 and gemm.out_features % 16 == 0
    return suits_shape and takes_fp8_inputs(gemm.weight) and current_gpu().has_rowwise_scaled_mm


def _prefers_cublas(gemm: Gemm) -> bool:
    """It chooses the order of its sums by the rows, and starts only once earlier kernels end."""
    return not (is_batch_invariant() or (skinny_gemm.is_skinny(gemm) and has_cuda_kernels(gemm)))


def _unquantized_gemm(x: Tensor, weight: Tensor, **fields: Any) -> Gemm:
    # The scale is never read. Any tensor will do, and a new one would cost the host time.
    return Gemm(x, QuantizedTensor(weight, weight, UNQUANTIZED), **fields)


def linear_unquantized(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    gemm = _unquantized_gemm(x, weight, bias=bias)
    return F.linear(x, weight, bias) if _prefers_cublas(gemm) else run_gemm(gemm)


def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    if len(weight) <= MAX_SPLIT_K_FEATURES:
        return reduce_partials(linear_partials(x, weight), out_features=len(weight))
    gemm = _unquantized_gemm(x, weight, out_dtype=torch.float32)
    if not _prefers_cublas(gemm):
        return run_gemm(gemm)
    if x.dtype == torch.float32:
        return x @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)
