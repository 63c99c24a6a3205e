"""Launches skinny_gemm.cu: few rows through bfloat16 or FP8 weights, or through FP4 experts.

M counts the rows of x, and N the rows of the weight. The tilings were measured on an H100.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.cuda.gemm_common import max_row_tiles, swiglu_args
from minidsv4.kernels.cuda.runtime import TMA_BOX_BYTES
from minidsv4.kernels.gemm import Gemm
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.quantization import FP8_PER_ROW, MXFP4, UNQUANTIZED
from minidsv4.kernels.sizes import cdiv, next_power_of_2

WEIGHT_BITS = {UNQUANTIZED: 16, FP8_PER_ROW: 8, MXFP4: 4}
LARGE_N = 16384  # above this, a dense weight may get the largest BLOCK_N


@dataclass(frozen=True)
class Tiling:
    """A larger block_n reads x less often.

    A smaller one spreads more evenly over the SMs, and reads longer runs of each weight row.
    """

    block_m: int
    block_n: int
    boxes_per_stage: int  # BLOCK_K, in TMA boxes


def supports(gemm: Gemm) -> bool:
    """Whether the kernel takes these types and sizes. Experts must be FP4, and only they may be."""
    x = gemm.x
    data = gemm.weight.data
    weight_bits = WEIGHT_BITS.get(gemm.weight.format)
    has_experts = data.dim() == 3
    if weight_bits is None or has_experts != (weight_bits == 4):
        return False

    n = data.shape[-2]
    row_bytes = data.shape[-1] * data.element_size()
    max_block_n = 128 if has_experts or n > LARGE_N else 64
    num_groups = x.shape[1]
    return (
        n % (max_block_n * num_groups) == 0
        and row_bytes % (TMA_BOX_BYTES // 2) == 0
        and row_bytes >= TMA_BOX_BYTES
        and x.dtype == torch.bfloat16
        and current_gpu().is_hopper
    )


def _persistent_grid(num_tiles: int) -> int:
    """The fewest CTAs that finish the tiles in as few waves as one CTA on each SM would."""
    num_waves = cdiv(num_tiles, current_gpu().num_sms)
    return cdiv(num_tiles, num_waves)


@functools.cache
def _dense_tiling(expected_rows: float, n: int) -> Tiling:
    block_m = max(8, int(expected_rows))
    if n < 4096:
        return Tiling(block_m, block_n=32, boxes_per_stage=8 if expected_rows <= 2 else 4)
    if expected_rows <= 2:
        return Tiling(block_m, block_n=64, boxes_per_stage=4)
    if n > LARGE_N and block_m > 8:
        return Tiling(block_m, block_n=128, boxes_per_stage=2)
    return Tiling(block_m, block_n=64, boxes_per_stage=2)


@functools.cache
def _routed_tiling(expected_rows: float, n: int, max_pairs: int) -> Tiling:
    if expected_rows <= 0.25:
        # Nearly every pair has an expert to itself, so the number of tiles is known. Take the
        # largest block_n that keeps most SMs busy, or somewhat fewer if one wave then does it all.
        for block_n, boxes_per_stage in ((128, 2), (64, 4)):
            num_tiles = max_pairs * n // block_n
            num_ctas = _persistent_grid(num_tiles)
            min_share = 2 / 3 if num_ctas == num_tiles else 0.8
            if num_ctas >= min_share * current_gpu().num_sms:
                return Tiling(block_m=8, block_n=block_n, boxes_per_stage=boxes_per_stage)
        return Tiling(block_m=8, block_n=32, boxes_per_stage=8)
    if expected_rows > 2:
        return Tiling(block_m=16, block_n=128, boxes_per_stage=2)
    return Tiling(block_m=8, block_n=64, boxes_per_stage=4)


def run(gemm: Gemm, out: Tensor) -> None:
    """Fill out: bfloat16 [rows or pairs, N], or [rows or pairs, N / 2] with an activation."""
    x = gemm.x
    weight = gemm.weight
    num_x_rows, num_groups, _ = x.shape
    num_out_rows = out.shape[0]
    n = weight.data.shape[-2]
    row_bytes = weight.data.shape[-1] * weight.data.element_size()
    row_boxes = cdiv(row_bytes, TMA_BOX_BYTES)

    # What selects a kernel follows only the power of two above the row count, so that warm-up
    # meets every variant.
    if gemm.routing:
        routes = gemm.routing.routes
        counts = routes.counts
        pairs = routes.pairs
        num_experts, m = pairs.shape
        num_tokens, topk = routes.topk_weights.shape
        max_tokens = next_power_of_2(num_tokens)
        max_m = max_tokens * m // num_tokens
        tiling = _routed_tiling(gemm.expected_rows, n, max_tokens * topk)
        routes_ready_at_launch = gemm.routing.gemms_since_routing > 0
    else:
        counts = None
        pairs = None
        num_experts = 1
        m = num_x_rows
        max_m = next_power_of_2(m)
        tiling = _dense_tiling(gemm.expected_rows, n)
        routes_ready_at_launch = True

    kernel = runtime.load_kernel(
        "skinny_gemm",
        WEIGHT_BITS=WEIGHT_BITS[weight.format],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BOX_BYTES=TMA_BOX_BYTES,
        BOXES_PER_STAGE=tiling.boxes_per_stage,
        ENDS_WITH_HALF_BOX=row_bytes % TMA_BOX_BYTES > 0,
        MAX_TILE_ROWS=min(max_m, tiling.block_m),
    )
    max_tiles = max_row_tiles(num_out_rows, num_experts, tiling.block_m)
    num_ctas = _persistent_grid(max_tiles * n // tiling.block_n)
    args = (
        runtime.tensor_map(
            weight.data.data_ptr(), weight.data.shape[:-1].numel(), row_bytes, tiling.block_n
        ),
        weight.scale,
        gemm.bias,
        n,
        row_boxes,
        n // num_groups,  # n_per_group
        x,
        x.stride(0) * x.element_size(),  # x_stride_bytes
        m,
        out,
        *swiglu_args(gemm.activation),
        counts,
        num_experts,
        pairs,
        gemm.routing.slots if gemm.routing else None,
        num_out_rows // num_x_rows,  # pairs_per_x_row
        int(routes_ready_at_launch),
    )
    kernel.launch((num_ctas, 1), args, max_tiles)
