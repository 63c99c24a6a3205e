"""What every architecture's `config.json` has. Field names are the checkpoints' own."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveInt, field_validator

from minidsv4.errors import StartupError


def section(raw: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(found := raw.get(name) or {}, dict):
        raise StartupError(f"{name} in config.json is not an object")
    return found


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
    default_temperature: NonNegativeFloat = (
        1.0  # this project's own key: for HTTP requests that give none
    )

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

    @property
    def page_multiple(self) -> int:
        """What the tokens of a cache page must be a multiple of."""
        return 1

    @property
    def table_bytes(self) -> int:
        """Of the tables that are only looked up, and so may stay in host memory."""
        return 0

    @property
    @abstractmethod
    def divided(self) -> list[int]:
        """The counts of what ranks share out equally."""

    @property
    def rank_counts(self) -> list[int]:
        return [
            size
            for size in range(1, min(self.divided) + 1)
            if not any(count % size for count in self.divided)
        ]


class Yarn(BaseModel):
    rope_type: Literal["yarn"] = "yarn"
    factor: float
    beta_fast: float = 32
    beta_slow: float = 1
    original_max_position_embeddings: PositiveInt
    truncate: bool = True
    attention_factor: float | None = None
    mscale: None = None
