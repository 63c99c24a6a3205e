"""Attention in FlashInfer.

FlashInfer plans on the host, which would wait for the device. So each row is a request of its own,
rows go through in chunks of a few fixed sizes that are planned once, and only what the kernels
read on the device is rewritten.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, AttentionSetup, int32_arange
from minidsv4.kernels.ops.attention import AttentionSplits, PagedKV, SparseKV
from minidsv4.kernels.ops.kv_cache import gather_entries
from minidsv4.kernels.ops.varlen import list_slots
from minidsv4.kernels.sizes import next_power_of_2

MAX_CHUNK_ROWS = 256  # bounds the staging buffer
HEAD_DIM_CKV = 512  # the MLA kernel's channels that are key and value
HEAD_DIM_KPE = 64  # and those that are key only
MASKED_KPE = -(2.0**12)


@functools.cache
def _workspace() -> Tensor:
    return torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")


@functools.cache
def _plan_mla(
    num_rows: int, num_keys: int, num_heads: int, head_dim: int
) -> BatchMLAPagedAttentionWrapper:
    """Row r reads the `num_keys` entries from r · num_keys on of a staging buffer."""
    qo_indptr = int32_arange(num_rows + 1)
    kv_indptr = qo_indptr * num_keys
    kv_indices = int32_arange(num_rows * num_keys)
    kv_lens = torch.full_like(qo_indptr[1:], num_keys)
    wrapper = BatchMLAPagedAttentionWrapper(_workspace())
    wrapper.plan(
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_lens,
        num_heads=num_heads,
        head_dim_ckv=HEAD_DIM_CKV,
        head_dim_kpe=HEAD_DIM_KPE,
        page_size=1,
        causal=False,
        sm_scale=head_dim**-0.5,
        q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16,
    )
    return wrapper


@dataclass(frozen=True)
class _PagedPlan:
    """Row r reads the slots `kv_indices[kv_indptr[r] : kv_indptr[r + 1]]`.

    Without split-KV the kernel takes its lengths from these tensors, so they can be rewritten.
    """

    wrapper: BatchPrefillWithPagedKVCacheWrapper
    kv_indptr: Tensor
    kv_indices: Tensor


@functools.cache
def _plan_paged(
    num_rows: int, max_keys: int, num_heads: int, num_kv_heads: int, head_dim: int
) -> _PagedPlan:
    qo_indptr = int32_arange(num_rows + 1)
    kv_indptr = int32_arange(num_rows + 1)
    kv_indices = int32_arange(num_rows * max_keys)
    last_page_lens = torch.ones_like(kv_indptr[1:])
    wrapper = BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
    wrapper.plan(
        qo_indptr,
        kv_indptr,
        kv_indices,
        last_page_lens,
        num_heads,
        num_kv_heads,
        head_dim,
        page_size=1,
        q_data_type=torch.bfloat16,
        disable_split_kv=True,
    )
    return _PagedPlan(wrapper, kv_indptr, kv_indices)


def _in_chunks(q: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """`attend` takes the indices of a chunk's rows. The last row pads them to a power of two."""
    out = q.new_empty(q.shape)
    chunk_rows = min(MAX_CHUNK_ROWS, next_power_of_2(len(q)))  # so warm-up meets every plan
    for start in range(0, len(q), chunk_rows):
        count = min(chunk_rows, len(q) - start)
        rows = torch.arange(start, start + chunk_rows, device=q.device)
        out[start : start + count] = attend(rows.clamp_(max=len(q) - 1))[:count]
    return out


def _pad_to_ckv(x: Tensor) -> Tensor:
    missing = HEAD_DIM_CKV - x.shape[-1]
    return F.pad(x, (0, missing)) if missing > 0 else x


def _add_sink(out: Tensor, lse: Tensor, attn_sink: Tensor) -> Tensor:
    """The sink has no value, so it only takes its share of the softmax from the keys."""
    return out * (lse - attn_sink).sigmoid()[..., None]


class FlashInferBackend(AttentionBackend):
    @classmethod
    def unsupported_reason(cls, setup: AttentionSetup) -> str | None:
        if setup.device.type != "cuda":
            return "needs a CUDA device"
        if not setup.dtype == setup.cache_dtype == torch.bfloat16:
            return "computes in bfloat16 only, not in float32"
        if setup.is_sparse and setup.head_dim > HEAD_DIM_CKV:
            return f"takes heads of up to {HEAD_DIM_CKV} channels, not {setup.head_dim}"
        if not setup.is_sparse and setup.head_dim not in (64, 128, 256):
            return f"takes heads of 64, 128 or 256 channels, not {setup.head_dim}"
        return None

    def sparse_mla(
        self, q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
    ) -> AttentionSplits:
        _, num_heads, head_dim = q.shape
        sources = [window, selected] if selected else [window]

        def attend(rows: Tensor) -> Tensor:
            gathered = [gather_entries(kv.slots[rows], kv.cache, q.dtype) for kv in sources]
            ckv = _pad_to_ckv(torch.cat(gathered, 1)).view(-1, 1, HEAD_DIM_CKV)
            # The kernel has no mask. A masked entry is zero, and its key-only channels, against a
            # query of ones, push its score far below any other.
            is_masked = torch.cat([kv.slots[rows] < 0 for kv in sources], 1)
            kpe = (is_masked.to(q.dtype) * MASKED_KPE).view(-1, 1, 1).repeat(1, 1, HEAD_DIM_KPE)
            q_nope = _pad_to_ckv(q[rows])
            q_pe = q.new_ones(len(rows), num_heads, HEAD_DIM_KPE)

            wrapper = _plan_mla(len(rows), is_masked.shape[1], num_heads, head_dim)
            out, lse = wrapper.run(
                q_nope, q_pe, ckv, kpe, return_lse=True, return_lse_base_on_e=True
            )
            return _add_sink(out[..., :head_dim], lse, attn_sink)

        return AttentionSplits(_in_chunks(q, attend)[:, :, None])

    def grouped_query(self, q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
        _, num_heads, head_dim = q.shape
        num_kv_heads = kv.cache.shape[2]
        max_keys = kv.window or kv.page_table.pages.shape[1] * kv.page_table.page_size

        def attend(rows: Tensor) -> Tensor:
            plan = _plan_paged(len(rows), max_keys, num_heads, num_kv_heads, head_dim)
            chunk = replace(kv, page_table=kv.page_table[rows], positions=kv.positions[rows])
            list_slots(plan.kv_indices, plan.kv_indptr, chunk)

            out, lse_base_2 = plan.wrapper.run(q[rows], kv.cache[:, :, None], return_lse=True)
            if attn_sink is not None:
                out = _add_sink(out, lse_base_2 * math.log(2), attn_sink)
            has_no_keys = plan.kv_indptr.diff() == 0
            return out.masked_fill_(has_no_keys[:, None, None], 0)

        return _in_chunks(q, attend)
