"""Reads a checkpoint's tensors by name, and turns quantised ones into plain floats."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.errors import StartupError
from minidsv4.reference.ops import Mixer, RMSNorm
from minidsv4.reference.rounding import E2M1_MAGNITUDES

PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
ROW_BLOCK = (1, 32)  # what one scale covers in a routed expert and in an Engram table


def read_tensors(folder: Path) -> dict[str, Tensor]:
    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise StartupError(f"{folder} has no model*.safetensors")
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            shard = load_file(path)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
        for name, tensor in shard.items():
            # Some repackaged checkpoints keep V4's names for the Markov head.
            name = name.replace(".markov_w1.", ".embed.").replace(".markov_w2.", ".head.")
            if name in tensors:
                raise StartupError(f"more than one file in {folder} holds {name}")
            tensors[name] = tensor
    return tensors


def unpack_e2m1(packed: Tensor) -> Tensor:
    """int8 [rows, columns / 2] to float32 [rows, columns]. The low nibble comes first."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32)
    code_values = torch.cat([magnitudes, -magnitudes])
    pairs = packed.view(torch.uint8).int()
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    return code_values[codes]


@dataclass(frozen=True)
class Checkpoint:
    """The tensors under a prefix: `weights / "attn"` is the view one level further down."""

    folder: Path
    config: DeepseekV41Config
    tensors: dict[str, Tensor]  # as they are on disk
    dtype: torch.dtype
    device: torch.device
    prefix: str = ""

    def __truediv__(self, name: str) -> "Checkpoint":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        tensor = self._stored(name)
        if tensor.dtype not in PLAIN_DTYPES:
            tensor = self._dequantized(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        # The copy frees the model from the file, which is mapped into memory.
        return tensor.to(self.device, self.dtype, copy=True)

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self.tensor(f"{name}.weight", rows, columns)

    def norm(self, name: str, channels: int) -> RMSNorm:
        return RMSNorm(self.tensor(f"{name}.weight", channels), self.config.rms_norm_eps)

    def mixer(self, name: str) -> Mixer:
        config = self.config
        num_mixes = (2 + config.hc_mult) * config.hc_mult
        return Mixer(
            fn=self.tensor(f"{name}_fn", num_mixes, config.hc_mult * config.hidden_size),
            base=self.tensor(f"{name}_base", num_mixes),
            scale=self.tensor(f"{name}_scale", 3),
            norm_eps=config.rms_norm_eps,
            hc_eps=config.hc_eps,
            sinkhorn_iters=config.hc_sinkhorn_iters,
        )

    def _stored(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise StartupError(f"the checkpoint in {self.folder} has no tensor {name}")
        return self.tensors[name]

    def _dequantized(self, name: str) -> Tensor:
        stored = self._stored(name)
        quantization = self.config.quantization_config
        if stored.dtype not in (torch.int8, torch.float8_e4m3fn) or stored.dim() != 2:
            raise StartupError(f"{name} is neither plain floats nor an FP8 or FP4 matrix")
        if quantization is None:
            raise StartupError(f"{name} is quantised, but the config has no quantization_config")

        is_fp4 = stored.dtype == torch.int8
        elements = unpack_e2m1(stored) if is_fp4 else stored.float()
        has_row_scales = is_fp4 or name.endswith("engram.embed.weight")
        block_rows, block_columns = ROW_BLOCK if has_row_scales else quantization.weight_block_size

        rows, columns = elements.shape
        scale_name = name.removesuffix("weight") + "scale"
        scales = self._stored(scale_name)
        shape = [math.ceil(rows / block_rows), math.ceil(columns / block_columns)]
        if scales.dtype != torch.float8_e8m0fnu or list(scales.shape) != shape:
            raise StartupError(
                f"{scale_name} should be E8M0 {shape}, but is {scales.dtype} {list(scales.shape)}"
            )
        scales = scales.float().repeat_interleave(block_rows, 0).repeat_interleave(block_columns, 1)
        return elements * scales[:rows, :columns]
