"""Launches `matmul.cu` and `experts.cu`. The shapes of their work were chosen by measurement on an H100."""

from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.kernels import cuda
from minidsv4.kernels.experts import Routes
from minidsv4.kernels.formats import FP4_WEIGHT, FP8_ROWS, PLAIN, Packed
from minidsv4.kernels.launch_triton import cdiv, padded
from minidsv4.kernels.linear import Gating

RING_BYTES = 204 << 10  # of shared memory; the rest is for the small kernels that run meanwhile
SPREADS = {PLAIN: 1, FP8_ROWS: 2, FP4_WEIGHT: 4}  # bytes of input for each byte of a weight row


class Shape(NamedTuple):
    ROWS: int
    WIDTH: int
    SLABS: int
    BOXES: int


def runs(x: Tensor, weight: Packed) -> bool:
    """Experts must be FP4, and only they may be."""
    (*_, outputs, row_bytes), routed = weight.data.view(torch.uint8).shape, weight.data.dim() == 3
    whole = (
        outputs % ((128 if routed or outputs > 16384 else 64) * x.shape[1]) == 0
        and row_bytes % 64 == 0
    )
    known = weight.format in SPREADS and routed == (weight.format == FP4_WEIGHT)
    return (
        whole
        and known
        and row_bytes >= 128
        and x.dtype == torch.bfloat16
        and cuda.is_hopper(x.device)
    )


def _shape(pairs: int, typical_rows: float, outputs: int, row_bytes: int) -> Shape:
    """Taller units read the inputs less often. Shorter ones share out more evenly, and read longer runs of memory."""
    if pairs and typical_rows <= 0.25:  # about an expert for each pair
        even = (
            w
            for w in (4, 2)
            if cuda.even_share(pairs * outputs // (32 * w)) >= 0.8 * cuda.multiprocessors()
        )
        return Shape(8, width := next(even, 1), 2, 8 // width)
    if pairs:
        rows = 8 if typical_rows <= 2 else 16
        return (
            Shape(rows, 2, 2, 4)
            if typical_rows <= 2 and cdiv(row_bytes, 128) % 4 == 0
            else Shape(rows, 4, 2, 2)
        )
    rows = max(8, int(typical_rows))
    if outputs < 4096:
        return Shape(rows, 1, 2, 8 if typical_rows <= 2 else 4)
    if typical_rows <= 2:
        return Shape(rows, 2, 2, 4)
    return Shape(rows, 4 if outputs > 16384 and rows > 8 else 2, 2, 2)


def matmul(
    x: Tensor, weight: Packed, gating: Gating | None, routes: Routes | None, bias: Tensor | None, settled: bool,
    out: Tensor, typical_rows: float,
) -> None:  # fmt: skip
    (*_, outputs, row_bytes), spread = weight.data.view(torch.uint8).shape, SPREADS[weight.format]
    s = _shape(
        padded(len(routes.weight)) * routes.weight.shape[1] if routes else 0,
        typical_rows,
        outputs,
        row_bytes,
    )
    experts, rows = routes.pairs.shape if routes else (1, len(x))
    height, tiles = 16 * s.SLABS * s.WIDTH, min(len(out), experts - 1 + cdiv(len(out), s.ROWS))
    # The sizes of the kernel's `Memory`, and of what follows it.
    held = min(
        padded(len(routes.weight)) * rows // len(routes.weight) if routes else padded(rows), s.ROWS
    )
    stage = (
        s.BOXES * (height * 136 if routes else height * 128 + 16)
        + held * (s.BOXES * 128 * spread + 16)
        + 16
    )
    sums = 32 // s.WIDTH * s.ROWS * (height + 4)
    stages = max(2, (RING_BYTES - sums) // stage)
    cuda.kernel("matmul", SPREAD=spread, HALF_BOX=row_bytes % 128 > 0, STAGES=stages, **s._asdict())(
        (cuda.even_share(tiles * outputs // height), 1), 384, stages * stage + sums + 8 * tiles + 16,
        cuda.boxes(weight.data.data_ptr(), experts * outputs, row_bytes, height), weight.scale, bias, outputs,
        cdiv(row_bytes, 128), outputs // x.shape[1], x, 2 * x.stride(0), rows, out, *map(float, gating or (0, 0, 0)),
        routes and routes.count, experts, routes and routes.pairs, len(out) // len(x), int(settled),
    )  # fmt: skip


def experts(
    x: Tensor,
    x_scale: Tensor,
    weight: Packed,
    gating: Gating | None,
    routes: Routes,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    cuda.kernel("experts", GATED=bool(gating), BIASED=bias is not None, PAIRS=len(out) // len(x))(
        (cuda.multiprocessors(), 1), 384, cuda.MOST_SHARED_BYTES, weight.data, weight.scale, weight.largest_scale, bias,
        weight.data.shape[1], x.shape[2], x, x_scale, routes.pairs.shape[1], out, *map(float, gating or (0, 0, 0)),
        routes.count, len(routes.count), routes.pairs,
    )  # fmt: skip
