"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.configs.options import ReplayMode
from minidsv4.kernels.linear import linear_float32
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout

Hidden = tuple[Tensor, ...]  # each has one item per row
Pool = TypeVar("Pool", bound=BaseSWAKVPool)


class Model(ABC, Generic[Pool]):
    """A stack in two parts that meet at the cut: the last layer with KV for the whole context."""

    head: Tensor
    history = 1  # how many tokens a row must carry
    unused_tensors = ""  # a pattern for those that a checkpoint may hold besides

    @abstractmethod
    def create_pool(self, layout: PoolLayout, draft_layers: int) -> Pool: ...

    @abstractmethod
    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        """The first position that must go through `back`, for logits from the prompt's last token on."""

    @abstractmethod
    def front(self, batch: Batch, pool: Pool) -> Hidden:
        """All rows, up to the cut. If the step uses a replay batch, this ends with the cut layer's KV write."""

    @abstractmethod
    def back(self, hidden: Hidden, batch: Batch, pool: Pool) -> Hidden:
        """The replay batch, or else all rows, from the cut on. Gives the head's input, then any taps."""

    def logits(self, x: Tensor) -> Tensor:
        return linear_float32(x, self.head)
