"""A model asks for each of its tensors by name and shape, and gets it in the layout that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from minidsv4.kernels.formats import FP4_WEIGHT, Format, Packed
from minidsv4.kernels.linear import prepare
from minidsv4.kernels.vectors import Norm
from minidsv4.model.sources import Source


def joined(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    """Weights with the same input, as one. SwiGLU wants each gate row next to its up row."""
    return torch.stack(list(parts), 1).flatten(0, 1) if interleaved else torch.cat(list(parts))


@dataclass(frozen=True)
class Weights:
    source: Source
    dtype: torch.dtype  # of activations
    eps: float  # of norms
    tokenizer: Path
    block: tuple[int, int] = (0, 0)  # what one scale of an FP8 weight covers
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def float32(self, name: str, *shape: int, mean: float = 0, spread: float = 0) -> Tensor:
        return self.source.floats(self.prefix + name, shape, mean, spread).float()

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.float32(f"{name}.weight", width, mean=1), self.eps)

    def embedding(self, name: str, rows: int, width: int) -> Tensor:
        return self.source.floats(f"{self.prefix}{name}.weight", (rows, width), 0, 1).to(self.dtype)

    def dense(self, inputs: int, outputs: dict[str, int], interleaved: bool = False) -> Tensor:
        parts = [
            self.source.floats(f"{self.prefix}{name}.weight", (rows, inputs), 0, inputs**-0.5).to(self.dtype)
            for name, rows in outputs.items()
        ]
        return joined(parts, interleaved)

    def packed(self, name: str, rows: int, width: int, format: Format, block_rows: int = 1) -> Packed:
        shape = rows, width // 2 if format.values == "e2m1" else width
        scales = -(-rows // block_rows), -(-width // format.block)
        data, scale = self.source.quantised(self.prefix + name, format.values, shape, scales)
        return Packed(data, scale.repeat_interleave(block_rows, 0)[:rows] if block_rows > 1 else scale, format)

    def fp8(self, inputs: int, outputs: dict[str, int], interleaved: bool = False) -> Packed:
        format = Format("e4m3", "e8m0", self.block[1])
        parts = [self.packed(name, rows, inputs, format, self.block[0]) for name, rows in outputs.items()]
        data, scale = joined([p.data for p in parts], interleaved), joined([p.scale for p in parts], interleaved)
        return prepare(Packed(data, scale, format), self.dtype)

    def fp4_experts(self, count: int, inputs: int, outputs: int, *names: str) -> Packed:
        """[count, outputs · len(names), inputs], with the rows of the named weights interleaved."""
        stack = Packed.empty((count, outputs * len(names), inputs), FP4_WEIGHT, self.dtype, self.source.device)
        for expert in range(count):
            for offset, name in enumerate(names):
                part = self.packed(f"{expert}.{name}", outputs, inputs, FP4_WEIGHT)
                rows = slice(offset, None, len(names))
                stack.data[expert, rows], stack.scale[expert, rows] = part.data, part.scale
        return stack
