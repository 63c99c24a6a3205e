"""Operations on one vector at a time: norms, rotation, and the way into and out of a cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.formats import PLAIN, Packed, pack


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # float32
    eps: float


def rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


@fused
def normalize(x: Tensor, norm: Norm) -> Tensor:
    return (norm.weight * (x.float() / rms(x.float(), norm.eps))).to(x.dtype)


@fused
def rotate(x: Tensor, position: Tensor, frequencies: Tensor) -> Tensor:
    """Turn the last channels of x [rows, heads, width] in place, as adjacent pairs."""
    tail = x[..., -2 * len(frequencies) :]
    angle = position[:, None, None] * frequencies
    pairs = torch.view_as_complex(tail.float().unflatten(-1, (-1, 2)).contiguous())
    tail.copy_(torch.view_as_real(pairs * torch.complex(angle.cos(), angle.sin())).flatten(-2))
    return x


def hadamard(x: Tensor) -> Tensor:
    """Times Mᵢⱼ = (−1)^popcount(i AND j) / √width."""
    for _ in range(x.shape[-1].bit_length() - 1):
        x = torch.cat([x[..., ::2] + x[..., 1::2], x[..., ::2] - x[..., 1::2]], -1)
    return x * x.shape[-1] ** -0.5


@fused
def write(
    x: Tensor,
    norm: Norm | None,
    position: Tensor,
    frequencies: Tensor,
    cache: Packed,
    slots: Tensor | None,
) -> None:
    """Normalise, rotate and round x [rows, heads, width] into the cache's `slots`, or into all of it."""
    x = x.to(torch.float32, copy=True)
    x = rotate(normalize(x, norm) if norm else x, position, frequencies)
    where = slice(None) if slots is None else slots
    x = x.view(-1, *cache.data.shape[1:-1], cache.width)
    if cache.format == PLAIN:
        cache.data[where] = x.to(cache.data.dtype)
    else:
        entries = pack(hadamard(x) if cache.format.hadamard else x, cache.format)
        cache.data[where], cache.scale[where] = entries.data, entries.scale


@fused
def write_heads(
    x: Tensor, position: Tensor, frequencies: Tensor, gain: float, cache: Tensor, slots: Tensor
) -> None:
    """Of x [rows, queries + keys + values, width]: rotate and scale the first two, and cache the last two."""
    turned = x[:, : -cache.shape[2]]
    turned.copy_(rotate(turned.float(), position, frequencies) * gain)
    cache[slots] = x[:, -2 * cache.shape[2] :].unflatten(1, (2, -1)).to(cache.dtype)


@fused
def read(slots: Tensor, cache: Packed, dtype: torch.dtype) -> Tensor:
    """The entries at `slots`, and zeros where a slot is -1."""
    return cache[slots.clamp(min=0)].unpack().masked_fill_(slots.unsqueeze(-1) < 0, 0).to(dtype)


class Terms(NamedTuple):
    """A sum that is left to the next operation. A part whose weight is 0 may hold anything."""

    parts: Tensor  # [rows, count, width or more]
    weight: Tensor | None = None  # [rows, count] float32


def sum_of(x: Tensor, terms: Terms | None) -> Tensor:
    if terms is None:
        return x.float()
    parts = terms.parts[..., : x.shape[1]].float()
    if terms.weight is not None:
        parts = parts.where(terms.weight[..., None] != 0, 0) * terms.weight[..., None]
    return x + parts.sum(1)


@fused
def add_up(x: Tensor, terms: Terms, norm: Norm | None, width: int = 0) -> tuple[Tensor, Tensor]:
    """x plus the terms; and that again, normalised and padded with zeros to `width`."""
    x = sum_of(x, terms).to(x.dtype)
    return x, F.pad(normalize(x, norm) if norm else x, (0, max(0, width - x.shape[1])))
