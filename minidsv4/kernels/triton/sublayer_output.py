# mypy: allow-untyped-defs, allow-incomplete-defs
"""How a kernel reads a `SublayerOutput`, which sums an MoE's pairs on the way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.moe import SublayerOutput


def sublayer_output_arguments(y: SublayerOutput | None) -> dict[str, Any]:
    """The kernel arguments that `load_sublayer_output` takes."""
    if y is None:
        return dict(dense_ptr=None, routed_ptr=None, topk_weights_ptr=None, TOPK=0, Y_WIDTH=0)
    if isinstance(y, Tensor):
        return dict(dense_ptr=y, routed_ptr=None, topk_weights_ptr=None, TOPK=0, Y_WIDTH=y.shape[1])
    _, topk, width = y.routed.shape
    return dict(
        dense_ptr=y.shared,
        routed_ptr=y.routed,
        topk_weights_ptr=y.topk_weights,
        TOPK=topk,
        Y_WIDTH=width,
    )


@triton.jit
def load_sublayer_output(
    dense_ptr,  # the whole output, or the shared expert's, or None
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    row,
    offs_d,
    mask,
    SKIP_REMOTE: tl.constexpr = False,  # saves their bytes, but a pair's load waits for its weight
):
    """The channels `offs_d` of one row, in float32."""
    if dense_ptr is None:
        y = tl.zeros(offs_d.shape, tl.float32)
    else:
        y = tl.load(dense_ptr + row * Y_WIDTH + offs_d, mask, 0).to(tl.float32)
    for i in tl.static_range(TOPK):
        pair = row * TOPK + i
        weight = tl.load(topk_weights_ptr + pair)
        pair_mask = tl.where(weight != 0, mask, False) if SKIP_REMOTE else mask
        routed = tl.load(routed_ptr + pair * Y_WIDTH + offs_d, pair_mask, 0).to(tl.float32)
        # The pair of another rank's expert was never written, and 0 · NaN is NaN.
        y = tl.fma(tl.where(weight != 0, routed, 0), weight, y)
    return y
