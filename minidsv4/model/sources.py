"""Where tensors come from: safetensors shards, or a random generator."""

import re
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from minidsv4.configs.files import read_json
from minidsv4.errors import StartupError
from minidsv4.kernels.formats import E4M3

Kind = Literal["float", "integer", "e4m3", "e2m1", "e8m0"]
TYPES: dict[Kind, tuple[torch.dtype, ...]] = {
    "float": (torch.float32, torch.bfloat16, torch.float16),
    "integer": (torch.int64, torch.int32),
    "e4m3": (E4M3,),
    "e2m1": (torch.int8, torch.uint8, torch.float4_e2m1fn_x2),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
}


class Wanted(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Kind
    part: tuple[slice, ...]
    mean: float  # of a random stand-in
    spread: float  # likewise; and integers must lie below it


class Source(ABC):
    invented = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def fill(self, out: Tensor, wanted: Wanted) -> None:
        """Copy the tensor's part into `out`, which holds bytes if the kind is quantised."""

    @abstractmethod
    def close(self, ignored: str) -> None:
        """Fail if a tensor was not taken, unless its name matches `ignored`."""


def _shards(index: Path) -> set[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files")
    return set(files.values())


class Checkpoint(Source):
    """Shards are mapped, so only the wanted parts are read. `aliases` turn other spellings into the model's names."""

    def __init__(
        self, folder: Path, device: torch.device, aliases: dict[str, str], quiet: bool = False
    ) -> None:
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
                name = stored
                for pattern, spelling in aliases.items():
                    name = re.sub(pattern, spelling, name)
                self.unread[name] = shard, stored
        self.progress = tqdm(
            desc="Loading weights", unit="B", unit_scale=True, delay=1, disable=quiet
        )

    def fill(self, out: Tensor, wanted: Wanted) -> None:
        name, shape, kind, part, _, bound = wanted
        if name not in self.unread:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        shard, stored = self.unread.pop(name)
        tensor: Tensor = shard.get_tensor(stored)
        if tensor.shape != shape or tensor.dtype not in TYPES[kind]:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise StartupError(
                f"the tensor {name} is {found}, but the config needs {TYPES[kind][0]} {list(shape)}"
            )
        if (
            kind == "integer"
            and not tensor.is_meta
            and not 0 <= tensor.min() <= tensor.max() < bound
        ):
            raise StartupError(f"the tensor {name} has values outside 0 to {bound - 1}")
        out.copy_((tensor.view(torch.uint8) if out.dtype == torch.uint8 else tensor)[part])
        self.progress.update(out.nbytes)

    def close(self, ignored: str) -> None:
        self.progress.close()
        if unused := [name for name in self.unread if not re.fullmatch(ignored, name)]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(
                f"the checkpoint has a tensor that the model does not use: {unused[0]}{more}"
            )


class RandomWeights(Source):
    """Seeded by name and part, so that ranks agree on what they all hold. On the meta device, nothing is made."""

    invented = True

    def __init__(self, device: torch.device, quiet: bool = False) -> None:
        super().__init__(device)
        self.progress = tqdm(
            desc="Making random weights", unit="B", unit_scale=True, delay=1, disable=quiet
        )

    def fill(self, out: Tensor, wanted: Wanted) -> None:
        if self.device.type == "meta":
            return
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(repr(wanted).encode()))
        for rows in out.split(
            max(1, (1 << 28) // max(1, out[:1].numel()))
        ):  # bounds the temporaries
            if wanted.kind == "e8m0":
                rows.fill_(wanted.mean)
            elif wanted.kind in ("integer", "e2m1"):
                rows.copy_(
                    torch.empty_like(rows, device=self.device).random_(
                        int(wanted.spread), generator=generator
                    )
                )
            else:
                x = torch.empty(rows.shape, device=self.device).normal_(
                    wanted.mean, wanted.spread, generator=generator
                )
                rows.copy_(
                    x.clamp_(-448, 448).to(E4M3).view(torch.uint8) if wanted.kind == "e4m3" else x
                )
        self.progress.update(out.nbytes)

    def close(self, ignored: str) -> None:
        self.progress.close()
