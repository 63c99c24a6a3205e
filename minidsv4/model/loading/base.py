"""What every architecture's loader is given, and does."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from minidsv4.attention.base import AttentionBackend
from minidsv4.configs.model import ModelConfig
from minidsv4.model.base import Model
from minidsv4.model.loading.engram import EngramMemory
from minidsv4.model.loading.weights import WeightLoader
from minidsv4.offload.expert_cache import ExpertCache

Config = TypeVar("Config", bound=ModelConfig)


@dataclass
class ModelLoader(ABC, Generic[Config]):
    config: Config
    weights: WeightLoader
    backend: AttentionBackend
    tokenizer_folder: Path  # Engram hashes the tokens' texts
    engram_memory: EngramMemory
    max_rows: int  # of a step, if Engram's tables are on disk
    with_drafter: bool
    expert_cache: ExpertCache | None = None  # takes the routed experts, unless they are resident

    # Patterns for other spellings of the tensors' names, and their replacements.
    aliases: ClassVar[dict[str, str]] = {}
    # Patterns for tensors that a checkpoint may have, and that the model has no use for.
    unused_tensors: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def load_layer(self, layer_id: int) -> Any: ...

    @abstractmethod
    def load_model(self, layers: list[Any]) -> Model[Any, Any]:
        """Load what lies around these layers."""

    def load_layers(self) -> list[Any]:
        return [self.load_layer(layer_id) for layer_id in range(self.config.num_hidden_layers)]

    def close(self) -> None:
        """Fail if the checkpoint has a tensor that should have been read."""
        may_stay_unread = list(self.unused_tensors)
        if self.weights.tp.world_size > 1:
            may_stay_unread.append(r".*\.experts\.\d+\..*")  # other ranks' experts
        if not self.with_drafter:
            may_stay_unread.append(r"mtp\..*")
        self.weights.source.close(may_stay_unread)
