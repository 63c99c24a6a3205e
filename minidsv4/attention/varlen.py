"""What the backends share whose kernels take a batch of sequences of varying lengths.

Such kernels are made for a host that knows each request's rows and context, and in a CUDA graph it
does not. So the device cuts the step into segments, and hands them to a decode kernel if they have
one row, or else to a prefill kernel. Most of these kernels cannot read our pages, or would read
past a context into NaN. They get a copy of their keys in a staging buffer. A step whose keys do not
fit there, or that has many segments, takes several passes.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, AttentionSetup
from minidsv4.kernels.device_loop import repeat_while
from minidsv4.kernels.ops.attention import AttentionSplits, PagedKV, SparseKV
from minidsv4.kernels.ops.varlen import (
    MAX_SEGMENTS,
    STAGING_PAGE_SIZE,
    SegmentBatch,
    SegmentLimits,
    SegmentQueue,
    find_segments,
    pack_queries,
    stage_kv,
    take_segments,
    unpack_outputs,
)
from minidsv4.kernels.sizes import cdiv

STAGING_BYTES = 512 << 20  # or more, if a single context needs it
UNLIMITED_SLOTS = 2**31 - 1
# A kernel's grid has room for this many rows in every segment, and spends time on the unused part.
# But each segment has its own copy of its keys, so shorter ones would copy a context more often.
SEGMENT_ROWS = 512
SPARE_PREFILLS = 6  # the segments that a pass takes besides those of one long prefill


@dataclass(frozen=True)
class PackedOutput:
    out: Tensor  # [packed rows, heads, head_dim]
    lse: Tensor | None = None  # float32 [heads, packed rows], if the kernel left out the sinks


# From packed queries, the layer, the segments and the attention sinks.
Kernel = Callable[[Tensor, PagedKV, SegmentBatch, Tensor | None], PackedOutput]


class VarlenBackend(AttentionBackend):
    def __init__(self) -> None:
        self._staging: dict[tuple[int, ...], Tensor] = {}  # by shape; all layers have the same

    @classmethod
    def unsupported_reason(cls, setup: AttentionSetup) -> str | None:
        if setup.is_sparse:
            return "has no kernel for DeepSeek's sparse attention"
        if setup.device.type != "cuda":
            return "needs a CUDA device"
        if not setup.dtype == setup.cache_dtype == torch.bfloat16:
            return "computes in bfloat16 only, not in float32"
        if str(torch.version.cuda).startswith("12."):  # its cuda-bindings build loops otherwise
            return f"needs a PyTorch built for CUDA 13, not for {torch.version.cuda}"
        return None

    @abstractmethod
    def decode(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, attn_sink: Tensor | None
    ) -> PackedOutput:
        """q has one row for each segment, which sees all of the segment's keys."""

    @abstractmethod
    def prefill(
        self, q: Tensor, kv: PagedKV, batch: SegmentBatch, attn_sink: Tensor | None
    ) -> PackedOutput:
        """Causal and with the layer's window. A segment's last row belongs to its last key."""

    def decodes_in_place(self, kv: PagedKV) -> bool:
        """Whether `decode` reads the pool itself, so that the staging buffer sets it no limit."""
        return False

    def stage(self, kv: PagedKV, batch: SegmentBatch) -> Tensor:
        """The batch's keys and values, as `stage_kv` lays them out, valid until the next call."""
        shape = (2, _num_staging_slots(kv), *kv.cache.shape[2:])
        if shape not in self._staging:
            self._staging[shape] = kv.cache.new_empty(shape)
        stage_kv(self._staging[shape], kv, batch)
        return self._staging[shape]

    def sparse_mla(
        self, q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
    ) -> AttentionSplits:
        raise NotImplementedError("start-up refuses a model that needs this")

    def grouped_query(self, q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
        out = q.new_zeros(q.shape)  # padding rows are in no segment

        def one_pass(kernel: Kernel, queue: SegmentQueue, limits: SegmentLimits) -> None:
            batch = take_segments(kv.positions, kv.window, queue, limits)
            max_rows = min(len(q), limits.max_segments * limits.max_query_len)
            packed_q = q.new_empty(max_rows, *q.shape[1:])
            pack_queries(q, batch, packed_q)
            result = kernel(packed_q, kv, batch, attn_sink)
            unpack_outputs(result.out, result.lse, attn_sink, batch, out)

        decodes, prefills = find_segments(kv.page_table.request_indices, SEGMENT_ROWS)
        max_decodes, max_prefills = _max_queue_lengths(kv)
        if max_prefills:
            limits = _prefill_limits(kv, max_prefills)
            body = functools.partial(one_pass, self.prefill, prefills, limits)
            repeat_while(prefills.length, _max_passes(max_prefills, limits), body)
        if max_decodes:
            limits = _decode_limits(kv, max_decodes, self.decodes_in_place(kv))
            body = functools.partial(one_pass, self.decode, decodes, limits)
            repeat_while(decodes.length, _max_passes(max_decodes, limits), body)
        return out


def _prefill_limits(kv: PagedKV, max_prefills: int) -> SegmentLimits:
    num_rows = len(kv.positions)
    query_len = min(num_rows, SEGMENT_ROWS)
    return SegmentLimits(
        max_segments=min(max_prefills, cdiv(num_rows, SEGMENT_ROWS) + SPARE_PREFILLS, MAX_SEGMENTS),
        max_query_len=query_len,
        max_kv_len=_max_kv_len(kv, query_len),
        num_staging_slots=_num_staging_slots(kv),
    )


def _decode_limits(kv: PagedKV, max_decodes: int, in_place: bool) -> SegmentLimits:
    return SegmentLimits(
        max_segments=min(max_decodes, MAX_SEGMENTS),
        max_query_len=1,
        max_kv_len=_max_kv_len(kv, query_len=1),
        num_staging_slots=UNLIMITED_SLOTS if in_place else _num_staging_slots(kv),
    )


def _max_passes(num_segments: int, limits: SegmentLimits) -> int:
    """The passes that so many segments take if each has the most keys."""
    num_fitting = limits.num_staging_slots // _whole_pages(limits.max_kv_len)
    assert num_fitting, "a segment that fits no pass would keep the device in its loop for ever"
    return cdiv(num_segments, min(num_fitting, limits.max_segments))


def _whole_pages(num_slots: int) -> int:
    return cdiv(num_slots, STAGING_PAGE_SIZE) * STAGING_PAGE_SIZE


def _max_kv_len(kv: PagedKV, query_len: int) -> int:
    max_seq_len = kv.shape.max_seq_len
    return min(max_seq_len, kv.window + query_len - 1) if kv.window else max_seq_len


def _num_staging_slots(kv: PagedKV) -> int:
    """The same for every step of an engine: at least one longest context, and at most all."""
    num_requests, max_pages = kv.page_table.pages.shape
    context_slots = _whole_pages(max_pages * kv.page_table.page_size)
    affordable = _whole_pages(STAGING_BYTES // kv.cache[0].nbytes)
    return max(context_slots, min(affordable, num_requests * context_slots))


def _max_queue_lengths(kv: PagedKV) -> tuple[int, int]:
    """Bounds on the numbers of segments of one row, and of several."""
    num_rows = len(kv.positions)
    if kv.shape.query_lens is None:
        num_cuts = (num_rows - 1) // SEGMENT_ROWS
        max_segments = len(kv.page_table.pages) + num_cuts
        return min(num_rows, max_segments), min(num_rows // 2, max_segments)

    ends = {*itertools.accumulate(kv.shape.query_lens), *range(0, num_rows, SEGMENT_ROWS)}
    query_lens = [end - start for start, end in itertools.pairwise(sorted(ends))]
    num_decodes = query_lens.count(1)
    return num_decodes, len(query_lens) - num_decodes
