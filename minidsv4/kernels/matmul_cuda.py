"""Launches `matmul.cu` and `experts.cu`. The shapes of their work were chosen by measurement on an H100."""

from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.kernels import cuda
from minidsv4.kernels.experts import Routes
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.launch_triton import cdiv

AHEAD = 4  # stages that a block prefetches to the L2 cache while the kernel before it ends


class Shape(NamedTuple):
    ROWS: int
    WIDTH: int
    SLABS: int
    BOXES: int
    STAGES: int


def runs(x: Tensor, weight: Packed) -> bool:
    *_, outputs, row_bytes = weight.data.shape
    whole = outputs % (128 * x.shape[1]) == 0 and row_bytes % 128 == 0
    return whole and x.dtype == torch.bfloat16 and cuda.is_hopper(x.device)


def _routing(x: Tensor, routes: Routes, factors: Tensor | None) -> tuple[Tensor, int, Tensor, int, Tensor | None]:
    return routes.count, len(routes.count), routes.pairs, routes.weight.numel() // len(x), factors


def _shape(routed: bool, typical_rows: float, outputs: int) -> tuple[Shape, int]:
    """And the blocks for each multiprocessor. Taller units read the inputs less often; shorter ones share out evenly."""
    if routed:
        if typical_rows <= 0.25:
            return Shape(8, 2, 2, 2, 5), 1
        return (Shape(8, 4, 2, 1, 4) if typical_rows <= 2 else Shape(16, 4, 2, 1, 3)), 2
    rows = max(8, min(32, int(typical_rows)))
    if outputs < 4096:
        return (Shape(8, 1, 1, 8, 5) if typical_rows <= 2 else Shape(rows, 1, 2, 4, 3)), 1
    return (Shape(8, 1, 2, 4, 5) if typical_rows <= 2 else Shape(rows, 2, 2, 2, 4)), 1


def matmul(
    x: Tensor, weight: Packed, limit: float | None, routes: Routes | None, factors: Tensor | None, out: Tensor,
    typical_rows: float,
) -> None:  # fmt: skip
    *_, outputs, row_bytes = weight.data.shape
    s, blocks = _shape(bool(routes), typical_rows, outputs)
    rows, height = len(routes.weight) if routes else len(x), 16 * s.SLABS * s.WIDTH
    tiles = min(len(out), (len(routes.count) - 1 if routes else 0) + cdiv(len(out), s.ROWS))
    box = height * (136 if routes else 128) + min(rows, s.ROWS) * (512 if routes else 256)
    shared = (
        s.STAGES * (s.BOXES * (box + 16) + 16 * s.ROWS + 16) + 32 // s.WIDTH * s.ROWS * (height + 4) + 8 * tiles + 16
    )
    cuda.kernel("matmul", FP4=bool(routes), **s._asdict())(
        (cuda.even_share(tiles * outputs // height, blocks), 1), 288, shared,
        cuda.boxes(weight.data.data_ptr(), weight.data.numel() // row_bytes, row_bytes, height), weight.scale, outputs,
        row_bytes // 128, outputs // x.shape[1], x, 2 * x.stride(0), rows, out, float(limit or 0), AHEAD,
        *(_routing(x, routes, factors) if routes else (None, 1, None, 1, None)),
    )  # fmt: skip


def experts(
    x: Tensor, x_scale: Tensor, weight: Packed, limit: float | None, routes: Routes, factors: Tensor | None, out: Tensor,
    typical_rows: float,
) -> None:  # fmt: skip
    rows, stages, blocks = (64, 6, 2) if typical_rows <= SHORT else (256, 5, 1)
    shared = stages * (128 * (rows + 68) + 16) + 16 * rows + 1288 + 8 * (len(routes.count) + len(out) // rows)
    cuda.kernel("experts", GATED=limit is not None, ROWS=rows, STAGES=stages, BLOCKS=blocks)(
        (blocks * cuda.multiprocessors(), 1), 384, shared, weight.data, weight.scale, weight.data.shape[1], x.shape[2],
        x, x_scale, len(routes.weight), out, float(limit or 0), *_routing(x, routes, factors),
    )  # fmt: skip


SHORT = 48
