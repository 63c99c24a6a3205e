"""Launches moe_gemm.cu: many FP8 rows through FP4 experts."""

from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.cuda.gemm_common import max_row_tiles, swiglu_args
from minidsv4.kernels.gemm import Gemm
from minidsv4.kernels.gpu import current_gpu

BLOCK_M = 256
BLOCK_N = 128
MIN_K = 1024  # a tile must be longer than the pipeline


def run(gemm: Gemm, x_fp8: Tensor, x_scale: Tensor, out: Tensor) -> None:
    """Fill out: bfloat16 [pairs, N], or [pairs, N / 2] with an activation.

    x_fp8: E4M3 [rows, K], gemm.x with its channels in the order that fp4_to_fp8.cuh describes
    x_scale: float32 [rows, 1]
    """
    assert gemm.routing is not None
    routes = gemm.routing.routes
    weight = gemm.weight
    num_experts, capacity = routes.pairs.shape
    num_pairs = out.shape[0]

    kernel = runtime.load_kernel(
        "moe_gemm",
        BLOCK_M=BLOCK_M,
        HAS_SWIGLU=gemm.activation is not None,
        HAS_BIAS=gemm.bias is not None,
        PAIRS_PER_X_ROW=num_pairs // len(x_fp8),
    )
    args = (
        weight.data,
        weight.scale,
        weight.max_scale,
        gemm.bias,
        gemm.out_features,
        gemm.in_features,
        x_fp8,
        x_scale,
        capacity,
        out,
        *swiglu_args(gemm.activation),
        routes.counts,
        num_experts,
        routes.pairs,
        gemm.routing.slots,
    )
    max_tiles = max_row_tiles(num_pairs, num_experts, BLOCK_M)
    kernel.launch((current_gpu().num_sms, 1), args, max_tiles)
