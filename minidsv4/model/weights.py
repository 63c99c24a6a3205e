"""A model asks for each of its tensors by name and shape, and gets its rank's part in the layout that kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.formats import FP4_WEIGHT, PLAIN, Format, Packed
from minidsv4.kernels.linear import prepare
from minidsv4.kernels.vectors import Norm
from minidsv4.model.sources import Kind, Source, Wanted


def joined(parts: Sequence[Tensor], interleaved: bool = False) -> Tensor:
    """Weights with the same input, as one. SwiGLU wants each gate row next to its up row."""
    if len(parts) == 1:
        return parts[0]
    return torch.stack(list(parts), 1).flatten(0, 1) if interleaved else torch.cat(list(parts))


class Share(NamedTuple):
    """Cut a dimension into `pieces` equal ones, and take those in `own`."""

    dim: int = 0
    own: range = range(1)
    pieces: int = 1

    def of(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        first, end = (
            shape[self.dim] * piece // self.pieces for piece in (self.own.start, self.own.stop)
        )
        return (slice(None),) * self.dim + (slice(first, end),)


@dataclass(frozen=True)
class Weights:
    source: Source
    dtype: torch.dtype  # of activations
    eps: float  # of norms
    tokenizer: Path
    ranks: TensorParallelGroup
    tables_on_host: bool = False
    block: tuple[int, int] | None = (
        None  # what one scale of an FP8 weight covers, if weights are quantised
    )
    prefix: str = ""
    share: Share = Share()  # noqa: RUF009

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def divided(self, dim: int, pieces: int = 0) -> "Weights":
        """Gives this rank's part along `dim`: outputs or inputs. Ranks may get unequal numbers of `pieces`."""
        pieces = pieces or self.ranks.world_size
        return replace(self, share=Share(dim, self.ranks.shard(pieces), pieces))

    def fill(
        self,
        out: Tensor,
        name: str,
        *shape: int,
        kind: Kind = "float",
        mean: float = 0,
        spread: float = 0,
    ) -> Tensor:
        self.source.fill(
            out, Wanted(self.prefix + name, shape, kind, self.share.of(shape), mean, spread)
        )
        return out

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """For this rank's part of a tensor."""
        own = torch.empty(shape, device="meta")[self.share.of(shape)].shape
        return torch.empty(own, dtype=dtype or self.dtype, device=self.source.device)

    def float32(self, name: str, *shape: int, mean: float = 0, spread: float = 0) -> Tensor:
        return self.fill(
            self.empty(*shape, dtype=torch.float32), name, *shape, mean=mean, spread=spread
        )

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.float32(f"{name}.weight", width, mean=1), self.eps)

    def embedding(self, name: str, rows: int, width: int) -> Tensor:
        return self.fill(self.empty(rows, width), f"{name}.weight", rows, width, spread=1)

    def dense(self, inputs: int, outputs: dict[str, int], interleaved: bool = False) -> Tensor:
        """Random ones keep their input's size, so activations stay finite and tokens spread over the experts."""
        parts = [
            self.fill(self.empty(rows, inputs), f"{name}.weight", rows, inputs, spread=inputs**-0.5)
            for name, rows in outputs.items()
        ]
        return joined(parts, interleaved)

    def fill_bytes(
        self, out: Tensor, name: str, *shape: int, kind: Kind, width: int = 0, of: Kind = "e4m3"
    ) -> Tensor:
        """With quantised values; or with the scales `of` such, for rows of that `width`."""
        spread, size = (256, 2.93) if "e2m1" in (kind, of) else (64, 64.0)
        mean = 127 - round(math.log2(size * math.sqrt(width))) if kind == "e8m0" else 0
        return self.fill(out, name, *shape, kind=kind, mean=mean, spread=spread)

    def fill_rows(self, out: Packed, name: str, rows: int, width: int) -> None:
        """With a weight whose scales, if it has any, each belong to one row."""
        if out.format == PLAIN:
            self.fill(out.data, f"{name}.weight", rows, width, spread=width**-0.5)
        else:
            kind: Kind = "e2m1" if out.format.values == "e2m1" else "e4m3"
            self.fill_bytes(out.data, f"{name}.weight", rows, out.data.shape[1], kind=kind)
            self.fill_bytes(
                out.scale,
                f"{name}.scale",
                rows,
                out.scale.shape[1],
                kind="e8m0",
                width=width,
                of=kind,
            )

    def projection(self, inputs: int, outputs: dict[str, int], interleaved: bool = False) -> Packed:
        """In FP8, if the weights are quantised."""
        if not self.block:
            data = self.dense(inputs, outputs, interleaved)
            return Packed(data, data.new_empty(len(data), 0), PLAIN)
        format, parts = Format("e4m3", "e8m0", self.block[1]), []
        for name, rows in outputs.items():
            # A rank's rows need not be whole blocks, so the scales are divided only once each row has its own.
            blocks, whole = (
                (-(-rows // self.block[0]), -(-inputs // format.block)),
                replace(self, share=Share()),
            )
            data, scale = (
                self.empty(rows, inputs, dtype=torch.uint8),
                whole.empty(*blocks, dtype=torch.uint8),
            )
            self.fill_bytes(data, f"{name}.weight", rows, inputs, kind="e4m3")
            whole.fill_bytes(scale, f"{name}.scale", *blocks, kind="e8m0", width=inputs)
            scale = scale.repeat_interleave(self.block[0], 0)[:rows]
            parts.append((data, scale[self.share.of(scale.shape)].contiguous()))
        data, scale = (joined(side, interleaved) for side in zip(*parts, strict=True))
        return prepare(Packed(data, scale, format), self.dtype)

    def experts(self, own: range, inputs: int, outputs: int, *names: str) -> Packed:
        """[experts, outputs · len(names), inputs], with the named weights' rows interleaved. FP4, if quantised."""
        format, device = FP4_WEIGHT if self.block else PLAIN, self.source.device
        stack = Packed.empty((len(own), outputs * len(names), inputs), format, self.dtype, device)
        for index, expert in enumerate(
            () if self.source.invented and device.type == "meta" else own
        ):
            for offset, name in enumerate(names):
                self.fill_rows(
                    stack[index, offset :: len(names)], f"{expert}.{name}", outputs, inputs
                )
        return stack
