"""What every architecture's `config.json` has. Field names are the checkpoints' own."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveInt, field_validator

from minidsv4.errors import StartupError


def section(raw: dict[str, Any], name: str) -> dict[str, Any]:
    """An optional nested object of `config.json`."""
    found = raw.get(name) or {}
    if not isinstance(found, dict):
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
    # This project's own key, for HTTP requests that give no temperature.
    default_temperature: NonNegativeFloat = 1.0

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, int):
            return [value]
        return value or []

    def gpu_unsupported_reason(self) -> str | None:
        """Why the kernels cannot run the model, if they cannot."""
        return None

    @property
    def has_drafter(self) -> bool:
        return False

    @property
    def cut(self) -> int:
        """The layer from which only the replay rows go on."""
        return self.num_hidden_layers - 1

    @property
    def page_size_multiple(self) -> int:
        """What the tokens of a cache page must be a multiple of."""
        return 1

    @property
    def engram_table_bytes(self) -> int:
        """These tables are only looked up, and so may stay in host memory."""
        return 0

    @property
    @abstractmethod
    def sharded_sizes(self) -> list[int]:
        """The counts of what ranks share out equally."""

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        """The numbers of ranks that the model can be sharded over."""
        sizes = self.sharded_sizes
        candidates = range(1, min(sizes) + 1)
        return [ranks for ranks in candidates if all(size % ranks == 0 for size in sizes)]


class Yarn(BaseModel):
    rope_type: Literal["yarn"] = "yarn"
    factor: float
    beta_fast: float = 32
    beta_slow: float = 1
    original_max_position_embeddings: PositiveInt
    truncate: bool = True
    attention_factor: float | None = None
    mscale: None = None
