# mypy: allow-untyped-defs, allow-incomplete-defs
"""A GEMM's input, rounded to FP8.

In a decode step this runs while the GEMM fetches its first weights. A lone row is rounded by the
skinny GEMM itself, to the same bits: see cuda/lone_row.cuh.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.quantization import E4M3
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.quantization import ceil_to_e8m0, decode_e8m0, reciprocal_e8m0


@triton.jit
def quantize_per_token_kernel(
    x_ptr,
    stride_x,
    pair_weights_ptr,
    out_ptr,
    scale_ptr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    REORDER: tl.constexpr,
):
    """Grid (vectors). A program owns one whole vector, since its scale needs the maximum."""
    E4M3_MAX: tl.constexpr = 448
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    if pair_weights_ptr is not None:
        if tl.load(pair_weights_ptr + row) == 0:
            return
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < WIDTH
    x = tl.load(x_ptr + row * stride_x + offs_d, mask, 0).to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(x)), 1e-30)  # a vector of zeros needs a scale too
    scale_code = ceil_to_e8m0(amax / E4M3_MAX)
    tl.store(scale_ptr + row, decode_e8m0(scale_code))
    x = (x * reciprocal_e8m0(scale_code)).to(tl.float8e4nv)
    if REORDER:
        # Within 128 channels, runs of 4 are transposed from [4, 8] to [8, 4].
        x = x.reshape(BLOCK_D // 128, 4, 8, 4).permute(0, 2, 1, 3).reshape(BLOCK_D)
    tl.store(out_ptr + row * WIDTH + offs_d, x, mask)


def quantize_per_token(
    x: Tensor, reorder: bool = False, pair_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """x [..., width] as FP8 values, and a power-of-two scale, float32 [..., 1], for each vector.

    `reorder` puts the channels in the order in which the CUDA kernels convert FP4 weights.
    If the vectors are pairs, those with a weight of 0 are left out: they are other ranks'.
    """
    vectors = x.flatten(0, -2)
    num_vectors, width = vectors.shape
    out = x.new_empty(x.shape, dtype=E4M3)
    scale = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    launch(
        quantize_per_token_kernel,
        (num_vectors,),
        x_ptr=vectors,
        stride_x=vectors.stride(0),
        pair_weights_ptr=pair_weights,
        out_ptr=out,
        scale_ptr=scale,
        WIDTH=width,
        BLOCK_D=next_power_of_2(width),
        REORDER=reorder,
    )
    return out, scale
