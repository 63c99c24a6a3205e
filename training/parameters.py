"""Trainable tensors under the checkpoint's names, their rounding, and their export."""

from typing import Literal

import torch
from torch import Tensor

from minidsv4.reference.checkpoint import Checkpoint
from minidsv4.reference.rounding import (
    E2M1_MAGNITUDES,
    E4M3,
    INDEX,
    WINDOW,
    BlockFormat,
    quantize,
    round_trip,
)

# How the release's format stores a tensor. "fp4" is for routed experts, and "table" for Engram's.
Storage = Literal["float32", "bfloat16", "fp8", "fp4", "table"]

TILE = 32  # An FP8 weight has one scale for each TILE × TILE values.
FP8_TILES = BlockFormat(E4M3, block_size=TILE * TILE, min_amax=1e-8)
FP4_ROWS = INDEX
TABLE_ROWS = WINDOW


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """Has the values of `rounded` and the gradient of `x`."""
    return rounded.detach() + (x - x.detach())


def to_tiles(weight: Tensor) -> Tensor:
    """[rows, columns] to [rows / TILE, columns / TILE, TILE²]."""
    return weight.unflatten(0, (-1, TILE)).unflatten(2, (-1, TILE)).transpose(1, 2).flatten(2)


def from_tiles(tiles: Tensor) -> Tensor:
    return tiles.unflatten(2, (TILE, TILE)).transpose(1, 2).flatten(2).flatten(0, 1)


def round_weight(weight: Tensor, storage: Storage) -> Tensor:
    if storage == "float32":
        return weight
    if storage == "bfloat16":
        return weight.bfloat16().float()
    if storage == "fp8":
        return from_tiles(round_trip(to_tiles(weight), FP8_TILES))
    return round_trip(weight, FP4_ROWS if storage == "fp4" else TABLE_ROWS)


def pack_e2m1(elements: Tensor) -> Tensor:
    """E2M1 values [rows, columns] to int8 [rows, columns / 2]. The low nibble comes first."""
    magnitude_codes = torch.bucketize(elements.abs(), torch.tensor(E2M1_MAGNITUDES))
    codes = (magnitude_codes + 8 * elements.signbit()).to(torch.uint8)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)


def export_tensor(name: str, weight: Tensor, storage: Storage) -> dict[str, Tensor]:
    """The tensor as it goes on disk, and its scales if it is quantised."""
    if storage in ("float32", "bfloat16"):
        return {name: weight.to(getattr(torch, storage))}
    if storage == "fp8":
        elements, scales = quantize(to_tiles(weight), FP8_TILES)
        stored = from_tiles(elements.flatten(2)).to(torch.float8_e4m3fn)
    elif storage == "fp4":
        elements, scales = quantize(weight, FP4_ROWS)
        stored = pack_e2m1(elements.flatten(1))
    else:
        elements, scales = quantize(weight, TABLE_ROWS)
        stored = elements.flatten(1).to(torch.float8_e4m3fn)
    scale_name = name.removesuffix("weight") + "scale"
    return {name: stored, scale_name: scales.flatten(1).to(torch.float8_e8m0fnu)}


class Parameters:
    """A tensor is made when it is first asked for: at random, or from `checkpoint`.

    An FP4 tensor is a stack of all of a layer's experts. Its name has `{}` for the expert's id.
    """

    def __init__(self, device: str, checkpoint: Checkpoint | None) -> None:
        self.device = device
        self.checkpoint = checkpoint
        self.rounding = False
        self.tensors: dict[str, Tensor] = {}
        self.storages: dict[str, Storage] = {}

    def get(
        self,
        name: str,
        storage: Storage,
        *shape: int,
        mean: float | Tensor = 0,
        std: float | None = None,
    ) -> Tensor:
        """By default, a random matrix keeps the size of its input."""
        if name not in self.tensors:
            if self.checkpoint is None:
                std = shape[-1] ** -0.5 if std is None else std
                initial = torch.randn(shape) * std + mean
            elif storage == "fp4":
                num_experts, *matrix_shape = shape
                names = [name.format(expert_id) for expert_id in range(num_experts)]
                experts = [self.checkpoint.tensor(expert, *matrix_shape) for expert in names]
                initial = torch.stack(experts)
            else:
                initial = self.checkpoint.tensor(name, *shape)
            self.tensors[name] = initial.to(self.device).requires_grad_()
            self.storages[name] = storage

        tensor = self.tensors[name]
        if self.rounding and tensor.requires_grad:
            return straight_through(tensor, round_weight(tensor.detach(), storage))
        return tensor

    def freeze(self) -> None:
        """Stops training the tensors made so far. They are rounded once, and not at each use."""
        for name, storage in self.storages.items():
            self.tensors[name] = round_weight(self.tensors[name].detach(), storage)

    def export(self) -> dict[str, Tensor]:
        exported: dict[str, Tensor] = {}
        for name, storage in self.storages.items():
            tensor = self.tensors[name].detach().cpu()
            if storage == "fp4":
                for expert_id, weight in enumerate(tensor):
                    exported |= export_tensor(name.format(expert_id), weight, storage)
            else:
                exported |= export_tensor(name, tensor, storage)
        return exported
