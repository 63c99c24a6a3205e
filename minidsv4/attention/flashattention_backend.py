"""Attention in the FlashAttention-2 that PyTorch ships.

In torch 2.11 it takes no page table, and later only one with pages of 256 tokens. So it always
reads the staging buffer. It knows no attention sinks either, but gives its log-sum-exp.
"""

import torch
from torch import Tensor

from minidsv4.attention.base import AttentionSetup
from minidsv4.attention.varlen import PackedOutput, VarlenBackend
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.ops.varlen import SegmentBatch

MAX_HEAD_DIM = 256


class FlashAttentionBackend(VarlenBackend):
    @classmethod
    def unsupported_reason(cls, setup: AttentionSetup) -> str | None:
        reason = super().unsupported_reason(setup)
        if reason:
            return reason
        if setup.head_dim % 8 or setup.head_dim > MAX_HEAD_DIM:
            return (
                f"takes heads of up to {MAX_HEAD_DIM} channels, in multiples of 8, "
                f"not {setup.head_dim}"
            )
        if not torch.backends.cuda.is_flash_attention_available():
            return "is missing from this build of PyTorch"
        return None

    def decode(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, attn_sink: Tensor | None
    ) -> PackedOutput:
        # Only without a window does it give a group's heads one tile, and split long contexts.
        return self._attend(q, kv, batch, window=None)

    def prefill(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, attn_sink: Tensor | None
    ) -> PackedOutput:
        return self._attend(q, kv, batch, kv.window)

    def _attend(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, window: int | None
    ) -> PackedOutput:
        keys, values = self.stage(kv, batch)
        # The public `varlen_attn` of torch 2.11 takes neither groups of heads nor `seqused_k`.
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q,
            keys,
            values,
            cum_seq_q=batch.cu_query_lens,
            cum_seq_k=batch.staging_starts,
            max_q=batch.limits.max_query_len,
            max_k=batch.limits.max_kv_len,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            window_size_left=window - 1 if window else None,
            seqused_k=batch.kv_lens,
        )
        return PackedOutput(out, lse)
