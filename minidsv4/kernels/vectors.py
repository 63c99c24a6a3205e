"""Operations on one vector at a time: norms, rotation, and the way into and out of a cache."""

from dataclasses import dataclass

import torch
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


@fused
def write(
    x: Tensor, norm: Norm | None, position: Tensor, frequencies: Tensor, cache: Packed, slots: Tensor | None
) -> None:
    """Normalise, rotate and round x [rows, heads, width] into the cache's `slots`, or into all of it."""
    x = x.to(torch.float32, copy=True)
    x = rotate(normalize(x, norm) if norm else x, position, frequencies)
    where = slice(None) if slots is None else slots
    x = x.view(-1, *cache.data.shape[1:-1], cache.width)
    if cache.format == PLAIN:
        cache.data[where] = x.to(cache.data.dtype)
    else:
        entries = pack(x, cache.format)
        cache.data[where], cache.scale[where] = entries.data, entries.scale


@fused
def read(slots: Tensor, cache: Packed, dtype: torch.dtype) -> Tensor:
    """The entries at `slots`, and zeros where a slot is -1."""
    return cache[slots.clamp(min=0)].unpack().masked_fill_(slots.unsqueeze(-1) < 0, 0).to(dtype)
