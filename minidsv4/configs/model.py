"""`config.json` of each supported architecture. Field names are the checkpoints' own."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from minidsv4.errors import StartupError, one_line


def _section(raw: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := raw.get(name) or {}, dict):
        raise StartupError(f"{name} in config.json is not an object")
    return section


class ModelConfig(BaseModel):
    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    rope_theta: float = 10000.0
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    tie_word_embeddings: bool = False
    eos_token_id: list[int] = []

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else value or []

    def gpu_obstacle(self, capability: tuple[int, int]) -> str | None:
        """Why the kernels cannot run the model, if they cannot."""
        return None

    @property
    def has_drafter(self) -> bool:
        return False


class LlamaConfig(ModelConfig):
    intermediate_size: PositiveInt
    num_key_value_heads: PositiveInt
    mlp_bias: Literal[False] = False
    rope_type: Literal["default"] = "default"

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rope = _section(raw, "rope_parameters") | (scaling := _section(raw, "rope_scaling"))
        rope["rope_type"] = scaling.get("rope_type") or rope.get("type") or rope.get("rope_type")
        heads, width = raw.get("num_attention_heads"), raw.get("hidden_size")
        derived = {"num_key_value_heads": heads}
        if isinstance(heads, int) and isinstance(width, int) and heads > 0:
            derived["head_dim"] = width // heads
        return derived | {key: value for key, value in (raw | rope).items() if value is not None}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return self


class Yarn(BaseModel):
    rope_type: Literal["yarn"] = "yarn"
    factor: float
    beta_fast: float = 32
    beta_slow: float = 1
    original_max_position_embeddings: PositiveInt


class Quantization(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt]
    expert_dtype: Literal["fp4"] = "fp4"


class DeepseekV41Config(ModelConfig):
    quantization_config: Quantization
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

    def gpu_obstacle(self, capability: tuple[int, int]) -> str | None:
        for name in ("head_dim", "index_head_dim", "index_n_heads", "hc_mult"):
            if getattr(self, name).bit_count() != 1:
                return f"{name} must be a power of two"
        return None if capability >= (8, 9) else "its FP8 formats need compute capability 8.9 or later"

    def ratio(self, layer: int) -> int:
        """Draft layers are numbered on from the main ones, and compress nothing."""
        return self.compress_ratios[layer] if layer < self.num_hidden_layers else 0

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
        if not set(self.kv_source_layer_ids) <= set(self.index_source_layer_ids):
            raise ValueError("every KV source must be an index source")
        candidates = self.candidate_source_layer_id
        if candidates >= 0 and (candidates < self.cut or candidates not in self.index_source_layer_ids):
            raise ValueError("the candidate source must be an index source at or after the last KV source")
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
            if max(self.dspark_target_layer_ids, default=self.num_hidden_layers) >= self.num_hidden_layers:
                raise ValueError("dspark_target_layer_ids must name layers of the model")
        for name, (least, most) in ranges.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be between {least} and {most}")
        return self


CONFIGS: dict[str, type[ModelConfig]] = {"deepseek_v41": DeepseekV41Config, "llama": LlamaConfig}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def load_config(folder: Path) -> ModelConfig:
    path, generation = folder / "config.json", folder / "generation_config.json"
    raw = read_json(path)
    kind = str(raw.get("model_type"))
    if kind not in CONFIGS:
        raise StartupError(f"unknown architecture {kind!r} in {path}; supported: {', '.join(CONFIGS)}")
    raw = raw | _section(raw, "text_config") | {"model_type": kind}
    if generation.exists() and (eos := read_json(generation).get("eos_token_id")) is not None:
        raw["eos_token_id"] = eos
    try:
        return CONFIGS[kind].model_validate(raw)
    except ValidationError as error:
        raise StartupError(f"{path}: {one_line(error)}") from None
