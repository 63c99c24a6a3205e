"""The FP8 and FP4 block formats of cache entries and indexer queries, as plain arithmetic."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class FloatType:
    mantissa_bits: int
    min_normal: float
    max: float


E4M3 = FloatType(mantissa_bits=3, min_normal=2.0**-6, max=448.0)
E2M1 = FloatType(mantissa_bits=1, min_normal=1.0, max=6.0)
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; bit 3 is the sign


@dataclass(frozen=True)
class BlockFormat:
    element: FloatType
    block_size: int  # adjacent channels that share a scale
    min_amax: float  # a block's largest magnitude counts as at least this
    scale: FloatType | None = None  # None: a power of two, which is stored as E8M0


WINDOW = BlockFormat(E4M3, block_size=32, min_amax=1e-4)
COMPRESSED = BlockFormat(E2M1, block_size=16, min_amax=6 * 2.0**-9, scale=E4M3)
INDEX = BlockFormat(E2M1, block_size=32, min_amax=6 * 2.0**-126)


def floor_power_of_two(x: Tensor) -> Tensor:
    """For positive `x`. Unlike a logarithm, this division is exact."""
    return x / (2 * torch.frexp(x).mantissa)


def ceil_power_of_two(x: Tensor) -> Tensor:
    floor = floor_power_of_two(x)
    return torch.where(floor == x, floor, 2 * floor)


def round_to(x: Tensor, float_type: FloatType) -> Tensor:
    """The nearest value of the type. Ties go to even, and what is too large is clamped."""
    x = x.clamp(-float_type.max, float_type.max)
    binade = floor_power_of_two(x.abs().clamp(min=float_type.min_normal))
    spacing = binade / 2**float_type.mantissa_bits
    return (x / spacing).round() * spacing


def quantize(x: Tensor, block_format: BlockFormat) -> tuple[Tensor, Tensor]:
    """Elements [..., blocks, block_size] and scales [..., blocks, 1], both in the dtype of `x`."""
    blocks = x.unflatten(-1, (-1, block_format.block_size))
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=block_format.min_amax)
    # The divisor is a tensor because a GPU would multiply by a number's rounded reciprocal.
    scales = amax / torch.full_like(amax, block_format.element.max)
    if block_format.scale is None:
        scales = ceil_power_of_two(scales)
    else:
        scales = round_to(scales, block_format.scale)
    return round_to(blocks / scales, block_format.element), scales


def round_trip(x: Tensor, block_format: BlockFormat) -> Tensor:
    """What `x` [..., channels] reads as, after it was stored in the format."""
    elements, scales = quantize(x, block_format)
    return (elements * scales).flatten(-2)
