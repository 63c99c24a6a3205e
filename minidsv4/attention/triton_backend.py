"""The project's own attention kernels, which read entries straight from the pool."""

from torch import Tensor

from minidsv4.attention.base import AttentionBackend, AttentionSetup
from minidsv4.kernels.ops.attention import AttentionSplits, PagedKV, SparseKV
from minidsv4.kernels.triton.grouped_query import grouped_query
from minidsv4.kernels.triton.sparse_mla import sparse_mla


class TritonBackend(AttentionBackend):
    supports_batch_invariance = True

    @classmethod
    def unsupported_reason(cls, setup: AttentionSetup) -> str | None:
        return None if setup.device.type == "cuda" else "needs a CUDA device"

    def sparse_mla(
        self, q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
    ) -> AttentionSplits:
        return sparse_mla(q, window, selected, attn_sink)

    def grouped_query(self, q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
        return grouped_query(q, kv, attn_sink)
