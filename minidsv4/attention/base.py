"""What a backend computes: attention, and nothing else.

It rotates nothing, writes no cache, and knows nothing of pools, phases or graphs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from minidsv4.kernels.ops.attention import AttentionSplits, PagedKV, SparseKV


@dataclass(frozen=True)
class AttentionSetup:
    """What a backend would be asked to serve, as it is known before the weights load."""

    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype  # of entries that are not quantised
    is_sparse: bool  # whether the model calls `sparse_mla`, and not `grouped_query`
    head_dim: int
    group_size: int  # query heads for each KV head
    page_size: int
    batch_invariant: bool = False  # whether the user asks for it


class AttentionBackend(ABC):
    """q is [rows, heads, head_dim], and scores are q · k / √head_dim.

    `attn_sink`, float32 [heads], is one more score, unscaled, whose value is zero. A row with
    nothing to read gives zeros. What a row does not read may hold NaN, and must not reach its
    result. On a GPU no method may wait for the device.
    """

    # Whether, in the batch-invariant mode, a row gets the same bits in any step.
    supports_batch_invariance: ClassVar[bool] = False

    @classmethod
    def unsupported_reason(cls, setup: AttentionSetup) -> str | None:
        """Why the backend cannot serve this, if it cannot: what follows its name in a sentence."""
        return None

    @abstractmethod
    def sparse_mla(
        self, q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
    ) -> AttentionSplits:
        """DeepSeek's attention: one softmax over a row's window and its selected entries."""

    @abstractmethod
    def grouped_query(self, q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
        """Causal attention in which each group of heads has its own keys and values.

        A row that has pages for only some of the positions it sees needs only a finite result.
        """


def int32_arange(end: int) -> Tensor:
    """On the GPU, in the type that attention libraries take for their indices."""
    return torch.arange(end, dtype=torch.int32, device="cuda")
