"""Attention's inputs and outputs. Attention itself is the job of `minidsv4/attention/`."""

from dataclasses import dataclass

from torch import Tensor

from minidsv4.batch import BatchShape
from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.ops.rope import apply_rope


@dataclass(frozen=True)
class SparseKV:
    """The entries that each row attends to. An entry is key and value, for all heads."""

    cache: QuantizedTensor  # [slots, head_dim]
    slots: Tensor  # int32 [rows, count]; -1 is nothing
    lengths: Tensor | None = None  # int64 [rows]; from there on a row's slots are all -1


@dataclass(frozen=True)
class PagedKV:
    """Each row attends to its request's positions up to its own, or to the last `window` of them.

    The rows of a request are consecutive.
    """

    cache: Tensor  # [slots, 2, kv_heads, head_dim] keys and values
    page_table: PageTable
    positions: Tensor  # int64 [rows]
    shape: BatchShape
    window: int | None = None


@dataclass(frozen=True)
class AttentionSplits:
    """Attention over each of some disjoint shares of a row's keys (split-KV), not yet merged."""

    out: Tensor  # [rows, heads, splits, head_dim]
    lse: Tensor | None = None  # float32 [rows, heads, splits]: log Σ exp(score); None for one split
    # A bound on the splits that does not grow with the context. The merge is compiled for it.
    max_splits: int | None = None

    @property
    def is_cuda(self) -> bool:
        return self.out.is_cuda


@custom_op
def merge_splits(splits: AttentionSplits) -> Tensor:
    """Attention over all of the keys: [rows, heads, head_dim]."""
    if splits.lse is None:
        return splits.out[:, :, 0]
    shares = splits.lse.softmax(2)
    return (shares[..., None] * splits.out).sum(2).to(splits.out.dtype)


@custom_op
def merge_and_inverse_rope(splits: AttentionSplits, positions: Tensor, inv_freq: Tensor) -> Tensor:
    """Merge the splits, which may be overwritten, and rotate each row back by its position."""
    return apply_rope(merge_splits(splits), positions, inv_freq, inverse=True)
