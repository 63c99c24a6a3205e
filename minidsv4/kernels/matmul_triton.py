# mypy: allow-untyped-defs, allow-incomplete-defs
"""Products with FP8, FP4 or plain weights, of all rows or of each expert's. Chooses among three kernels.

- Few rows wait for the weights to arrive: the CUDA kernel, where it runs.
- Many bfloat16 rows wait for arithmetic: they are rounded to FP8 too, whose products run twice as fast.
- Otherwise weights are unpacked to the rows' type, tile by tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels import matmul_cuda
from minidsv4.kernels.experts import Routes
from minidsv4.kernels.formats import E4M3, FP8_ROWS, Packed
from minidsv4.kernels.formats_triton import exponent_above, load_vectors, power_of_two
from minidsv4.kernels.launch_triton import begin, cdiv, dot, launch, padded
from minidsv4.kernels.linear import Gating

FEW_ROWS, FEW_ROWS_PER_EXPERT = 32, 12


@triton.jit
def gated(y, limit, slope, shift):
    gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
    gate = tl.minimum(gate, limit)
    return gate * tl.sigmoid(slope * gate) * (tl.minimum(tl.maximum(up, -limit), limit) + shift)


@triton.jit
def _round_rows(
    x, stride, data, scale, WIDTH: tl.constexpr, SPAN: tl.constexpr, REORDERED: tl.constexpr
):
    row, channel = begin(), tl.arange(0, SPAN)
    values = tl.load(x + row * stride + channel, channel < WIDTH, 0).to(tl.float32)
    exponent = exponent_above(tl.maximum(tl.max(tl.abs(values)), 1e-30) / 448)
    tl.store(scale + row, power_of_two(exponent))
    values = (values * power_of_two(254 - exponent)).to(tl.float8e4nv)
    if REORDERED:
        values = values.reshape(SPAN // 128, 4, 8, 4).permute(0, 2, 1, 3).reshape(SPAN)
    tl.store(data + row * WIDTH + channel, values, channel < WIDTH)


def round_rows(x: Tensor, reordered: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 values, `reordered` for `experts.cu`, and a power-of-two scale for each vector."""
    flat, width = x.flatten(0, -2), x.shape[-1]
    data, scale = (
        x.new_empty(x.shape, dtype=E4M3),
        x.new_empty(*x.shape[:-1], 1, dtype=torch.float32),
    )
    launch(
        _round_rows,
        (len(flat),),
        flat,
        flat.stride(0),
        data,
        scale,
        width,
        padded(width),
        reordered,
    )
    return data, scale


