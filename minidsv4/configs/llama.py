"""`config.json` of Llama, and of gpt-oss, which builds on it."""

from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from minidsv4.configs.model import ModelConfig, Yarn, section


class Llama3Scaling(BaseModel):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self


class GroupedQueryConfig(ModelConfig):
    intermediate_size: PositiveInt
    num_key_value_heads: PositiveInt
    yarn: Yarn | None = None
    llama3: Llama3Scaling | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        # transformers has spelled the rotary settings in several ways.
        scaling = section(raw, "rope_scaling")
        rope = section(raw, "rope_parameters") | scaling
        rope["rope_type"] = scaling.get("rope_type") or rope.get("type") or rope.get("rope_type")

        num_heads = raw.get("num_attention_heads")
        hidden_size = raw.get("hidden_size")
        defaults = {"num_key_value_heads": num_heads}
        if rope["rope_type"] in ("yarn", "llama3"):
            defaults[rope["rope_type"]] = rope
        if isinstance(num_heads, int) and isinstance(hidden_size, int) and num_heads > 0:
            defaults["head_dim"] = hidden_size // num_heads
        given = {key: value for key, value in (raw | rope).items() if value is not None}
        return defaults | given

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        return self

    def window(self, layer_id: int) -> int | None:
        """None for a layer that attends to the whole context."""
        return None


class LlamaConfig(GroupedQueryConfig):
    mlp_bias: Literal[False] = False
    rope_type: Literal["default", "llama3"] = "default"

    @property
    def sharded_sizes(self) -> list[int]:
        return [self.vocab_size, self.num_key_value_heads, self.intermediate_size]


class Mxfp4(BaseModel):
    quant_method: Literal["mxfp4"]


class GptOssConfig(GroupedQueryConfig):
    rope_type: Literal["default", "yarn"]
    rope_theta: float = 150000.0
    attention_bias: bool = True  # type: ignore[assignment]
    layer_types: list[Literal["sliding_attention", "full_attention"]]
    sliding_window: PositiveInt
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: float = 1.702
    quantization_config: Mxfp4 | None = None

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if (
            len(self.layer_types) != self.num_hidden_layers
            or "full_attention" not in self.layer_types
        ):
            raise ValueError(
                "layer_types needs a type for each layer, and a full_attention among them"
            )
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError(f"num_experts_per_tok must be between 1 and {self.num_local_experts}")
        if self.quantization_config and (self.hidden_size % 32 or self.intermediate_size % 32):
            raise ValueError("MXFP4 needs a hidden_size and an intermediate_size that 32 divides")
        return self

    def window(self, layer_id: int) -> int | None:
        return self.sliding_window if self.layer_types[layer_id] == "sliding_attention" else None

    @property
    def sharded_sizes(self) -> list[int]:
        return [self.vocab_size, self.num_key_value_heads, self.num_local_experts]
