"""Block-scaled FP8 and FP4, for weights and cache entries alike."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; bit 3 is the sign
E2M1_MAX = 6.0


@dataclass(frozen=True)
class QuantFormat:
    values: Literal["e4m3", "e2m1", "plain"]
    scales: Literal["e8m0", "e4m3", "row", "none"]  # row: one float32 for the whole vector
    block_size: int = 0  # channels that share a scale
    min_amax: float = 0.0  # a block's largest magnitude counts as at least this
    tail: int = 0  # so many last channels are not quantised; their bytes follow the others'
    tail_bytes: int = 2  # of one such channel: bfloat16, or float32
    hadamard: bool = False  # entries are multiplied by the Hadamard matrix before they are rounded

    @property
    def tail_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.tail_bytes == 2 else torch.float32


UNQUANTIZED = QuantFormat("plain", "none")

# Weights.
MXFP8 = QuantFormat("e4m3", "e8m0", block_size=32)
MXFP4 = QuantFormat("e2m1", "e8m0", block_size=32)
FP8_PER_ROW = QuantFormat("e4m3", "row")

# Cache entries. The models were trained with these roundings.
WINDOW_FORMAT = QuantFormat("e4m3", "e8m0", block_size=32, min_amax=1e-4)
COMPRESSED_FORMAT = QuantFormat("e2m1", "e4m3", block_size=16, min_amax=6 * 2.0**-9)
INDEX_FORMAT = QuantFormat("e2m1", "e8m0", block_size=32, min_amax=6 * 2.0**-126)
V4_KV_FORMAT = QuantFormat("e4m3", "e8m0", block_size=64, min_amax=1e-4, tail=64)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Vectors along the last axis, in a format."""

    data: Tensor  # uint8 [..., bytes], E2M1 two to a byte and low nibble first; or plain floats
    scale: Tensor  # uint8 [..., blocks]; or float32 [..., 1] for a scale per row
    format: QuantFormat

    @staticmethod
    def empty(
        shape: tuple[int, ...], format: QuantFormat, dtype: torch.dtype, device: torch.device
    ) -> "QuantizedTensor":
        """`shape` counts channels, and `dtype` matters only if the format is UNQUANTIZED."""
        *leading, width = shape
        if format == UNQUANTIZED:
            return QuantizedTensor.unquantized(torch.empty(shape, dtype=dtype, device=device))
        body = width - format.tail
        body_bytes = body // 2 if format.values == "e2m1" else body
        num_bytes = body_bytes + format.tail * format.tail_bytes
        data = torch.empty(*leading, num_bytes, dtype=torch.uint8, device=device)
        scale = torch.empty(*leading, body // format.block_size, dtype=torch.uint8, device=device)
        return QuantizedTensor(data, scale, format)

    @staticmethod
    def unquantized(x: Tensor) -> "QuantizedTensor":
        no_scales = x.new_empty(*x.shape[:-1], 0, dtype=torch.uint8)
        return QuantizedTensor(x, no_scales, UNQUANTIZED)

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        return QuantizedTensor(self.data[index], self.scale[index], self.format)

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    @property
    def width(self) -> int:
        """The channels of a vector."""
        body = self.data.shape[-1] - self.format.tail * self.format.tail_bytes
        return (2 * body if self.format.values == "e2m1" else body) + self.format.tail

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    @functools.cached_property
    def max_scale(self) -> Tensor:
        """The largest scale of each vector."""
        return self.scale.amax(-1)

    def refresh_max_scale(self) -> None:
        """After `scale` was changed in place. A CUDA graph may hold the old result's address."""
        if "max_scale" in vars(self):
            self.max_scale.copy_(self.scale.amax(-1))

    def dequantize(self) -> Tensor:
        """float32 [..., width]."""
        format = self.format
        if format == UNQUANTIZED:
            return self.data.float()
        if format.tail:
            split = self.width - format.tail
            body = QuantizedTensor(self.data[..., :split], self.scale, replace(format, tail=0))
            tail = self.data[..., split:].contiguous().view(format.tail_dtype)
            return torch.cat([body.dequantize(), tail], -1)
        values = _decode(self.data, format.values)
        scale = self.scale if format.scales == "row" else _decode(self.scale, format.scales)
        blocks = values.unflatten(-1, (scale.shape[-1], -1))
        return (blocks * scale.unsqueeze(-1)).flatten(-2)


@functools.cache
def _byte_values(encoding: str, device: torch.device) -> Tensor:
    """What each byte stands for: float32 [256, 1], or [256, 2] for E2M1."""
    byte = torch.arange(256)
    if encoding == "e2m1":
        magnitudes = torch.tensor(E2M1_MAGNITUDES)
        nibble_values = torch.cat([magnitudes, -magnitudes])
        return torch.stack([nibble_values[byte & 15], nibble_values[byte >> 4]], 1).to(device)
    dtype = E4M3 if encoding == "e4m3" else torch.float8_e8m0fnu
    return byte.to(torch.uint8).view(dtype).float().unsqueeze(1).to(device)


def _decode(data: Tensor, encoding: str) -> Tensor:
    return F.embedding(data.int(), _byte_values(encoding, data.device)).flatten(-2)


def _ceil_to_e8m0(x: Tensor) -> Tensor:
    """The biased exponent (int32) of the smallest power of two that is at least the float32 x."""
    return (x.view(torch.int32) + 0x7FFFFF) >> 23


def _encode_e2m1(x: Tensor) -> Tensor:
    """From float32 [..., width] within ±6 to uint8 [..., width / 2]."""
    magnitude = x.abs()
    # E2M1 counts in steps of 1/2 up to 2, of 1 up to 4, and then of 2.
    step = torch.where(magnitude < 2, 0.5, torch.where(magnitude < 4, 1.0, 2.0))
    magnitude = (magnitude / step).round() * step
    # In each of those ranges the code is linear in the magnitude, and that line is the lowest.
    code = torch.minimum(magnitude * 2, magnitude + 2).minimum(magnitude / 2 + 4).to(torch.uint8)
    code |= x.signbit().to(torch.uint8) << 3
    return code[..., 0::2] | code[..., 1::2] << 4


def quantize(x: Tensor, format: QuantFormat) -> QuantizedTensor:
    """Round x [..., width] to a block format: to nearest, ties to even, clamped to the range."""
    if format.tail:
        body = quantize(x[..., : -format.tail], replace(format, tail=0))
        tail = x[..., -format.tail :].to(format.tail_dtype).contiguous().view(torch.uint8)
        return QuantizedTensor(torch.cat([body.data, tail], -1), body.scale, format)

    blocks = x.float().unflatten(-1, (-1, format.block_size))
    amax = blocks.abs().amax(-1).clamp(min=format.min_amax)
    max_value = E4M3_MAX if format.values == "e4m3" else E2M1_MAX
    # Through float64, because a GPU would divide by multiplying with the rounded reciprocal.
    exact_scale = (amax.double() / max_value).float()
    if format.scales == "e8m0":
        scale = _ceil_to_e8m0(exact_scale).to(torch.uint8)
    else:
        scale = exact_scale.clamp(max=E4M3_MAX).to(E4M3).view(torch.uint8)

    scaled = blocks / _decode(scale, format.scales).unsqueeze(-1)
    scaled = scaled.clamp(-max_value, max_value).flatten(-2)
    data = scaled.to(E4M3).view(torch.uint8) if format.values == "e4m3" else _encode_e2m1(scaled)
    return QuantizedTensor(data, scale, format)


def fold_scales(weight: QuantizedTensor) -> QuantizedTensor:
    """An FP8 weight with one scale for each row, which a GEMM can apply in its epilogue.

    Scales are powers of two, so only values below 2^-13 of their row's largest can lose bits.
    """
    if weight.data.is_meta:  # PyTorch would take a second to work out a model's shapes
        scale = weight.data.new_empty(*weight.data.shape[:-1], 1, dtype=torch.float32)
        return QuantizedTensor(weight.data, scale, FP8_PER_ROW)
    values = weight.dequantize()
    amax = values.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    scale = (_ceil_to_e8m0(amax / E4M3_MAX) << 23).view(torch.float32)
    return QuantizedTensor((values / scale).to(E4M3).view(torch.uint8), scale, FP8_PER_ROW)
