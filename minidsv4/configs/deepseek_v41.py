"""`config.json` of DeepSeek-V4.1."""

import math
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from minidsv4.configs.model import ModelConfig, Yarn


class Quantization(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt]
    expert_dtype: Literal["fp4"] = "fp4"


class DeepseekV41Config(ModelConfig):
    quantization_config: Quantization | None = None  # without one, the weights are plain floats
    tie_word_embeddings: Literal[False] = False

    qk_rope_head_dim: PositiveInt
    q_lora_rank: PositiveInt
    o_lora_rank: PositiveInt
    o_groups: PositiveInt
    sliding_window: PositiveInt
    compress_ratios: list[NonNegativeInt]
    compress_rope_theta: float
    rope_scaling: Yarn
    kv_source_layer_ids: list[NonNegativeInt] = Field(min_length=1)

    index_source_layer_ids: list[NonNegativeInt]
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: PositiveInt = 2048
    candidate_block_size: PositiveInt = 8

    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: PositiveInt
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    norm_topk_prob: bool
    routed_scaling_factor: float
    swiglu_limit: float

    hc_mult: PositiveInt
    hc_sinkhorn_iters: PositiveInt
    hc_eps: float

    engram_layer_ids: list[NonNegativeInt] = []
    engram_num_embeddings: list[PositiveInt] = []
    engram_max_ngram_size: PositiveInt = 1
    engram_vocab_size: int = 0
    engram_n_heads: int = 0
    engram_head_dim: int = 0
    engram_pad_token_id: int = 0
    engram_compressed_vocab_size: int = 0

    num_nextn_predict_layers: NonNegativeInt = 0
    dspark_block_size: NonNegativeInt = 0
    dspark_noise_token_id: int = 0
    dspark_target_layer_ids: list[NonNegativeInt] = []
    dspark_markov_rank: int = 0
    dspark_n_routed_experts: int = 0
    dspark_num_experts_per_tok: int = 0

    @property
    def has_drafter(self) -> bool:
        return bool(self.num_nextn_predict_layers and self.dspark_block_size)

    @property
    def cut(self) -> int:
        """The last layer that keeps KV for the whole context."""
        return max(self.kv_source_layer_ids)

    # In these methods, DSpark's layers are numbered on from the model's own.

    def compress_ratio(self, layer_id: int) -> int:
        """0 for a layer that attends only to its window."""
        return self.compress_ratios[layer_id] if layer_id < self.num_hidden_layers else 0

    def kv_source(self, layer_id: int) -> int:
        """The layer whose compressed entries this one reads; -1 if there is none yet."""
        sources = (source for source in self.kv_source_layer_ids if source <= layer_id)
        return max(sources, default=-1)

    def num_experts(self, layer_id: int) -> int:
        if layer_id < self.num_hidden_layers:
            return self.n_routed_experts
        return self.dspark_n_routed_experts

    def experts_per_token(self, layer_id: int) -> int:
        if layer_id < self.num_hidden_layers:
            return self.num_experts_per_tok
        return self.dspark_num_experts_per_tok

    @property
    def page_size_multiple(self) -> int:
        return math.lcm(*map(self.compress_ratio, self.kv_source_layer_ids))

    @property
    def engram_table_bytes(self) -> int:
        num_values = sum(self.engram_num_embeddings) * self.engram_head_dim
        return num_values + num_values // 32  # FP8, with a byte of scale for each 32

    @property
    def engram_num_columns(self) -> int:
        """The table rows that a token reads in one layer: one for each n-gram size and head."""
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    @property
    def sharded_sizes(self) -> list[int]:
        def num_blocks(inputs: int) -> int:
            """A projection that is sharded along its inputs is cut between blocks of scales."""
            if not self.quantization_config:
                return inputs
            return max(1, inputs // self.quantization_config.weight_block_size[1])

        sizes = [self.vocab_size, self.o_groups, self.n_routed_experts]
        sizes.append(num_blocks(self.o_groups * self.o_lora_rank))
        if self.engram_layer_ids:
            sizes.append(self.engram_num_columns)
            sizes.append(num_blocks(self.engram_num_columns * self.engram_head_dim))
        if self.has_drafter:
            sizes.append(self.dspark_n_routed_experts)
        return sizes

    def gpu_unsupported_reason(self) -> str | None:
        for name in ("head_dim", "index_head_dim", "index_n_heads", "hc_mult"):
            if getattr(self, name).bit_count() != 1:
                return f"{name} must be a power of two"
        return None

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layer_ids = range(self.num_hidden_layers)
        if len(self.compress_ratios) < len(layer_ids) or self.cut not in layer_ids:
            raise ValueError("compress_ratios and kv_source_layer_ids must fit num_hidden_layers")
        for layer_id in layer_ids:
            ratio = self.compress_ratio(layer_id)
            source = self.kv_source(layer_id)
            needs_source = ratio > 0 or layer_id in self.index_source_layer_ids
            has_source = source >= 0 and 0 < ratio == self.compress_ratio(source)
            if needs_source and not has_source:
                raise ValueError(f"layer {layer_id} has no KV source of its compression ratio")
        if len(self.engram_layer_ids) != len(self.engram_num_embeddings):
            raise ValueError("engram_num_embeddings needs one size for each Engram layer")
        return self

    @model_validator(mode="after")
    def _check_index_sources(self) -> Self:
        """A selection must not outlive the entries that it names, or cross the cut."""
        if not set(self.kv_source_layer_ids) <= set(self.index_source_layer_ids):
            raise ValueError("every KV source must be an index source")
        source = self.candidate_source_layer_id
        if source >= 0 and (source < self.cut or source not in self.index_source_layer_ids):
            raise ValueError(
                "the candidate source must be an index source at or after the last KV source"
            )
        return self

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        """On a GPU these would index out of bounds without an error."""
        ranges = {
            "qk_rope_head_dim": (2, min(self.head_dim, self.index_head_dim)),
            "num_experts_per_tok": (1, self.n_routed_experts),
            "engram_pad_token_id": (0, self.vocab_size - 1),
        }
        if self.has_drafter:
            ranges["dspark_num_experts_per_tok"] = (1, self.dspark_n_routed_experts)
            ranges["dspark_noise_token_id"] = (0, self.vocab_size - 1)
            targets = self.dspark_target_layer_ids
            if not targets or max(targets) >= self.num_hidden_layers:
                raise ValueError("dspark_target_layer_ids must name layers of the model")
        for name, (low, high) in ranges.items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be between {low} and {high}")
        return self
