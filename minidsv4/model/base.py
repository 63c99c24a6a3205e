"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.configs.options import ReplayMode
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.model.layers.vocab import Embedding, LMHead


@dataclass(frozen=True)
class CutState:
    """What `front` hands to `back`. Each model adds its own tensors, with an item for every row."""

    taps: tuple[Tensor, ...]  # each [rows, hidden]: what DSpark reads of the layers so far


@dataclass(frozen=True)
class BackOutput:
    hidden_states: Tensor  # [rows, hidden] normalised, for the head
    taps: tuple[Tensor, ...] = ()  # each [rows, hidden]: those that `front` did not take


Pool = TypeVar("Pool", bound=BaseSWAKVPool)
State = TypeVar("State", bound=CutState)


@dataclass(eq=False)
class Model(ABC, Generic[Pool, State]):
    """A stack in two parts that meet at the cut: the last layer with KV for the whole context.

    Both parts get the step's `uses_replay_batch`. If it is false, they are the plain stack.
    """

    embed: Embedding
    head: LMHead
    layers: list[Any]  # blocks, each with an `ffn` and an `on_output` hook

    @property
    def token_history_length(self) -> int:
        """How many tokens, its own included, a row must carry."""
        return 1

    @abstractmethod
    def create_pool(self, layout: PoolLayout, num_draft_layers: int) -> Pool: ...

    @abstractmethod
    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        """The first position that must go through `back`, for logits from the prompt's end on."""

    @abstractmethod
    def front(self, batch: Batch, pool: Pool, uses_replay_batch: bool) -> State:
        """Run all rows up to the cut. With a replay batch, end with the cut layer's KV write."""

    @abstractmethod
    def back(self, state: State, batch: Batch, pool: Pool, uses_replay_batch: bool) -> BackOutput:
        """Run from the cut on. `batch` is the replay batch if the step uses one, else all rows."""
