"""`config.json` of DeepSeek-V4.1, and of V4 in the same terms."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from minidsv4.configs.model import ModelConfig, Yarn, section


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
        return max(self.kv_source_layer_ids)

    @property
    def page_multiple(self) -> int:
        return math.lcm(*map(self.ratio, self.kv_source_layer_ids))

    @property
    def table_bytes(self) -> int:
        return sum(self.engram_num_embeddings) * self.engram_head_dim * 33 // 32

    @property
    def divided(self) -> list[int]:
        block = self.quantization_config.weight_block_size[1] if self.quantization_config else 1
        counts = [
            self.vocab_size,
            self.o_groups,
            self.o_groups * self.o_lora_rank // block or 1,
            self.n_routed_experts,
        ]
        columns = (self.engram_max_ngram_size - 1) * self.engram_n_heads
        counts += (
            [columns, columns * self.engram_head_dim // block or 1] if self.engram_layer_ids else []
        )
        return counts + [self.dspark_n_routed_experts] * self.has_drafter

    def gpu_obstacle(self, capability: tuple[int, int]) -> str | None:
        for name in ("head_dim", "index_head_dim", "index_n_heads", "hc_mult"):
            if getattr(self, name).bit_count() != 1:
                return f"{name} must be a power of two"
        return (
            None if capability >= (8, 9) else "its FP8 formats need compute capability 8.9 or later"
        )

    def ratio(self, layer: int) -> int:
        """Draft layers are numbered on from the main ones, and compress nothing."""
        return self.compress_ratios[layer] if layer < self.num_hidden_layers else 0

    def experts(self, layer: int) -> tuple[int, int]:
        """How many there are, and how many a row takes."""
        if layer < self.num_hidden_layers:
            return self.n_routed_experts, self.num_experts_per_tok
        return self.dspark_n_routed_experts, self.dspark_num_experts_per_tok

    def selects(self, layer: int) -> bool:
        return True

    def kv_source(self, layer: int) -> int:
        return max((source for source in self.kv_source_layer_ids if source <= layer), default=-1)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers = range(self.num_hidden_layers)
        if len(self.compress_ratios) < len(layers) or self.cut not in layers:
            raise ValueError("compress_ratios and kv_source_layer_ids must fit num_hidden_layers")
        for layer in layers:
            source = self.kv_source(layer)
            reads = self.ratio(layer) or layer in self.index_source_layer_ids
            if reads and not (source >= 0 and 0 < self.ratio(layer) == self.ratio(source)):
                raise ValueError(f"layer {layer} has no KV source of its compression ratio")
        if any(
            self.selects(layer) and layer not in self.index_source_layer_ids
            for layer in self.kv_source_layer_ids
        ):
            raise ValueError("every KV source must be an index source")
        candidates = self.candidate_source_layer_id
        if candidates >= 0 and (
            candidates < self.cut or candidates not in self.index_source_layer_ids
        ):
            raise ValueError(
                "the candidate source must be an index source at or after the last KV source"
            )
        if len(self.engram_layer_ids) != len(self.engram_num_embeddings):
            raise ValueError("engram_num_embeddings needs one size for each Engram layer")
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
            ranges["dspark_num_experts_per_tok"] = 1, self.dspark_n_routed_experts
            ranges["dspark_noise_token_id"] = 0, self.vocab_size - 1
            if (
                max(self.dspark_target_layer_ids, default=self.num_hidden_layers)
                >= self.num_hidden_layers
            ):
                raise ValueError("dspark_target_layer_ids must name layers of the model")
        for name, (least, most) in ranges.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be between {least} and {most}")
        return self


class DeepseekV4Config(DeepseekV41Config):
    """Every layer with a ratio is its own source, and the draft layers have the main ones' experts."""

    kv_source_layer_ids: list[NonNegativeInt]
    compress_ratios: list[Literal[0, 4, 128]]  # type: ignore[assignment]
    expert_dtype: Literal["fp4"] = "fp4"
    hashed_layers: list[int]
    rope_scaling: Yarn | None = None  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _derive(cls, raw: dict[str, Any]) -> dict[str, Any]:
        try:
            raw = raw if "compress_ratios" in raw else raw | _as_released(raw)
            layers = raw["num_hidden_layers"]
            sources = [
                layer for layer, ratio in enumerate(raw["compress_ratios"][:layers]) if ratio
            ]
            hashed = [
                layer
                for layer, kind in enumerate(raw.get("mlp_layer_types") or [])
                if kind == "hash_moe"
            ]
            return raw | dict(
                kv_source_layer_ids=sources,
                index_source_layer_ids=[
                    layer for layer in sources if raw["compress_ratios"][layer] == 4
                ],
                hashed_layers=hashed or [*range(min(layers, raw.get("num_hash_layers") or 0))],
                norm_topk_prob=True,
                num_nextn_predict_layers=len(raw["compress_ratios"])
                - layers,  # the config's own number is wrong
                dspark_n_routed_experts=raw["n_routed_experts"],
                dspark_num_experts_per_tok=raw["num_experts_per_tok"],
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"a field is missing or of the wrong type: {error}") from None

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        if (self.head_dim - self.qk_rope_head_dim) % 64 or self.index_head_dim.bit_count() != 1:
            raise ValueError(
                "64 must divide head_dim − qk_rope_head_dim, and index_head_dim must be a power of two"
            )
        return self

    @property
    def cut(self) -> int:
        return self.num_hidden_layers - 1

    def selects(self, layer: int) -> bool:
        return self.ratio(layer) == 4


def _as_released(saved: dict[str, Any]) -> dict[str, Any]:
    """The fields that transformers' `save_pretrained` words differently."""
    rope = section(saved, "rope_parameters")
    return dict(
        compress_ratios=[
            ({"sliding_attention": 0} | saved["compress_rates"])[kind]
            for kind in saved["layer_types"]
        ],
        qk_rope_head_dim=int(saved["partial_rotary_factor"] * saved["head_dim"]),
        rope_theta=rope["main"]["rope_theta"],
        compress_rope_theta=rope["compress"]["rope_theta"],
        rope_scaling=None if rope["compress"]["rope_type"] == "default" else rope["compress"],
    )
