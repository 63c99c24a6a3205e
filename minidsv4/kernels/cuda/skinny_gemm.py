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
MAX_ROWS = 128
MAX_ROWS_PER_EXPERT = 24
MAX_ROW_WIDTH = 8192  # where shared memory holds whole rows: of x, or of FP4 scales


@dataclass(frozen=True)
class Tiling:
    """A larger block_n reads x less often.

    A smaller one spreads more evenly over the SMs, and reads longer runs of each weight row.
    """

    block_m: int
    block_n: int
    boxes_per_stage: int


def is_skinny(gemm: Gemm) -> bool:
    return gemm.expected_rows <= (MAX_ROWS_PER_EXPERT if gemm.routing else MAX_ROWS)


def rounds_input(gemm: Gemm) -> bool:
    """Whether the kernel rounds x to FP8 itself, which it does if each matrix meets one row."""
    max_rows = gemm.routing.routes.pairs.shape[1] if gemm.routing else len(gemm.x)
    is_quantized = gemm.weight.format != UNQUANTIZED
    return is_quantized and max_rows == 1 and gemm.in_features <= MAX_ROW_WIDTH


def _persistent_grid(num_tiles: int) -> int:
    """The fewest CTAs that finish the tiles in as few waves as one CTA on each SM would."""
    num_waves = cdiv(num_tiles, current_gpu().num_sms)
    return cdiv(num_tiles, num_waves)


@functools.cache
def _dense_tiling(expected_rows: float, out_features: int) -> Tiling:
    block_m = max(8, int(expected_rows))
    rows_per_sm = cdiv(out_features, current_gpu().num_sms)
    if rows_per_sm > 128 and block_m > 16:
        return Tiling(block_m, block_n=128, boxes_per_stage=2 if block_m <= 64 else 1)
    block_n = 64 if block_m >= 64 else min(64, max(16, 8 * cdiv(rows_per_sm, 8)))
    boxes_per_stage = next_power_of_2(cdiv(192, block_m + block_n))
    return Tiling(block_m, block_n, max(2, boxes_per_stage))


def _routed_tiling(expected_rows: float, num_rows: int) -> Tiling:
    if expected_rows > 8:
        return Tiling(block_m=32, block_n=128, boxes_per_stage=2)
    # A lone row's few tiles wait for their unpacking, which a second warpgroup speeds up.
    if num_rows == 1:
        return Tiling(block_m=8, block_n=128, boxes_per_stage=2)
    return Tiling(block_m=16 if expected_rows > 2 else 8, block_n=64, boxes_per_stage=4)


def run(gemm: Gemm, x: Tensor, x_scale: Tensor | None, out: Tensor) -> None:
    """Fill out [rows or pairs, N], which is half as wide with an activation.

    x is gemm.x. For a quantised weight it is FP8, with x_scale, and for FP4 reordered as well,
    unless the kernel `rounds_input`.
    """
    weight = gemm.weight
    num_x_rows = len(x)
    num_out_rows = len(out)
    vectors = x.flatten(0, -2)
    n = gemm.out_features // gemm.num_groups
    row_bytes = weight.data.shape[-1] * weight.data.element_size()
    rounds_x = rounds_input(gemm)
    operand_bytes = 1 if rounds_x else x.element_size()

    route_args: tuple[Tensor | None, ...] = None, None, None
    if gemm.routing:
        routes = gemm.routing.routes
        num_matrices, m = routes.pairs.shape
        tiling = _routed_tiling(gemm.expected_rows, len(routes.topk_weights))
        max_tiles = max_row_tiles(num_out_rows, num_matrices, tiling.block_m)
        row_scales = weight.max_scale
        assert weight.scale.data_ptr() % 16 == row_scales.data_ptr() % 16 == 0  # for bulk copies
        route_args = routes.counts, routes.pairs, gemm.routing.slots
        routes_ready_at_launch = gemm.routing.gemms_since_routing > 0
    else:
        num_matrices, m = gemm.num_groups, num_x_rows
        tiling = _dense_tiling(gemm.expected_rows, gemm.out_features)
        max_tiles = num_matrices
        row_scales = weight.scale
        routes_ready_at_launch = True

    kernel = runtime.load_kernel(
        "skinny_gemm",
        WEIGHT_BITS=WEIGHT_BITS[weight.format],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BOXES_PER_STAGE=tiling.boxes_per_stage,
        FLOAT32_OUTPUT=out.dtype == torch.float32,
        ROUNDS_X=rounds_x,
        ROW_WIDTH=gemm.in_features if rounds_x or gemm.routing else 0,
    )
    args = (
        runtime.tensor_map(
            weight.data.data_ptr(), weight.data.shape[:-1].numel(), row_bytes, tiling.block_n
        ),
        weight.scale,
        row_scales,
        gemm.bias,
        num_matrices,
        n,
        gemm.in_features * operand_bytes // TMA_BOX_BYTES,  # num_k_tiles
        vectors,
        vectors.stride(0) * x.element_size(),  # x_stride_bytes
        x_scale,
        m,
        out,
        *swiglu_args(gemm.activation),
        *route_args,
        num_out_rows // num_x_rows,  # pairs_per_x_row
        int(routes_ready_at_launch),
    )
    num_ctas = _persistent_grid(max_tiles * cdiv(n, tiling.block_n))
    kernel.launch((num_ctas, 1), args, max_tiles)
