"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.configs.options import ReplayMode
from minidsv4.mem_cache.pools import BaseSWAKVPool, PoolLayout
from minidsv4.model.vocabulary import Vocabulary

Hidden = tuple[Tensor, ...]  # each has one item per row
Pool = TypeVar("Pool", bound=BaseSWAKVPool)


class Model(ABC, Generic[Pool]):
    """A stack in two parts that meet at the cut: the last layer with KV for the whole context."""

    vocabulary: Vocabulary
    history = 1  # how many tokens a row must carry
    unused_tensors = ""  # a pattern for those that a checkpoint may hold besides
    aliases: ClassVar[dict[str, str]] = {}  # patterns for other spellings of its tensors' names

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

    def ignored(self, drafts: bool) -> str:
        """A pattern for the tensors that may stay unread, other ranks' experts among them."""
        others = r"|.*\.experts\.\d+\..*" * (self.vocabulary.ranks.world_size > 1)
        return self.unused_tensors + others + r"|mtp\..*" * (not drafts)

    def logits(self, x: Tensor) -> Tensor:
        return self.vocabulary.logits(x)
