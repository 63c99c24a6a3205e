"""What a backend computes: attention, and nothing else.

It rotates nothing, writes no cache, and knows nothing of pools, phases or graphs.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from minidsv4.kernels.ops.attention import AttentionSplits, PagedKV, SparseKV


class AttentionBackend(ABC):
    """q is [rows, heads, head_dim], and scores are q · k / √head_dim.

    `attn_sink`, float32 [heads], is one more score, unscaled, whose value is zero. A row with
    nothing to read gives zeros. What a row does not read may hold NaN, and must not reach its
    result. On a GPU no method may wait for the device.
    """

    @staticmethod
    def unsupported_reason(
        device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> str | None:
        """Why the backend cannot run here, if it cannot."""
        return None

    @abstractmethod
    def sparse_mla(
        self, q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
    ) -> AttentionSplits:
        """DeepSeek's attention: one softmax over a row's window and its selected entries."""

    @abstractmethod
    def grouped_query(self, q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
        """Causal attention in which each group of heads has its own keys and values."""
