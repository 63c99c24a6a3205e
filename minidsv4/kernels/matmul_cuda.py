"""Launches `matmul.cu`."""

from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.kernels import cuda
from minidsv4.kernels.experts import Routes
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.launch_triton import cdiv


class Shape(NamedTuple):
    TILES: int
    WIDTH: int
    DEPTH: int
    SLABS: int
    CHUNK: int
    STAGES: int


def runs(x: Tensor, weight: Packed) -> bool:
    *_, outputs, row_bytes = weight.data.shape
    whole = outputs % (128 * x.shape[1]) == 0 and row_bytes % 64 == 0
    return whole and x.dtype == torch.bfloat16 and cuda.is_hopper(x.device)


def choose_shape(routed: bool, typical_rows: float, outputs: int, row_bytes: int) -> tuple[Shape, int]:
    """And the cluster's size."""
    if routed:
        if typical_rows <= 2:
            return Shape(1, 4, 1, 1, 128, 4), 1
        return (Shape(2, 4, 1, 2, 128, 3) if typical_rows <= 8 else Shape(4, 4, 1, 2, 128, 3)), 1
    if typical_rows <= 8:
        return Shape(1, 1, 4, 1, 512, 4), 1
    tiles = min(int(typical_rows) // 8, 8)
    return Shape(tiles, 2, 2, 2, 128, 4), max(1, min(8, 320 // (outputs // 64), row_bytes // 512))


def matmul(
    x: Tensor, weight: Packed, limit: float | None, routes: Routes | None, factors: Tensor | None, out: Tensor,
    typical_rows: float,
) -> None:  # fmt: skip
    *_, outputs, row_bytes = weight.data.shape
    s, cluster = choose_shape(bool(routes), typical_rows, outputs, row_bytes)
    rows, experts = (len(routes.weight), len(routes.count)) if routes else (len(x), 1)
    tile_rows, tile_outputs = 8 * s.TILES, 16 * s.SLABS * s.WIDTH
    stage = tile_outputs * s.CHUNK * (17 if routes else 16) // 16 + min(rows, tile_rows) * s.CHUNK * (
        4 if routes else 2
    )
    shared = 512 + max(s.STAGES * stage, 4 * s.DEPTH * tile_rows * (tile_outputs + 4))
    grid = outputs // tile_outputs * cluster, min(len(out), experts - 1 + cdiv(len(out), tile_rows))
    cuda.kernel("matmul", FP4=bool(routes), **s._asdict())(
        grid, 32 * s.WIDTH * s.DEPTH, shared, cluster,
        x, 2 * x.stride(0), rows, weight.data, weight.scale, outputs, row_bytes, outputs // x.shape[1], out,
        float(limit or 0), cluster, routes.count if routes else None, experts, routes.pairs if routes else None,
        len(out) // len(x), factors,
    )  # fmt: skip
