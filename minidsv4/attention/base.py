"""What a backend computes. It writes no cache, and knows nothing of pools, phases or graphs."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from minidsv4.kernels.formats import Packed
from minidsv4.kernels.paging import PageMap
from minidsv4.kernels.vectors import rotate


class Reads(NamedTuple):
    cache: Packed
    slots: Tensor  # [rows, count] int32; -1 is nothing
    used: Tensor | None = (
        None  # [rows] no slot from there on is anything, so the work may follow it
    )


class Context(NamedTuple):
    """Each row reads its request's positions up to `last`, or only a `window` of them. Its rows are consecutive."""

    cache: Tensor  # [slots, 2, kv heads, width] keys and values
    pages: PageMap
    last: Tensor
    longest: int  # the host's bound on last + 1
    window: int | None = None


class AttentionBackend(ABC):
    """Scores are q·k / √width. A row with nothing to read gives zeros.

    What a row does not read may hold NaN, and must not reach its result.
    `sinks` [heads] is one more score, unscaled, whose value is zero. All methods run under graph capture.
    """

    @staticmethod
    def obstacle(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> str | None:
        """Why the backend cannot run here, if it cannot."""
        return None

    @abstractmethod
    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        """q [rows, heads, width] over entries that are key and value for every head, in one softmax."""

    def rotated_latent(
        self,
        q: Tensor,
        position: Tensor,
        frequencies: Tensor,
        window: Reads,
        selected: Reads | None,
        sinks: Tensor,
    ) -> Tensor:
        """`latent`, with q rotated by `position` and the result rotated back. It may overwrite q."""
        return rotate(
            self.latent(rotate(q, position, frequencies), window, selected, sinks),
            -position,
            frequencies,
        )

    @abstractmethod
    def grouped(self, q: Tensor, context: Context, sinks: Tensor | None) -> Tensor:
        """q [rows, heads, width], of which each group of heads has its own keys and values."""
