# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.formats import Packed
from minidsv4.kernels.formats_triton import load_vectors, store_vectors
from minidsv4.kernels.launch_triton import begin, cdiv, launch, padded
from minidsv4.kernels.vectors import Norm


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
    launch(_normalize, (rows,), x, x.stride(0), norm.weight, norm.eps, out, width, padded(width), num_warps=8)
    return out


@triton.jit
def _rotate(x, stride, head_stride, heads, position, frequencies, PAIRS: tl.constexpr, SPAN: tl.constexpr):
    pair = tl.arange(0, SPAN // 2)
    frequency = tl.load(frequencies + pair, pair < PAIRS, 0)
    row, head, channel = begin(), tl.program_id(1) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, SPAN)[None, :]
    place, real = x + row * stride + head * head_stride + channel, (head < heads) & (channel < 2 * PAIRS)
    values = tl.load(place, real, 0).to(tl.float32)
    tl.store(place, _turned(values, tl.load(position + row), frequency), real)


def rotate(x: Tensor, position: Tensor, frequencies: Tensor) -> Tensor:
    (rows, heads, _), pairs = x.shape, len(frequencies)
    tail, grid = x[..., -2 * pairs :], (rows, cdiv(heads, 32))
    launch(_rotate, grid, tail, *x.stride()[:2], heads, position, frequencies, pairs, padded(2 * pairs), num_warps=8)
    return x


@triton.jit
def _write(
    x, stride, weight, eps, position, frequencies, data, scale, slots,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, AT_ONCE: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    channel, pair = tl.arange(0, WIDTH)[None, :], tl.arange(0, WIDTH // 2) - (WIDTH // 2 - PAIRS)
    frequency = tl.load(frequencies + pair, pair >= 0, 0)
    if weight is not None:
        gain = tl.load(weight + channel)
    row, head = begin(), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    slot, at = row if slots is None else tl.load(slots + row).to(tl.int64), tl.load(position + row)
    values = tl.load(x + row * stride + head[:, None] * WIDTH + channel, head[:, None] < HEADS, 0).to(tl.float32)
    if weight is not None:
        values = normalized(values, gain, eps, WIDTH)
    values = _turned(values, at, frequency)
    store_vectors(values, data, scale, slot * HEADS + head, head < HEADS, FORMAT)


def write(
    x: Tensor, norm: Norm | None, position: Tensor, frequencies: Tensor, cache: Packed, slots: Tensor | None
) -> None:
    (rows, heads, width), (weight, eps) = x.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
    at_once = min(padded(heads), 8)
    arguments = x, x.stride(0), weight, eps, position, frequencies, cache.data, cache.scale, slots
    launch(_write, (rows, cdiv(heads, at_once)), *arguments, heads, width, len(frequencies), at_once, cache.format)


@triton.jit(do_not_specialize=["count"])
def _read(slots, count, data, scale, out, WIDTH: tl.constexpr, SPAN: tl.constexpr, FORMAT: tl.constexpr):
    item, channel = begin() * 4 + tl.arange(0, 4), tl.arange(0, SPAN)[None, :]
    slot = tl.load(slots + item, item < count, -1)
    values = load_vectors(data, scale, slot, slot >= 0, WIDTH, 0, SPAN, FORMAT)
    tl.store(out + item[:, None] * WIDTH + channel, values, (item[:, None] < count) & (channel < WIDTH))


def read(slots: Tensor, cache: Packed, dtype: torch.dtype) -> Tensor:
    count, width, out = slots.numel(), cache.width, slots.new_empty(*slots.shape, cache.width, dtype=dtype)
    arguments = slots.contiguous(), count, cache.data, cache.scale, out
    launch(_read, (cdiv(count, 4),), *arguments, width, padded(width), cache.format)
    return out
