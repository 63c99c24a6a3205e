"""Launches `matmul.cu` and `experts.cu`. The shapes of their work were chosen by measurement on an H100."""

from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.kernels import cuda
from minidsv4.kernels.experts import Routes
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.launch_triton import cdiv, padded

RING_BYTES = 204 << 10  # of shared memory; the rest is for the small kernels that run meanwhile


class Shape(NamedTuple):
    ROWS: int
    WIDTH: int
    SLABS: int
    BOXES: int


def runs(x: Tensor, weight: Packed) -> bool:
    *_, outputs, row_bytes = weight.data.shape
    whole = outputs % (128 * x.shape[1]) == 0 and row_bytes % 128 == 0
    return whole and x.dtype == torch.bfloat16 and cuda.is_hopper(x.device)


def _shape(routed: bool, typical_rows: float, outputs: int, row_boxes: int) -> Shape:
    """Taller units read the inputs less often. Shorter ones share out more evenly, and read longer runs of memory."""
    if routed:
        rows = 8 if typical_rows <= 2 else 16
        return Shape(rows, 2, 2, 4) if 0.25 < typical_rows <= 2 and row_boxes % 4 == 0 else Shape(rows, 4, 2, 2)
    rows = max(8, int(typical_rows))
    if outputs < 4096:
        return Shape(rows, 1, 2, 8 if typical_rows <= 2 else 4)
    if typical_rows <= 2:
        return Shape(rows, 2, 2, 4)
    return Shape(rows, 4 if outputs > 16384 and rows > 8 else 2, 2, 2)


def matmul(
    x: Tensor, weight: Packed, limit: float | None, routes: Routes | None, factors: Tensor | None, out: Tensor,
    typical_rows: float,
) -> None:  # fmt: skip
    *_, outputs, row_bytes = weight.data.shape
    s = _shape(bool(routes), typical_rows, outputs, row_bytes // 128)
    rows, experts = (len(routes.weight), len(routes.count)) if routes else (len(x), 1)
    height, tiles = 16 * s.SLABS * s.WIDTH, min(len(out), experts - 1 + cdiv(len(out), s.ROWS))
    # The sizes of the kernel's `Memory`, and of what follows it.
    inputs = min(padded(rows), s.ROWS) * (s.BOXES * (512 if routes else 256) + 16)
    stage = s.BOXES * (height * 136 if routes else height * 128 + 16) + inputs + 16
    sums = 32 // s.WIDTH * s.ROWS * (height + 4)
    stages = max(2, (RING_BYTES - sums) // stage)
    cuda.kernel("matmul", FP4=bool(routes), STAGES=stages, **s._asdict())(
        (cuda.even_share(tiles * outputs // height), 1), 384, stages * stage + sums + 8 * tiles + 16,
        cuda.boxes(weight.data.data_ptr(), experts * outputs, row_bytes, height), weight.scale, outputs,
        row_bytes // 128, outputs // x.shape[1], x, 2 * x.stride(0), rows, out, float(limit or 0),
        routes and routes.count, experts, routes and routes.pairs, len(out) // len(x), factors,
    )  # fmt: skip


def experts(
    x: Tensor, x_scale: Tensor, weight: Packed, limit: float | None, routes: Routes, factors: Tensor | None, out: Tensor
) -> None:
    cuda.kernel("experts", GATED=limit is not None, PAIRS=len(out) // len(x))(
        (cuda.multiprocessors(), 1), 384, cuda.MOST_SHARED_BYTES, weight.data, weight.scale, weight.largest_scale,
        weight.data.shape[1], x.shape[2], x, x_scale, len(routes.weight), out, float(limit or 0),
        routes.count, len(routes.count), routes.pairs, factors,
    )  # fmt: skip
