"""Reads a tensor by name and shape, and gives this rank's part in the layout that kernels read.

Shapes are always those of the whole tensor. Random stand-ins for a projection keep their input's
magnitude, so that activations stay finite and tokens spread over the experts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from minidsv4.configs.model import ModelConfig
from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.ops.linear import prepare_weight
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.ops.quantization import (
    MXFP4,
    MXFP8,
    UNQUANTIZED,
    QuantFormat,
    QuantizedTensor,
)
from minidsv4.kernels.sizes import cdiv
from minidsv4.model.layers.vocab import Embedding, LMHead
from minidsv4.model.loading.sources import RandomWeights, TensorSpec, WeightSource

ValueEncoding = Literal["e4m3", "e2m1"]
RANDOM_STD: dict[ValueEncoding, float] = {"e4m3": 64.0, "e2m1": 2.93}  # before their scales


@dataclass(frozen=True)
class Shard:
    """Cut `dim` into `num_pieces` equal pieces, and take some of them."""

    dim: int = 0
    pieces: range = range(1)
    num_pieces: int = 1

    def part_of(self, shape: Sequence[int]) -> tuple[slice, ...]:
        start = shape[self.dim] * self.pieces.start // self.num_pieces
        stop = shape[self.dim] * self.pieces.stop // self.num_pieces
        return (slice(None),) * self.dim + (slice(start, stop),)


WHOLE = Shard()


def concat_rows(weights: Sequence[Tensor], interleave: bool = False) -> Tensor:
    """Weights with the same input, as one. SwiGLU wants each gate row next to its up row."""
    if len(weights) == 1:
        return weights[0]
    if weights[0].is_meta:  # there, `cat` would import PyTorch's compiler, which takes seconds
        return weights[0].new_empty(sum(map(len, weights)), *weights[0].shape[1:])
    if interleave:
        return torch.stack(list(weights), 1).flatten(0, 1)
    return torch.cat(list(weights))


def values_spec(name: str, shape: tuple[int, ...], encoding: ValueEncoding) -> TensorSpec:
    return TensorSpec(name, shape, encoding, std=RANDOM_STD[encoding])


def scales_spec(
    name: str, shape: tuple[int, ...], values: ValueEncoding, in_features: int
) -> TensorSpec:
    exponent = -round(math.log2(RANDOM_STD[values] * math.sqrt(in_features)))
    return TensorSpec(name, shape, "e8m0", mean=127 + exponent)


@dataclass(frozen=True)
class WeightLoader:
    source: WeightSource
    dtype: torch.dtype  # of the activations
    norm_eps: float
    tp: TensorParallelGroup
    fp8_block: tuple[int, int] | None = None  # what one scale covers, if weights are quantised
    prefix: str = ""
    shard: Shard = WHOLE

    @property
    def device(self) -> torch.device:
        return self.source.device

    @property
    def is_random(self) -> bool:
        return isinstance(self.source, RandomWeights)

    def scope(self, name: str) -> "WeightLoader":
        """For the tensors whose names go on with `name.`."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def column_parallel(self, num_pieces: int | None = None) -> "WeightLoader":
        """Shards the first axis: a weight's outputs. Ranks may get unequal numbers of pieces."""
        return self._sharded(0, num_pieces or self.tp.world_size)

    def row_parallel(self, num_pieces: int | None = None) -> "WeightLoader":
        """Shards the second axis: a weight's inputs. The results then need an all-reduce."""
        return self._sharded(1, num_pieces or self.tp.world_size)

    def _sharded(self, dim: int, num_pieces: int) -> "WeightLoader":
        return replace(self, shard=Shard(dim, self.tp.shard(num_pieces), num_pieces))

    def read_into(self, out: Tensor, spec: TensorSpec) -> None:
        named = replace(spec, name=self.prefix + spec.name)
        self.source.read_into(out, named, self.shard.part_of(spec.shape))

    def read(self, spec: TensorSpec, dtype: torch.dtype) -> Tensor:
        part = torch.empty(spec.shape, device="meta")[self.shard.part_of(spec.shape)]
        out = torch.empty(part.shape, dtype=dtype, device=self.device)
        self.read_into(out, spec)
        return out

    def float32(self, name: str, *shape: int, mean: float = 0, std: float = 0) -> Tensor:
        return self.read(TensorSpec(name, shape, mean=mean, std=std), torch.float32)

    def rmsnorm(self, name: str, width: int) -> RMSNorm:
        return RMSNorm(self.float32(f"{name}.weight", width, mean=1), self.norm_eps)

    def embedding(self, name: str, num_rows: int, width: int) -> Tensor:
        return self.read(TensorSpec(f"{name}.weight", (num_rows, width), std=1), self.dtype)

    def linear_unquantized(
        self, in_features: int, out_features: dict[str, int], interleave: bool = False
    ) -> Tensor:
        """The weights that `out_features` names, as one."""
        specs = [
            TensorSpec(f"{name}.weight", (size, in_features), std=in_features**-0.5)
            for name, size in out_features.items()
        ]
        return concat_rows([self.read(spec, self.dtype) for spec in specs], interleave)

    def linear(
        self, in_features: int, out_features: dict[str, int], interleave: bool = False
    ) -> QuantizedTensor:
        """The same, for weights that are in FP8 if the checkpoint is quantised."""
        if not self.fp8_block:
            weight = self.linear_unquantized(in_features, out_features, interleave)
            return QuantizedTensor.unquantized(weight)
        parts = [self._fp8(name, size, in_features) for name, size in out_features.items()]
        data = concat_rows([part.data for part in parts], interleave)
        scale = concat_rows([part.scale for part in parts], interleave)
        return prepare_weight(QuantizedTensor(data, scale, parts[0].format), self.dtype)

    def _fp8(self, name: str, out_features: int, in_features: int) -> QuantizedTensor:
        assert self.fp8_block
        block_rows, block_columns = self.fp8_block
        spec = values_spec(f"{name}.weight", (out_features, in_features), "e4m3")
        data = self.read(spec, torch.uint8)

        # A rank's rows need not be whole blocks, so scales are sharded once each row has its own.
        num_blocks = (cdiv(out_features, block_rows), cdiv(in_features, block_columns))
        spec = scales_spec(f"{name}.scale", num_blocks, "e4m3", in_features)
        block_scales = replace(self, shard=WHOLE).read(spec, torch.uint8)
        row_scales = block_scales.repeat_interleave(block_rows, 0)[:out_features]
        scale = row_scales[self.shard.part_of(row_scales.shape)].contiguous()
        return QuantizedTensor(data, scale, QuantFormat("e4m3", "e8m0", block_columns))

    def read_rows_into(self, out: QuantizedTensor, name: str, num_rows: int) -> None:
        """For a weight [num_rows, width] whose scales, if it has any, each belong to one row."""
        width = out.width
        if out.format == UNQUANTIZED:
            spec = TensorSpec(f"{name}.weight", (num_rows, width), std=width**-0.5)
            self.read_into(out.data, spec)
            return
        encoding: ValueEncoding = "e2m1" if out.format.values == "e2m1" else "e4m3"
        data_shape = (num_rows, out.data.shape[1])
        scale_shape = (num_rows, out.scale.shape[1])
        self.read_into(out.data, values_spec(f"{name}.weight", data_shape, encoding))
        self.read_into(out.scale, scales_spec(f"{name}.scale", scale_shape, encoding, width))

    def map_rows(self, name: str, num_rows: int, width: int) -> QuantizedTensor:
        """The same for an MXFP8 weight that stays in its file."""
        (rows,) = self.shard.part_of((num_rows, width))
        name = self.prefix + name
        scale_shape = (num_rows, width // MXFP8.block_size)
        data = self.source.map(values_spec(f"{name}.weight", (num_rows, width), "e4m3"), rows)
        scale = self.source.map(scales_spec(f"{name}.scale", scale_shape, "e4m3", width), rows)
        return QuantizedTensor(data, scale, MXFP8)

    def expert_stack(
        self, experts: range, in_features: int, out_features: int, names: Sequence[str]
    ) -> QuantizedTensor:
        """[experts, out_features · len(names), in_features], with the names' rows interleaved."""
        shape = (len(experts), out_features * len(names), in_features)
        format = MXFP4 if self.fp8_block else UNQUANTIZED
        stack = QuantizedTensor.empty(shape, format, self.dtype, self.device)
        if self.is_random and stack.data.is_meta:  # only the size is wanted, and there are many
            return stack
        for index, expert in enumerate(experts):
            for offset, name in enumerate(names):
                rows = stack[index, offset :: len(names)]
                self.read_rows_into(rows, f"{expert}.{name}", out_features)
        return stack


def load_vocab(
    loader: WeightLoader, config: ModelConfig, embed_name: str, head_name: str
) -> tuple[Embedding, LMHead]:
    loader = loader.column_parallel()
    embed = loader.embedding(embed_name, config.vocab_size, config.hidden_size)
    head = embed
    if not config.tie_word_embeddings:
        head = loader.linear_unquantized(config.hidden_size, {head_name: config.vocab_size})
    return Embedding(embed, loader.tp), LMHead(head, loader.tp)
