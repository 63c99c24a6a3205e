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


class AttentionBackend(ABC):
    """Scores are q·k / √width. A row with nothing to read gives zeros.

    What a row does not read may hold NaN, and must not reach its result. All methods run under graph capture.
    """

    @staticmethod
    def obstacle(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> str | None:
        """Why the backend cannot run here, if it cannot."""
        return None

    @abstractmethod
    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        """q [rows, heads, width] over entries that are key and value for every head, in one softmax.

        `sinks` [heads] is one more score, unscaled, whose value is zero.
        """

    def rotated_latent(
        self, q: Tensor, position: Tensor, frequencies: Tensor, window: Reads, selected: Reads | None, sinks: Tensor
    ) -> Tensor:
        """`latent`, with q rotated by `position` and the result rotated back. It may overwrite q."""
        return rotate(self.latent(rotate(q, position, frequencies), window, selected, sinks), -position, frequencies)

    @abstractmethod
    def grouped(self, q: Tensor, cache: Tensor, pages: PageMap, last: Tensor, longest: int) -> Tensor:
        """q [rows, heads, width] over its request's positions 0 … `last` in `cache` [slots, 2, kv heads, width].

        `longest` is the host's bound on last + 1.
        """
