"""Trainable tensors under the checkpoint's names, their rounding, and their export in the release's format."""

from typing import Literal

import torch
from torch import Tensor

from minidsv4.kernels.formats import E4M3, INDEX, WINDOW, Format, Packed, pack

Kind = Literal["float32", "bfloat16", "fp8", "fp4", "table"]
FORMATS = {"fp8": Format("e4m3", "e8m0", 32 * 32, 1e-8), "fp4": INDEX, "table": WINDOW}


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded.detach() + (x - x.detach())


def _tiles(x: Tensor) -> Tensor:
    """An FP8 weight has a scale for each 32 × 32 values."""
    return x.unflatten(0, (-1, 32)).unflatten(2, (-1, 32)).transpose(1, 2).flatten(2)


def _untiled(x: Tensor) -> Tensor:
    return x.unflatten(2, (32, 32)).transpose(1, 2).flatten(2).flatten(0, 1)


class Parameters:
    """A tensor is made when it is first asked for. An FP4 one is a stack, with `{}` for the expert in its name."""

    def __init__(self, device: str) -> None:
        self.device, self.rounded = device, False
        self.values: dict[str, Tensor] = {}
        self.kinds: dict[str, Kind] = {}
        self.earlier: dict[str, Tensor] = {}  # an export to start from

    def __call__(
        self,
        name: str,
        kind: Kind,
        *shape: int,
        mean: float | Tensor = 0,
        spread: float | None = None,
    ) -> Tensor:
        if name not in self.values:
            spread = shape[-1] ** -0.5 if spread is None else spread
            start = (
                self._imported(name, kind, shape[0])
                if self.earlier
                else torch.randn(shape) * spread + mean
            )
            self.values[name], self.kinds[name] = start.to(self.device).requires_grad_(), kind
        x = self.values[name]
        if not (self.rounded and x.requires_grad) or kind == "float32":
            return x
        if kind == "bfloat16":
            return straight_through(x, x.bfloat16().float())
        values = pack((_tiles(x) if kind == "fp8" else x).detach(), FORMATS[kind]).unpack()
        return straight_through(x, _untiled(values) if kind == "fp8" else values)

    def _imported(self, name: str, kind: Kind, count: int) -> Tensor:
        if "{}" in name:
            return torch.stack(
                [self._imported(name.format(expert), kind, 0) for expert in range(count)]
            )
        if kind not in FORMATS:
            return self.earlier[name].float()
        data, scale = (
            self.earlier[own].view(torch.uint8)
            for own in (name, name.removesuffix("weight") + "scale")
        )
        return Packed(
            data, scale.repeat_interleave(len(data) // len(scale), 0), FORMATS[kind]
        ).unpack()

    def freeze(self) -> None:
        """The tensors made so far keep the values that they have now, which spares rounding them at each use."""
        self.values = {name: self(name, kind).detach() for name, kind in self.kinds.items()}

    def export(self) -> dict[str, Tensor]:
        tensors = {}
        for name, value in self.values.items():
            x, kind = value.detach().cpu(), self.kinds[name]
            if kind not in FORMATS:
                tensors[name] = x.to(getattr(torch, kind))
                continue
            packed = pack(_tiles(x) if kind == "fp8" else x, FORMATS[kind])
            data, scale = (
                (_untiled(packed.data), packed.scale[..., 0])
                if kind == "fp8"
                else (packed.data, packed.scale)
            )
            data, scale = (
                data.view(torch.int8 if kind == "fp4" else E4M3),
                scale.view(torch.float8_e8m0fnu),
            )
            for expert, parts in enumerate(
                zip(data, scale, strict=True) if kind == "fp4" else [(data, scale)]
            ):
                own = name.format(expert)
                tensors[own], tensors[own.removesuffix("weight") + "scale"] = (
                    part.clone() for part in parts
                )
        return tensors