@triton.jit(do_not_specialize=["rows", "band"])
def _matmul(
    x, x_scale, stride, rows, data, scale, bias, out, limit, slope, shift, count, pairs, share, results, width, band,
    GROUPS: tl.constexpr, EXPERTS: tl.constexpr, PAIRS: tl.constexpr,
    FORMAT: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """One tile of M rows and N outputs. A group has `share` weight rows, which give `results` channels.

    PAIRS is how many of the experts' pairs have the same row of x.
    """
    program = begin(SETTLES=True).to(tl.int32)
    columns = GROUPS * tl.cdiv(share, N)
    # Several tiles of rows go through the weights together, so that both stay in the L2 cache.
    tile, column = program // (band * columns) * band + program % band, program // band % columns
    group, first = column // tl.cdiv(share, N), column % tl.cdiv(share, N) * N
    if count is None:
        expert, start, end = tl.zeros((), tl.int64), tile * M, rows
    else:
        index = tl.arange(0, triton.next_power_of_2(EXPERTS))
        tiles = tl.cdiv(tl.load(count + index, index < EXPERTS, 0), M)
        before = tl.cumsum(tiles) <= tile
        expert = tl.minimum(tl.sum(before.to(tl.int64)), EXPERTS)
        start, end = (
            (tile - tl.sum(tl.where(before, tiles, 0))) * M,
            tl.load(count + expert, expert < EXPERTS, 0),
        )
    if start >= end:
        return
    item = start + tl.arange(0, M)
    target = tl.minimum(item, end - 1).to(tl.int64)
    if count is not None:
        target = tl.load(pairs + expert * rows + target).to(tl.int64)
    source = target // PAIRS
    weight_row = (expert * GROUPS + group) * share + tl.minimum(first + tl.arange(0, N), share - 1)
    y, k = tl.zeros((M, N), tl.float32), tl.arange(0, K)
    inputs, weights = (
        x + source[:, None] * stride + group * width + k[None, :],
        data + weight_row[None, :] * width,
    )
    for step in range(0, width, K):
        if x_scale is None:
            a = tl.load(inputs + step, step + k[None, :] < width, 0)
            y = dot(
                a,
                load_vectors(data, scale, weight_row, weight_row >= 0, width, step, K, FORMAT)
                .to(a.dtype)
                .T,
                y,
            )
        else:
            y = dot(tl.load(inputs + step), tl.load(weights + step + k[:, None]), y)
    if x_scale is not None:
        y *= tl.load(x_scale + source * GROUPS + group)[:, None]
    if FORMAT.scales == "row":
        y *= tl.load(scale + weight_row)[None, :]
    if bias is not None:
        y += tl.load(bias + weight_row)[None, :]
    if limit is not None:
        y = gated(y, limit, slope, shift)
    FOLD: tl.constexpr = N // y.shape[1]
    output = column % tl.cdiv(share, N) * (N // FOLD) + tl.arange(0, N // FOLD)[None, :]
    place = out + (target[:, None] * GROUPS + group) * results + output
    tl.store(place, y, (item[:, None] < end) & (output < results))


def _tile(fp8: bool, rows: float, outputs: int) -> tuple[int, int, int, int, int]:
    """M, N, K, warps and stages."""
    if not fp8:
        return 16 if rows <= 32 else 64, 32, 64, 4, 3
    if rows > 256:
        return 128, 256, 128, 8, 4
    return (64, 128, 128, 4, 4) if rows * outputs >= 1 << 20 else (64, 64, 256, 4, 6)


def matmul(
    x: Tensor, weight: Packed, gating: Gating | None = None, routes: Routes | None = None, bias: Tensor | None = None,
    settled: bool = True,
) -> Tensor:  # fmt: skip
    """x [rows, groups, inputs] through the weight, plus the bias, and through SwiGLU if `gating` is given.

    With `routes` there is a result row for each pair, and x has a row for each pair or for each routed row.
    They are `settled` if another product has run since they were made: then they can be read without waiting.
    """
    (rows, groups, inputs), outputs = x.shape, weight.data.shape[-2]
    experts, results = (len(routes.count), routes.weight.numel()) if routes else (1, rows)
    out = x.new_empty(results, outputs // 2 if gating else outputs)
    # Depends on the power of two above the row count alone, so that warm-up meets every variant.
    typical = padded(len(routes.weight)) * routes.share if routes else padded(rows)
    many = typical > (FEW_ROWS_PER_EXPERT if routes else FEW_ROWS)
    if matmul_cuda.runs(x, weight):
        if not many:
            matmul_cuda.matmul(x, weight, gating, routes, bias, settled, out, typical)
            return out
        if routes and inputs >= 1024:
            matmul_cuda.experts(*round_rows(x, reordered=True), weight, gating, routes, bias, out)
            return out
    fp8 = many and weight.format == FP8_ROWS and inputs % 256 == 0
    x, x_scale, data = (*round_rows(x), weight.data.view(E4M3)) if fp8 else (x, None, weight.data)
    M, N, K, warps, stages = _tile(fp8, typical, outputs)
    tiles = min(results, experts - 1 + cdiv(results, M))
    band = min(tiles, 8)
    launch(
        _matmul, (cdiv(tiles, band) * band * groups * cdiv(outputs // groups, N),),
        x, x_scale, x.stride(0), routes.pairs.shape[1] if routes else rows, data, weight.scale, bias, out,
        *(gating or (None,) * 3), routes and routes.count, routes and routes.pairs, outputs // groups,
        out.shape[1] // groups, inputs, band, groups, experts, results // rows, weight.format, M, N, K,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
