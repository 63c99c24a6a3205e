"""`config.json` of DeepSeek-V4, put in V4.1's terms."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, model_validator

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.configs.model import Yarn, section

INDEXED_RATIO = 4  # layers of this ratio select their entries; those of 128 attend to all


class DeepseekV4Config(DeepseekV41Config):
    """Every layer with a ratio is its own KV source, and DSpark has the model's expert counts."""

    kv_source_layer_ids: list[NonNegativeInt]
    compress_ratios: list[Literal[0, 4, 128]]  # type: ignore[assignment]
    expert_dtype: Literal["fp4"] = "fp4"
    hash_layer_ids: list[int]  # where the token id chooses the experts
    rope_scaling: Yarn | None = None  # type: ignore[assignment]

    @property
    def cut(self) -> int:
        return self.num_hidden_layers - 1

    @model_validator(mode="before")
    @classmethod
    def _derive(cls, raw: dict[str, Any]) -> dict[str, Any]:
        try:
            if "compress_ratios" not in raw:
                raw = raw | _from_transformers(raw)
            return raw | _v41_fields(raw)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"a field is missing or of the wrong type: {error}") from None

    @model_validator(mode="after")
    def _check_index_sources(self) -> Self:
        """Layers share no selection, so V4.1's rules for that do not apply."""
        return self

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        if (self.head_dim - self.qk_rope_head_dim) % 64 or self.index_head_dim.bit_count() != 1:
            raise ValueError(
                "64 must divide head_dim − qk_rope_head_dim, "
                "and index_head_dim must be a power of two"
            )
        return self


def _v41_fields(raw: dict[str, Any]) -> dict[str, Any]:
    """What V4.1's config states, and V4's implies."""
    num_layers = raw["num_hidden_layers"]
    ratios = raw["compress_ratios"][:num_layers]
    mlp_types = raw.get("mlp_layer_types") or []
    hash_layer_ids = [i for i, kind in enumerate(mlp_types) if kind == "hash_moe"]
    num_hash_layers = min(num_layers, raw.get("num_hash_layers") or 0)
    return dict(
        kv_source_layer_ids=[i for i, ratio in enumerate(ratios) if ratio],
        index_source_layer_ids=[i for i, ratio in enumerate(ratios) if ratio == INDEXED_RATIO],
        candidate_source_layer_id=-1,
        hash_layer_ids=hash_layer_ids or list(range(num_hash_layers)),
        norm_topk_prob=True,
        # The release's own number says 1 where it has 3.
        num_nextn_predict_layers=len(raw["compress_ratios"]) - num_layers,
        dspark_n_routed_experts=raw["n_routed_experts"],
        dspark_num_experts_per_tok=raw["num_experts_per_tok"],
    )


def _from_transformers(saved: dict[str, Any]) -> dict[str, Any]:
    """The release's spelling of the fields that `save_pretrained` words differently."""
    rope = section(saved, "rope_parameters")
    ratio_of_type = {"sliding_attention": 0} | saved["compress_rates"]
    return dict(
        compress_ratios=[ratio_of_type[kind] for kind in saved["layer_types"]],
        qk_rope_head_dim=int(saved["partial_rotary_factor"] * saved["head_dim"]),
        rope_theta=rope["main"]["rope_theta"],
        compress_rope_theta=rope["compress"]["rope_theta"],
        rope_scaling=None if rope["compress"]["rope_type"] == "default" else rope["compress"],
    )
