"""Where tensors come from: safetensors shards, or a random generator."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minidsv4.configs.files import read_json
from minidsv4.errors import StartupError
from minidsv4.kernels.ops.quantization import E4M3, E4M3_MAX
from minidsv4.offload.disk_table import temporary_file_bytes
from minidsv4.progress import ProgressBar

Encoding = Literal["float", "integer", "e4m3", "e2m1", "e8m0"]

STORED_DTYPES: dict[Encoding, tuple[torch.dtype, ...]] = {
    "float": (torch.float32, torch.bfloat16, torch.float16),
    "integer": (torch.int64, torch.int32),
    "e4m3": (E4M3,),
    "e2m1": (torch.int8, torch.uint8, torch.float4_e2m1fn_x2),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
}
RANDOM_VALUES_AT_ONCE = 1 << 28  # bounds the temporaries


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that the model expects in the checkpoint."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding = "float"
    bound: int = 0  # integers lie below it
    # Of a random stand-in.
    mean: float = 0
    std: float = 0


class WeightSource(ABC):
    def __init__(self, device: torch.device, description: str, quiet: bool) -> None:
        self.device = device
        self.progress = ProgressBar(desc=description, unit="B", unit_scale=True, disable=quiet)

    @abstractmethod
    def read_into(self, out: Tensor, spec: TensorSpec, part: tuple[slice, ...]) -> None:
        """Copy that part of the tensor into `out`, which is uint8 for a quantised encoding."""

    def map(self, spec: TensorSpec, rows: slice) -> Tensor:
        """Those rows of a quantised matrix, as uint8 in a memory-mapped file."""
        out = temporary_file_bytes(rows.stop - rows.start, spec.shape[1])
        self.read_into(out, spec, (rows,))
        return out

    def close(self, may_stay_unread: list[str]) -> None:
        """Fail if a tensor was not read, unless its name matches one of the patterns."""
        self.progress.close()


class Checkpoint(WeightSource):
    """Tensors by their stored names, which `aliases` rewrite with regular expressions."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        device: torch.device,
        aliases: dict[str, str],
        quiet: bool = False,
    ) -> None:
        super().__init__(device, "Loading weights", quiet)
        self.tensors = tensors
        self.unread: dict[str, str] = {}  # from the model's name to the stored one
        for stored_name in tensors:
            name = stored_name
            for pattern, replacement in aliases.items():
                name = re.sub(pattern, replacement, name)
            self.unread[name] = stored_name

    def read_into(self, out: Tensor, spec: TensorSpec, part: tuple[slice, ...]) -> None:
        tensor = self._take(spec)
        if out.dtype == torch.uint8:
            tensor = tensor.view(torch.uint8)
        out.copy_(tensor[part])
        self.progress.set_postfix_str(f"{len(self.unread)} tensors left", refresh=False)
        self.progress.update(out.nbytes)

    def map(self, spec: TensorSpec, rows: slice) -> Tensor:
        if isinstance(self.tensors, SafetensorsFolder):
            return self._take(spec).view(torch.uint8)[rows]
        return super().map(spec, rows)

    def _take(self, spec: TensorSpec) -> Tensor:
        if spec.name not in self.unread:
            raise StartupError(f"the checkpoint lacks the tensor {spec.name}")
        tensor = self.tensors[self.unread.pop(spec.name)]
        _check_tensor(tensor, spec)
        return tensor

    def close(self, may_stay_unread: list[str]) -> None:
        super().close(may_stay_unread)
        pattern = re.compile("|".join(may_stay_unread))
        unused = [name for name in self.unread if not pattern.fullmatch(name)]
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(
                f"the checkpoint has a tensor that the model does not use: {unused[0]}{more}"
            )


class SafetensorsFolder(Mapping[str, Tensor]):
    """Its shards are memory-mapped, so only the parts that are used are read."""

    def __init__(self, folder: Path) -> None:
        shards = [_open_shard(path) for path in _shard_paths(folder)]
        self._shard_of = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._shard_of[name].get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)


def _shard_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files")
    return [folder / file for file in sorted(set(files.values()))]


def _open_shard(path: Path) -> Any:
    if not path.exists():
        raise StartupError(f"the checkpoint has no {path}")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged: {error}") from None
    except (OSError, MemoryError, RuntimeError) as error:
        cause, _, _ = str(error).partition("\n")
        raise StartupError(
            f"{path} cannot be memory-mapped ({cause}): check its permissions, `ulimit -v`, "
            "vm.overcommit_memory, and that its file system can map files"
        ) from None


def _check_tensor(tensor: Tensor, spec: TensorSpec) -> None:
    dtypes = STORED_DTYPES[spec.encoding]
    if tensor.shape != spec.shape or tensor.dtype not in dtypes:
        raise StartupError(
            f"the tensor {spec.name} is {tensor.dtype} {list(tensor.shape)}, "
            f"but the config needs {dtypes[0]} {list(spec.shape)}"
        )
    has_indices = spec.encoding == "integer" and not tensor.is_meta
    if has_indices and not 0 <= tensor.min() <= tensor.max() < spec.bound:
        raise StartupError(f"the tensor {spec.name} has values outside 0 to {spec.bound - 1}")


class RandomWeights(WeightSource):
    """Seeded by name and part, so that ranks agree on what they all hold."""

    def __init__(self, device: torch.device, quiet: bool = False) -> None:
        super().__init__(device, "Making random weights", quiet)

    def read_into(self, out: Tensor, spec: TensorSpec, part: tuple[slice, ...]) -> None:
        if self.device.type == "meta":
            return
        seed = zlib.crc32(f"{spec.name} {part}".encode())
        generator = torch.Generator(self.device).manual_seed(seed)
        rows_at_once = max(1, RANDOM_VALUES_AT_ONCE // max(1, out[:1].numel()))
        for rows in out.split(rows_at_once):
            if spec.encoding == "e8m0":
                rows.fill_(spec.mean)
            else:
                rows.copy_(self._draw(rows, spec, generator))
        self.progress.update(out.nbytes)

    def _draw(self, like: Tensor, spec: TensorSpec, generator: torch.Generator) -> Tensor:
        """Made on the device, even for a tensor in host memory."""
        if spec.encoding in ("integer", "e2m1"):
            bound = 256 if spec.encoding == "e2m1" else spec.bound
            return torch.empty_like(like, device=self.device).random_(bound, generator=generator)
        values = torch.empty(like.shape, device=self.device)
        values.normal_(spec.mean, spec.std, generator=generator)
        if spec.encoding == "e4m3":
            return values.clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3).view(torch.uint8)
        return values
