"""Where tensors come from: safetensors shards, or a random generator."""

import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from minidsv4.configs.model import read_json
from minidsv4.errors import StartupError
from minidsv4.kernels.formats import E4M3

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
BYTES = {"e4m3": (E4M3,), "e2m1": (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)}
SCALES = (torch.float8_e8m0fnu, torch.uint8)
ALIASES = {"markov_head.markov_w1": "markov_head.embed", "markov_head.markov_w2": "markov_head.head"}


class Source(ABC):
    invented = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def floats(self, name: str, shape: tuple[int, ...], mean: float, spread: float) -> Tensor:
        """`mean` and `spread` are what a random stand-in should have."""

    @abstractmethod
    def quantised(self, name: str, kind: str, shape: tuple[int, int], scales: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The bytes of `name.weight` and of `name.scale`, which have these shapes."""

    @abstractmethod
    def close(self, ignored: str) -> None:
        """Fail if a tensor was not taken, unless its name matches `ignored`."""


def _shards(index: Path) -> set[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files")
    return set(files.values())


class Checkpoint(Source):
    """Shards are mapped, and each tensor goes straight to the device."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(device)
        index = folder / "model.safetensors.index.json"
        files = _shards(index) if index.exists() else {"model.safetensors"}
        self.unread: dict[str, tuple[Any, str]] = {}
        for path in (folder / file for file in sorted(files)):
            if not path.exists():
                raise StartupError(f"the checkpoint has no {path}")
            try:
                shard = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is truncated or damaged: {error}") from None
            for stored in shard.keys():  # noqa: SIM118
                stem, _, last = stored.rpartition(".")
                for alias, name in ALIASES.items():
                    stem = stem.replace(alias, name)
                self.unread[f"{stem}.{last}" if stem else last] = shard, stored
        size = sum((folder / file).stat().st_size for file in files)
        self.progress = tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, delay=1)

    def _take(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if name not in self.unread:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        shard, stored = self.unread.pop(name)
        tensor: Tensor = shard.get_tensor(stored)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise StartupError(f"the tensor {name} is {found}, but the config needs {dtypes[0]} {list(shape)}")
        self.progress.update(tensor.nbytes)
        return (tensor if tensor.dtype in FLOATS else tensor.view(torch.uint8)).to(self.device, copy=True)

    def floats(self, name: str, shape: tuple[int, ...], mean: float, spread: float) -> Tensor:
        return self._take(name, shape, FLOATS)

    def quantised(self, name: str, kind: str, shape: tuple[int, int], scales: tuple[int, int]) -> tuple[Tensor, Tensor]:
        return self._take(f"{name}.weight", shape, BYTES[kind]), self._take(f"{name}.scale", scales, SCALES)

    def close(self, ignored: str) -> None:
        self.progress.close()
        if unused := [name for name in self.unread if not re.fullmatch(ignored, name)]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(f"the checkpoint has a tensor that the model does not use: {unused[0]}{more}")


class RandomWeights(Source):
    """Projections keep their input's size, so activations stay finite and tokens spread over the experts."""

    invented = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.generator = torch.Generator(device).manual_seed(0)
        self.progress = tqdm(desc="Making random weights", unit="B", unit_scale=True, delay=1)

    def floats(self, name: str, shape: tuple[int, ...], mean: float, spread: float) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(mean, spread, generator=self.generator)

    def quantised(self, name: str, kind: str, shape: tuple[int, int], scales: tuple[int, int]) -> tuple[Tensor, Tensor]:
        if kind == "e2m1":
            data = torch.empty(shape, dtype=torch.uint8, device=self.device).random_(generator=self.generator)
            length = 2.93 * math.sqrt(2 * shape[1])  # of a row of uniform E2M1 codes
        else:
            data = self.floats(name, shape, 0, 64).clamp_(-448, 448).to(E4M3).view(torch.uint8)
            length = 64 * math.sqrt(shape[1])
        self.progress.update(data.nbytes)
        return data, data.new_full(scales, 127 - round(math.log2(length)))

    def close(self, ignored: str) -> None:
        self.progress.close()
