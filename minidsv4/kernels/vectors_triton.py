# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.formats import Packed
from minidsv4.kernels.formats_triton import load_vectors, store_vectors
from minidsv4.kernels.launch_triton import begin, cdiv, launch, padded
from minidsv4.kernels.vectors import Norm, Terms


@triton.jit
def normalized(x, gain, eps, WIDTH: tl.constexpr):
    """Along the last axis of x, which is zero beyond WIDTH."""
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH + eps) * gain


@triton.jit
def _turned(x, position, frequency):
    angle = position.to(tl.float32) * frequency
    cos, sin = tl.cos(angle)[None, :], tl.sin(angle)[None, :]
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.interleave(even * cos - odd * sin, even * sin + odd * cos)


@triton.jit
def _normalize(x, stride, weight, eps, out, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    channel = tl.arange(0, SPAN)
    gain = tl.load(weight + channel, channel < WIDTH, 0)
    row = begin()
    values = tl.load(x + row * stride + channel, channel < WIDTH, 0).to(tl.float32)
    tl.store(out + row * WIDTH + channel, normalized(values, gain, eps, WIDTH), channel < WIDTH)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    launch(
        _normalize,
        (rows,),
        x,
        x.stride(0),
        norm.weight,
        norm.eps,
        out,
        width,
        padded(width),
        num_warps=8,
    )
    return out


@triton.jit
def _rotate(
    x, stride, head_stride, heads, position, frequencies, PAIRS: tl.constexpr, SPAN: tl.constexpr
):
    pair = tl.arange(0, SPAN // 2)
    frequency = tl.load(frequencies + pair, pair < PAIRS, 0)
    row, head, channel = (
        begin(),
        tl.program_id(1) * 32 + tl.arange(0, 32)[:, None],
        tl.arange(0, SPAN)[None, :],
    )
    place, real = (
        x + row * stride + head * head_stride + channel,
        (head < heads) & (channel < 2 * PAIRS),
    )
    values = tl.load(place, real, 0).to(tl.float32)
    tl.store(place, _turned(values, tl.load(position + row), frequency), real)


def rotate(x: Tensor, position: Tensor, frequencies: Tensor) -> Tensor:
    (rows, heads, _), pairs = x.shape, len(frequencies)
    tail, grid = x[..., -2 * pairs :], (rows, cdiv(heads, 32))
    launch(
        _rotate,
        grid,
        tail,
        *x.stride()[:2],
        heads,
        position,
        frequencies,
        pairs,
        padded(2 * pairs),
        num_warps=8,
    )
    return x


@triton.jit
def _write(
    x, stride, weight, eps, position, frequencies, data, scale, slots,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, AT_ONCE: tl.constexpr, FORMAT: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    channel, pair = tl.arange(0, WIDTH)[None, :], tl.arange(0, WIDTH // 2) - (WIDTH // 2 - PAIRS)
    frequency = tl.load(frequencies + pair, pair >= 0, 0)
    if weight is not None:
        gain = tl.load(weight + channel)
    row, head = begin(), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    slot, at = row if slots is None else tl.load(slots + row).to(tl.int64), tl.load(position + row)
    values = tl.load(
        x + row * stride + head[:, None] * WIDTH + channel, head[:, None] < HEADS, 0
    ).to(tl.float32)
    if weight is not None:
        values = normalized(values, gain, eps, WIDTH)
    values = _turned(values, at, frequency)
    if FORMAT.hadamard:
        for _ in tl.static_range(STAGES):
            even, odd = values.reshape(AT_ONCE, WIDTH // 2, 2).split()
            values = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(AT_ONCE, WIDTH)
        values *= WIDTH**-0.5
    store_vectors(values, data, scale, slot * HEADS + head, head < HEADS, FORMAT)


def write(
    x: Tensor,
    norm: Norm | None,
    position: Tensor,
    frequencies: Tensor,
    cache: Packed,
    slots: Tensor | None,
) -> None:
    (rows, heads, width), (weight, eps) = x.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
    at_once = min(padded(heads), 8)
    arguments = x, x.stride(0), weight, eps, position, frequencies, cache.data, cache.scale, slots
    sizes = heads, width, len(frequencies), at_once, cache.format, width.bit_length() - 1
    launch(_write, (rows, cdiv(heads, at_once)), *arguments, *sizes)


@triton.jit
def _write_heads(
    x, position, frequencies, gain, cache, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    pair, channel = tl.arange(0, SPAN // 2), tl.arange(0, SPAN)[None, :]
    frequency = tl.load(frequencies + pair, pair < WIDTH // 2, 0)
    row, head = begin(), tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    place, real, kept = (
        x + (row * HEADS + head) * WIDTH + channel,
        channel < WIDTH,
        head - (HEADS - 2 * KV_HEADS),
    )
    values, slot = (
        tl.load(place, real & (head < HEADS), 0).to(tl.float32),
        tl.load(slots + row).to(tl.int64),
    )
    values = tl.where(
        kept < KV_HEADS, _turned(values, tl.load(position + row), frequency) * gain, values
    )
    tl.store(place, values, real & (kept < 0))
    tl.store(
        cache + (slot * 2 * KV_HEADS + kept) * WIDTH + channel,
        values,
        real & (kept >= 0) & (head < HEADS),
    )


def write_heads(
    x: Tensor, position: Tensor, frequencies: Tensor, gain: float, cache: Tensor, slots: Tensor
) -> None:
    rows, heads, width = x.shape
    sizes = heads, cache.shape[2], width, padded(width)
    launch(
        _write_heads, (rows, cdiv(heads, 16)), x, position, frequencies, gain, cache, slots, *sizes
    )


@triton.jit(do_not_specialize=["count"])
def _read(
    slots, count, data, scale, out, WIDTH: tl.constexpr, SPAN: tl.constexpr, FORMAT: tl.constexpr
):
    item, channel = begin() * 4 + tl.arange(0, 4), tl.arange(0, SPAN)[None, :]
    slot = tl.load(slots + item, item < count, -1)
    values = load_vectors(data, scale, slot, slot >= 0, WIDTH, 0, SPAN, FORMAT)
    tl.store(
        out + item[:, None] * WIDTH + channel, values, (item[:, None] < count) & (channel < WIDTH)
    )


def read(slots: Tensor, cache: Packed, dtype: torch.dtype) -> Tensor:
    count, width, out = (
        slots.numel(),
        cache.width,
        slots.new_empty(*slots.shape, cache.width, dtype=dtype),
    )
    arguments = slots.contiguous(), count, cache.data, cache.scale, out
    launch(_read, (cdiv(count, 4),), *arguments, width, padded(width), cache.format)
    return out


@triton.jit
def sum_of(
    x, parts, weight, row, channel, WIDTH: tl.constexpr, COUNT: tl.constexpr, PITCH: tl.constexpr
):
    total = tl.load(x + row * WIDTH + channel, channel < WIDTH, 0).to(tl.float32)
    for i in tl.static_range(COUNT):
        part = tl.load(parts + (row * COUNT + i) * PITCH + channel, channel < WIDTH, 0).to(
            tl.float32
        )
        if weight is not None:
            factor = tl.load(weight + row * COUNT + i)
            part = tl.where(factor != 0, part * factor, 0)
        total += part
    return total


@triton.jit
def _add_up(
    x, parts, factors, weight, eps, total, out,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, PITCH: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, SPAN)
    if weight is not None:
        gain = tl.load(weight + channel, channel < WIDTH, 0)
    row = begin()
    y = sum_of(x, parts, factors, row, channel, WIDTH, COUNT, PITCH).to(total.dtype.element_ty)
    tl.store(total + row * WIDTH + channel, y, channel < WIDTH)
    if weight is not None:
        y = normalized(y.to(tl.float32), gain, eps, WIDTH)
    tl.store(out + row * PADDED + channel, y, channel < PADDED)


def add_up(x: Tensor, terms: Terms, norm: Norm | None, width: int = 0) -> tuple[Tensor, Tensor]:
    (rows, d), (weight, eps) = x.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
    results, width = (x.new_empty(rows, d), x.new_empty(rows, max(d, width))), max(d, width)
    launch(
        _add_up,
        (rows,),
        x,
        *terms,
        weight,
        eps,
        *results,
        d,
        *terms.parts.shape[1:],
        width,
        padded(width),
        num_warps=8,
    )
    return results
