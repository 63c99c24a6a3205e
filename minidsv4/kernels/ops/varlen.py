"""From a step's rows to what other makers' attention kernels take, without the host.

A *segment* is some consecutive rows of one request. To such a kernel it is one sequence, whose
queries are those rows, and whose keys are all that any of them reads.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.ops.paging import lookup_slots

MAX_SEGMENTS = 256  # of one `SegmentBatch`; a kernel spends time on the unused ones too
STAGING_PAGE_SIZE = 128  # in a copy of keys and values, each segment's begin at a multiple of this


@dataclass(frozen=True)
class SegmentQueue:
    """Segments that wait for their turn, in the order of their rows."""

    first_rows: Tensor  # int32 [rows]
    last_rows: Tensor  # int32 [rows]
    length: Tensor  # int32 scalar: how many entries count


@dataclass(frozen=True)
class SegmentLimits:
    """What the host knows of a `SegmentBatch`."""

    max_segments: int
    max_query_len: int
    max_kv_len: int
    num_staging_slots: int  # for the keys of all segments


@dataclass(frozen=True)
class SegmentBatch:
    """The segments of one call of a kernel. Those that fill it up have no rows and no keys.

    Each tensor is int32: [max segments], or [max segments + 1] for running sums from zero.
    """

    limits: SegmentLimits
    first_rows: Tensor  # among the step's rows
    kv_lens: Tensor  # the keys end with that of the segment's last row
    cu_query_lens: Tensor
    cu_kv_lens: Tensor
    staging_starts: Tensor  # the running sum of `kv_lens`, each rounded up to whole staging pages


@custom_op
def find_segments(request_indices: Tensor, max_rows: int) -> tuple[SegmentQueue, SegmentQueue]:
    """The segments of one row, and those of several. Padding rows are in none.

    A segment ends with its request's rows, or before a row whose index `max_rows` divides.
    """
    rows = torch.arange(len(request_indices), dtype=torch.int32, device=request_indices.device)
    is_first = (request_indices != request_indices.roll(1)) | (rows % max_rows == 0)
    is_last = is_first.roll(-1)

    def queue_of(is_member: Tensor) -> SegmentQueue:
        is_member = is_member & (request_indices > 0)
        first_rows = rows[(~(is_member & is_first)).argsort(stable=True)]
        last_rows = rows[(~(is_member & is_last)).argsort(stable=True)]
        return SegmentQueue(first_rows, last_rows, (is_member & is_first).sum().int())

    is_alone = is_first & is_last
    return queue_of(is_alone), queue_of(~is_alone)


@custom_op
def take_segments(
    positions: Tensor, window: int | None, queue: SegmentQueue, limits: SegmentLimits
) -> SegmentBatch:
    """Remove from the queue as many segments as fit the limits.

    They are taken from its end, so that a prefill's longest contexts start first.
    """
    count = min(int(queue.length), limits.max_segments)
    entries = queue.length - 1 - torch.arange(count, device=positions.device)
    first_rows = queue.first_rows[entries]
    last_rows = queue.last_rows[entries]
    query_lens = last_rows + 1 - first_rows
    kv_lens = (positions[last_rows] + 1).clamp(max=limits.max_kv_len)
    if window:
        kv_lens = kv_lens.minimum(query_lens + window - 1)
    staged_lens = kv_lens + -kv_lens % STAGING_PAGE_SIZE
    num_taken = int((staged_lens.cumsum(0) <= limits.num_staging_slots).sum())
    queue.length.sub_(num_taken)

    def taken(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values[:num_taken], (0, limits.max_segments - num_taken))

    def running_sum(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(taken(values).cumsum(0), (1, 0))

    return SegmentBatch(
        limits=limits,
        first_rows=taken(first_rows),
        kv_lens=taken(kv_lens).int(),
        cu_query_lens=running_sum(query_lens).int(),
        cu_kv_lens=running_sum(kv_lens).int(),
        staging_starts=running_sum(staged_lens).int(),
    )


def _rows_of(batch: SegmentBatch) -> Tensor:
    """The step's rows that are in the batch, segment by segment."""
    query_lens = batch.cu_query_lens.diff()
    shifts = (batch.first_rows - batch.cu_query_lens[:-1]).repeat_interleave(query_lens)
    return shifts + torch.arange(len(shifts), device=shifts.device)


@custom_op
def pack_queries(q: Tensor, batch: SegmentBatch, packed: Tensor) -> None:
    """Copy the batch's rows of q [rows, heads, head_dim] to the start of `packed`."""
    rows = _rows_of(batch)
    packed[: len(rows)] = q[rows]


@custom_op
def unpack_outputs(
    packed: Tensor, lse: Tensor | None, attn_sink: Tensor | None, batch: SegmentBatch, out: Tensor
) -> None:
    """The way back, into `out` [rows, heads, head_dim].

    A kernel that knows no attention sinks gives its `lse`, float32 [heads, packed rows]. The sink
    has no value, so it only takes its share of the softmax from the keys.
    """
    rows = _rows_of(batch)
    results = packed[: len(rows)]
    if lse is not None and attn_sink is not None:
        results = results * (lse.T[: len(rows)] - attn_sink).sigmoid()[..., None]
    out[rows] = results.to(out.dtype)


@custom_op
def stage_kv(staging: Tensor, kv: PagedKV, batch: SegmentBatch) -> None:
    """Copy each segment's keys and values to `staging` [2, staging slots, kv_heads, head_dim].

    Zeros fill a segment's last page, and stand for positions without a page.
    """
    for index in batch.kv_lens.nonzero()[:, 0].tolist():
        start, end = batch.staging_starts[index : index + 2].tolist()
        query_len = batch.cu_query_lens.diff()[index]
        last_row = batch.first_rows[index : index + 1] + query_len - 1
        seq_len = kv.positions[last_row] + 1
        positions = (
            seq_len - batch.kv_lens[index] + torch.arange(end - start, device=seq_len.device)
        )
        positions = positions.where(positions < seq_len, -1)
        slots = lookup_slots(positions[None], kv.page_table[last_row])[0]
        entries = kv.cache[slots].masked_fill(slots[:, None, None, None] < 0, 0)
        staging[:, start:end] = entries.transpose(0, 1)


@custom_op
def copy_page_tables(page_tables: Tensor, kv: PagedKV, batch: SegmentBatch) -> None:
    """Fill int32 `page_tables` [max segments, pages] as far as each segment's context reaches.

    The sink's page becomes -1. The layer must have no window.
    """
    table = kv.page_table
    pages = table.pages[table.request_indices[batch.first_rows], : page_tables.shape[1]]
    first_positions = torch.arange(pages.shape[1], device=pages.device) * table.page_size
    is_used = first_positions < batch.kv_lens[:, None]
    page_tables[is_used] = pages.where(pages > 0, -1)[is_used]


@custom_op
def list_slots(kv_indices: Tensor, kv_indptr: Tensor, kv: PagedKV) -> None:
    """Write the slots that row r reads to `kv_indices[kv_indptr[r] : kv_indptr[r + 1]]`.

    Both are int32, and `kv_indptr[0]` is zero.
    """
    max_kv_len = min(kv.window or kv.shape.max_seq_len, kv.shape.max_seq_len)
    distances = torch.arange(max_kv_len - 1, -1, -1, device=kv_indices.device)
    slots = lookup_slots(kv.positions[:, None] - distances, kv.page_table)
    is_read = slots >= 0
    kv_indptr[1:] = is_read.sum(1).cumsum(0)
    kv_indices[: kv_indptr[-1]] = slots[is_read]
