"""FP8 and FP4 block formats, of weights and of cache entries alike."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Format:
    values: Literal["e4m3", "e2m1", "plain"]
    scales: Literal["e8m0", "e4m3", "row", "none"]  # row: one float32 for the whole row
    block: int = 0  # channels that share a scale
    floor: float = 0.0  # a block's largest magnitude counts as at least this
    tail: int = 0  # the last channels are not rounded: their bytes follow the others'
    tail_bytes: int = 2  # of one of them: bfloat16, or float32
    hadamard: bool = False  # `write` multiplies by the Hadamard matrix before it rounds

    @property
    def tail_type(self) -> torch.dtype:
        return torch.bfloat16 if self.tail_bytes == 2 else torch.float32


PLAIN = Format("plain", "none")
WINDOW = Format("e4m3", "e8m0", 32, 1e-4)
COMPRESSED = Format("e2m1", "e4m3", 16, 6 * 2.0**-9)
INDEX = Format("e2m1", "e8m0", 32, 6 * 2.0**-126)
TAILED = Format("e4m3", "e8m0", 64, 1e-4, tail=64)  # V4's entries, as served
FP4_WEIGHT = Format("e2m1", "e8m0", 32)
FP8_ROWS = Format("e4m3", "row")


@dataclass(frozen=True, eq=False)
class Packed:
    """Vectors in a format. Unless it is plain, `data` holds bytes; E2M1 goes two to a byte, low nibble first."""

    data: Tensor
    scale: Tensor
    format: Format

    @staticmethod
    def empty(
        shape: tuple[int, ...], format: Format, dtype: torch.dtype, device: torch.device
    ) -> "Packed":
        """`dtype` is that of plain values."""
        *rows, width = shape
        stored = (
            width // 2 if format.values == "e2m1" else width + format.tail * (format.tail_bytes - 1)
        )
        data = torch.empty(
            *rows, stored, dtype=dtype if format == PLAIN else torch.uint8, device=device
        )
        scales = (width - format.tail) // format.block if format.block else 0
        return Packed(data, torch.empty(*rows, scales, dtype=torch.uint8, device=device), format)

    def __getitem__(self, rows: Any) -> "Packed":
        return Packed(self.data[rows], self.scale[rows], self.format)

    @property
    def width(self) -> int:
        stored, format = self.data.shape[-1], self.format
        return (
            2 * stored
            if format.values == "e2m1"
            else stored - format.tail * (format.tail_bytes - 1)
        )

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    @functools.cached_property
    def largest_scale(self) -> Tensor:
        """Of each row of a weight."""
        return self.scale.amax(-1)

    def unpack(self) -> Tensor:
        """The values, in float32."""
        if self.format == PLAIN:
            return self.data.float()
        if self.format.tail:
            body = self.width - self.format.tail
            tail = self.data[..., body:].contiguous().view(self.format.tail_type)
            return torch.cat(
                [
                    Packed(
                        self.data[..., :body], self.scale, replace(self.format, tail=0)
                    ).unpack(),
                    tail,
                ],
                -1,
            )
        values = _decode(self.data, self.format.values)
        scale = (
            self.scale if self.format.scales == "row" else _decode(self.scale, self.format.scales)
        )
        return (values.unflatten(-1, (scale.shape[-1], -1)) * scale.unsqueeze(-1)).flatten(-2)


@functools.cache
def _byte_values(kind: str, device: torch.device) -> Tensor:
    """What each of the 256 bytes stands for: [256, 1], or [256, 2] for E2M1."""
    byte = torch.arange(256)
    if kind == "e2m1":
        nibble = torch.tensor(E2M1_MAGNITUDES + tuple(-m for m in E2M1_MAGNITUDES))
        return torch.stack([nibble[byte & 15], nibble[byte >> 4]], 1).to(device)
    dtype = E4M3 if kind == "e4m3" else torch.float8_e8m0fnu
    return byte.to(torch.uint8).view(dtype).float().unsqueeze(1).to(device)


def _decode(data: Tensor, kind: str) -> Tensor:
    return torch.nn.functional.embedding(data.int(), _byte_values(kind, data.device)).flatten(-2)


def exponent_above(x: Tensor) -> Tensor:
    """The E8M0 byte of the smallest power of two that is at least `x`."""
    return (x.view(torch.int32) + 0x7FFFFF) >> 23


def pack(x: Tensor, format: Format) -> Packed:
    """Round to a block format: to nearest, ties to even, clamped to the type's range."""
    if format.tail:
        body = pack(x[..., : -format.tail], replace(format, tail=0))
        tail = x[..., -format.tail :].to(format.tail_type).contiguous().view(torch.uint8)
        return Packed(torch.cat([body.data, tail], -1), body.scale, format)
    blocks = x.float().unflatten(-1, (-1, format.block))
    largest = 448.0 if format.values == "e4m3" else 6.0
    # Through float64, because a GPU would divide by multiplying with the rounded reciprocal.
    least_scale = (blocks.abs().amax(-1).clamp(min=format.floor).double() / largest).float()
    if format.scales == "e8m0":
        scale = exponent_above(least_scale).to(torch.uint8)
    else:
        scale = least_scale.clamp(max=448).to(E4M3).view(torch.uint8)
    scaled = (
        (blocks / _decode(scale, format.scales).unsqueeze(-1)).clamp(-largest, largest).flatten(-2)
    )
    if format.values == "e4m3":
        return Packed(scaled.to(E4M3).view(torch.uint8), scale, format)
    # E2M1 counts in steps of 1/2 up to 2, of 1 up to 4, then of 2.
    size = scaled.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    size = (size / step).round() * step
    code = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).to(torch.uint8)
    code |= scaled.signbit().to(torch.uint8) << 3
    return Packed(code[..., 0::2] | code[..., 1::2] << 4, scale, format)


def fold_scales(weight: Packed) -> Packed:
    """An FP8 weight with one scale a row, which a matrix product can apply at its end.

    Scales are powers of two, so only values below 2^-13 of their row's largest can lose bits.
    """
    values = weight.unpack()
    exponent = exponent_above(values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448)
    scale = (exponent << 23).view(torch.float32)
    return Packed((values / scale).to(E4M3).view(torch.uint8), scale, FP8_ROWS)
