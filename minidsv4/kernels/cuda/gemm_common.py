"""The host's side of gemm_common.cuh: what the launchers of the two GEMMs share."""

from minidsv4.kernels.ops.linear import SwiGLU
from minidsv4.kernels.sizes import cdiv


def max_row_tiles(num_rows: int, num_experts: int, block_m: int) -> int:
    """A bound on the tiles that `num_rows` rows make, however they fall to the experts."""
    return min(num_rows, num_experts - 1 + cdiv(num_rows, block_m))


def swiglu_args(activation: SwiGLU | None) -> tuple[float, float, float]:
    """The kernels' (limit, alpha, up_shift). A limit of 0 stands for no activation."""
    if activation is None:
        return 0.0, 0.0, 0.0
    return float(activation.limit), float(activation.alpha), float(activation.up_shift)
