# mypy: allow-untyped-defs, allow-incomplete-defs
"""From a step's rows to what other makers' attention kernels take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.ops.varlen import (
    MAX_SEGMENTS,
    STAGING_PAGE_SIZE,
    SegmentBatch,
    SegmentLimits,
    SegmentQueue,
)
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, launch, pdl_wait
from minidsv4.kernels.triton.paging import find_slots

BLOCK_INDICES = 1024  # rows, pages or slots that a program handles at once


@triton.jit
def enqueue(rows, is_member, length, rows_ptr):
    """Append the members of a block of rows to a list. Returns its new length."""
    tl.store(rows_ptr + length + tl.cumsum(is_member.to(tl.int32), 0) - 1, rows, is_member)
    return length + tl.sum(is_member.to(tl.int32))


@triton.jit(
    do_not_specialize=["num_rows", "max_rows"],
    do_not_specialize_on_alignment=["request_indices_ptr"],
)
def find_segments_kernel(
    request_indices_ptr, num_rows, max_rows, rows_ptr, lengths_ptr, BLOCK_M: tl.constexpr
):
    """One program walks through the rows, since an entry's place depends on all before it.

    It fills three lists: the rows that are alone, and the first and last rows of other segments.
    """
    pdl_wait()
    num_alone = 0
    num_first = 0
    num_last = 0
    for start in range(0, num_rows, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        requests = tl.load(request_indices_ptr + rows, rows < num_rows, 0)
        follows = (rows < num_rows) & (rows % max_rows > 0)
        precedes = (rows + 1 < num_rows) & ((rows + 1) % max_rows > 0)
        is_first = (requests > 0) & (
            requests != tl.load(request_indices_ptr + rows - 1, follows, 0)
        )
        is_last = (requests > 0) & (
            requests != tl.load(request_indices_ptr + rows + 1, precedes, 0)
        )
        num_alone = enqueue(rows, is_first & is_last, num_alone, rows_ptr)
        num_first = enqueue(rows, is_first & ~is_last, num_first, rows_ptr + num_rows)
        num_last = enqueue(rows, is_last & ~is_first, num_last, rows_ptr + 2 * num_rows)
    tl.store(lengths_ptr, num_alone)
    tl.store(lengths_ptr + 1, num_first)


def find_segments(request_indices: Tensor, max_rows: int) -> tuple[SegmentQueue, SegmentQueue]:
    num_rows = len(request_indices)
    rows = request_indices.new_empty(3, num_rows, dtype=torch.int32)
    lengths = rows.new_empty(2)
    launch(
        find_segments_kernel,
        (1,),
        request_indices_ptr=request_indices,
        num_rows=num_rows,
        max_rows=max_rows,
        rows_ptr=rows,
        lengths_ptr=lengths,
        BLOCK_M=BLOCK_INDICES,
        num_warps=8,
    )
    alone, first_rows, last_rows = rows
    return SegmentQueue(alone, alone, lengths[0]), SegmentQueue(first_rows, last_rows, lengths[1])


@triton.jit
def store_running_sum(sums_ptr, values, offs, mask):
    tl.store(sums_ptr, 0)
    tl.store(sums_ptr + 1 + offs, tl.cumsum(values, 0), mask)


@triton.jit(
    do_not_specialize=["window", "max_segments", "max_kv_len", "num_staging_slots"],
    do_not_specialize_on_alignment=[
        "positions_ptr",
        "queue_first_rows_ptr",
        "queue_last_rows_ptr",
        "queue_length_ptr",
    ],
)
def take_segments_kernel(
    positions_ptr,
    window,
    queue_first_rows_ptr,
    queue_last_rows_ptr,
    queue_length_ptr,
    max_segments,
    max_kv_len,
    num_staging_slots,
    first_rows_ptr,
    kv_lens_ptr,
    cu_query_lens_ptr,
    cu_kv_lens_ptr,
    staging_starts_ptr,
    STAGING_PAGE_SIZE: tl.constexpr,
    BLOCK_S: tl.constexpr,
):
    """One program, which holds all of the batch's segments at once."""
    pdl_wait()
    offs_s = tl.arange(0, BLOCK_S)
    mask_s = offs_s < max_segments
    queue_length = tl.load(queue_length_ptr)
    entries = queue_length - 1 - offs_s
    is_queued = mask_s & (entries >= 0)
    first_rows = tl.load(queue_first_rows_ptr + entries, is_queued, 0)
    last_rows = tl.load(queue_last_rows_ptr + entries, is_queued, 0)
    query_lens = last_rows + 1 - first_rows
    seq_lens = tl.load(positions_ptr + last_rows, is_queued, -1).to(tl.int32) + 1
    kv_lens = tl.minimum(tl.minimum(seq_lens, max_kv_len), query_lens + window - 1)
    staged_lens = tl.cdiv(kv_lens, STAGING_PAGE_SIZE) * STAGING_PAGE_SIZE
    is_taken = is_queued & (tl.cumsum(staged_lens.to(tl.int64), 0) <= num_staging_slots)

    kv_lens = tl.where(is_taken, kv_lens, 0)
    tl.store(first_rows_ptr + offs_s, tl.where(is_taken, first_rows, 0), mask_s)
    tl.store(kv_lens_ptr + offs_s, kv_lens, mask_s)
    store_running_sum(cu_query_lens_ptr, tl.where(is_taken, query_lens, 0), offs_s, mask_s)
    store_running_sum(cu_kv_lens_ptr, kv_lens, offs_s, mask_s)
    store_running_sum(staging_starts_ptr, tl.where(is_taken, staged_lens, 0), offs_s, mask_s)
    tl.store(queue_length_ptr, queue_length - tl.sum(is_taken.to(tl.int32)))


def take_segments(
    positions: Tensor, window: int | None, queue: SegmentQueue, limits: SegmentLimits
) -> SegmentBatch:
    assert limits.max_segments <= MAX_SEGMENTS
    batch = SegmentBatch(
        limits=limits,
        first_rows=queue.length.new_empty(limits.max_segments),
        kv_lens=queue.length.new_empty(limits.max_segments),
        cu_query_lens=queue.length.new_empty(limits.max_segments + 1),
        cu_kv_lens=queue.length.new_empty(limits.max_segments + 1),
        staging_starts=queue.length.new_empty(limits.max_segments + 1),
    )
    launch(
        take_segments_kernel,
        (1,),
        positions_ptr=positions,
        window=window or limits.max_kv_len,
        queue_first_rows_ptr=queue.first_rows,
        queue_last_rows_ptr=queue.last_rows,
        queue_length_ptr=queue.length,
        max_segments=limits.max_segments,
        max_kv_len=limits.max_kv_len,
        num_staging_slots=limits.num_staging_slots,
        first_rows_ptr=batch.first_rows,
        kv_lens_ptr=batch.kv_lens,
        cu_query_lens_ptr=batch.cu_query_lens,
        cu_kv_lens_ptr=batch.cu_kv_lens,
        staging_starts_ptr=batch.staging_starts,
        STAGING_PAGE_SIZE=STAGING_PAGE_SIZE,
        BLOCK_S=MAX_SEGMENTS,
        num_warps=8,
    )
    return batch


@triton.jit(do_not_specialize=["stride_lse"])
def move_rows_kernel(
    step_ptr,
    stride_step,
    packed_ptr,
    lse_ptr,
    stride_lse,
    attn_sink_ptr,
    first_rows_ptr,
    cu_query_lens_ptr,
    PACK: tl.constexpr,  # the direction
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (segments, shares). The programs of a segment take its rows in turn."""
    pdl_wait()
    segment = tl.program_id(0)
    first_row = tl.load(first_rows_ptr + segment).to(tl.int64)
    packed_start = tl.load(cu_query_lens_ptr + segment)
    query_len = tl.load(cu_query_lens_ptr + segment + 1) - packed_start
    heads = tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs = heads * HEAD_DIM + offs_d
    mask = (heads < NUM_HEADS) & (offs_d < HEAD_DIM)

    for index in range(tl.program_id(1), query_len, tl.num_programs(1)):
        packed_row = packed_start.to(tl.int64) + index
        step_ptrs = step_ptr + (first_row + index) * stride_step + offs
        packed_ptrs = packed_ptr + packed_row * NUM_HEADS * HEAD_DIM + offs
        if PACK:
            tl.store(packed_ptrs, tl.load(step_ptrs, mask), mask)
        else:
            result = tl.load(packed_ptrs, mask).to(tl.float32)
            if lse_ptr is not None:
                lse = tl.load(lse_ptr + heads * stride_lse + packed_row, heads < NUM_HEADS, 0)
                result *= tl.sigmoid(lse - tl.load(attn_sink_ptr + heads, heads < NUM_HEADS, 0))
            tl.store(step_ptrs, result, mask)


def _move_rows(
    step_rows: Tensor,
    packed: Tensor,
    batch: SegmentBatch,
    pack: bool,
    lse: Tensor | None = None,
    attn_sink: Tensor | None = None,
) -> None:
    _, num_heads, head_dim = packed.shape
    launch(
        move_rows_kernel,
        (batch.limits.max_segments, cdiv(batch.limits.max_query_len, 2)),
        step_ptr=step_rows,
        stride_step=step_rows.stride(0),
        packed_ptr=packed,
        lse_ptr=lse,
        stride_lse=len(packed),
        attn_sink_ptr=attn_sink,
        first_rows_ptr=batch.first_rows,
        cu_query_lens_ptr=batch.cu_query_lens,
        PACK=pack,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_H=next_power_of_2(num_heads),
        BLOCK_D=next_power_of_2(head_dim),
    )


def pack_queries(q: Tensor, batch: SegmentBatch, packed: Tensor) -> None:
    _move_rows(q, packed, batch, pack=True)


def unpack_outputs(
    packed: Tensor, lse: Tensor | None, attn_sink: Tensor | None, batch: SegmentBatch, out: Tensor
) -> None:
    lse = None if lse is None or attn_sink is None else lse.contiguous()
    _move_rows(out, packed.contiguous(), batch, pack=False, lse=lse, attn_sink=attn_sink)


@triton.jit(
    do_not_specialize=["num_staging_slots", "max_pages", "max_segments"],
    do_not_specialize_on_alignment=["pages_ptr", "request_indices_ptr", "positions_ptr"],
)
def stage_kv_kernel(
    staging_ptr,
    num_staging_slots,
    cache_ptr,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    positions_ptr,
    max_segments,
    first_rows_ptr,
    kv_lens_ptr,
    cu_query_lens_ptr,
    staging_starts_ptr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # of a slot's keys, and of its values
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """The programs take the used tiles of BLOCK_N staging slots in turn, whichever segment's.

    So one long context among short ones is still copied by the whole GPU.
    """
    pdl_wait()
    offs_s = tl.arange(0, BLOCK_S)
    num_used = tl.load(staging_starts_ptr + max_segments)
    ends = tl.load(staging_starts_ptr + 1 + offs_s, offs_s < max_segments, num_used)
    for start in range(tl.program_id(0) * BLOCK_N, num_used, tl.num_programs(0) * BLOCK_N):
        segment = tl.sum((ends <= start).to(tl.int32))
        query_len = tl.load(cu_query_lens_ptr + segment + 1) - tl.load(cu_query_lens_ptr + segment)
        last_row = tl.load(first_rows_ptr + segment) + query_len - 1
        request = tl.load(request_indices_ptr + last_row)
        seq_len = tl.load(positions_ptr + last_row).to(tl.int32) + 1
        first_position = seq_len - tl.load(kv_lens_ptr + segment)

        staging_slots = start + tl.arange(0, BLOCK_N)
        positions = first_position + staging_slots - tl.load(staging_starts_ptr + segment)
        slots = find_slots(
            positions, positions < seq_len, pages_ptr, max_pages, request, PAGE_SIZE, PAGE_SIZE
        )
        for first_channel in tl.static_range(0, WIDTH, BLOCK_D):
            offs_d = first_channel + tl.arange(0, BLOCK_D)[None, :]
            mask_d = offs_d < WIDTH
            key_ptrs = cache_ptr + slots.to(tl.int64)[:, None] * 2 * WIDTH + offs_d
            keys = tl.load(key_ptrs, (slots[:, None] >= 0) & mask_d, 0)
            values = tl.load(key_ptrs + WIDTH, (slots[:, None] >= 0) & mask_d, 0)
            key_rows = staging_slots.to(tl.int64)[:, None]
            tl.store(staging_ptr + key_rows * WIDTH + offs_d, keys, mask_d)
            tl.store(staging_ptr + (key_rows + num_staging_slots) * WIDTH + offs_d, values, mask_d)


def stage_kv(staging: Tensor, kv: PagedKV, batch: SegmentBatch) -> None:
    _, num_staging_slots, num_kv_heads, head_dim = staging.shape
    width = num_kv_heads * head_dim
    block_n = 16
    limits = batch.limits
    max_pages = limits.max_segments * cdiv(limits.max_kv_len, STAGING_PAGE_SIZE)
    launch(
        stage_kv_kernel,
        (min(max_pages * STAGING_PAGE_SIZE // block_n, 4 * PROGRAMS_TO_FILL_GPU),),
        staging_ptr=staging,
        num_staging_slots=num_staging_slots,
        cache_ptr=kv.cache,
        pages_ptr=kv.page_table.pages,
        max_pages=kv.page_table.pages.shape[1],
        request_indices_ptr=kv.page_table.request_indices,
        positions_ptr=kv.positions,
        max_segments=limits.max_segments,
        first_rows_ptr=batch.first_rows,
        kv_lens_ptr=batch.kv_lens,
        cu_query_lens_ptr=batch.cu_query_lens,
        staging_starts_ptr=batch.staging_starts,
        PAGE_SIZE=kv.page_table.page_size,
        WIDTH=width,
        BLOCK_S=MAX_SEGMENTS,
        BLOCK_N=block_n,
        BLOCK_D=min(next_power_of_2(width), 512),
        num_warps=8,
        num_stages=1,
    )


@triton.jit(
    do_not_specialize=["stride_out", "max_pages"],
    do_not_specialize_on_alignment=["pages_ptr", "request_indices_ptr"],
)
def copy_page_tables_kernel(
    out_ptr,
    stride_out,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    first_rows_ptr,
    kv_lens_ptr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (segments,)."""
    pdl_wait()
    segment = tl.program_id(0).to(tl.int64)
    request = tl.load(request_indices_ptr + tl.load(first_rows_ptr + segment))
    num_pages = tl.cdiv(tl.load(kv_lens_ptr + segment), PAGE_SIZE)
    for start in range(0, num_pages, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        mask = offs_n < num_pages
        pages = tl.load(pages_ptr + request * max_pages + offs_n, mask)
        tl.store(out_ptr + segment * stride_out + offs_n, tl.where(pages > 0, pages, -1), mask)


def copy_page_tables(page_tables: Tensor, kv: PagedKV, batch: SegmentBatch) -> None:
    launch(
        copy_page_tables_kernel,
        (batch.limits.max_segments,),
        out_ptr=page_tables,
        stride_out=page_tables.stride(0),
        pages_ptr=kv.page_table.pages,
        max_pages=kv.page_table.pages.shape[1],
        request_indices_ptr=kv.page_table.request_indices,
        first_rows_ptr=batch.first_rows,
        kv_lens_ptr=batch.kv_lens,
        PAGE_SIZE=kv.page_table.page_size,
        BLOCK_N=BLOCK_INDICES,
    )


@triton.jit(
    do_not_specialize=["max_pages", "max_kv_len"],
    do_not_specialize_on_alignment=["pages_ptr", "request_indices_ptr", "positions_ptr"],
)
def list_slots_kernel(
    counts_ptr,
    kv_indices_ptr,
    kv_indptr_ptr,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    positions_ptr,
    max_kv_len,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows,). It either counts a row's slots, or lists them in the place made for them."""
    pdl_wait()
    row = tl.program_id(0)
    request = tl.load(request_indices_ptr + row)
    seq_len = tl.load(positions_ptr + row).to(tl.int32) + 1
    count = 0
    for start in range(tl.maximum(seq_len - max_kv_len, 0), seq_len, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        slots = find_slots(
            offs_n, offs_n < seq_len, pages_ptr, max_pages, request, PAGE_SIZE, PAGE_SIZE
        )
        if counts_ptr is None:
            count = enqueue(slots, slots >= 0, count, kv_indices_ptr + tl.load(kv_indptr_ptr + row))
        else:
            count += tl.sum((slots >= 0).to(tl.int32))
    if counts_ptr is not None:
        tl.store(counts_ptr + row, count)


def list_slots(kv_indices: Tensor, kv_indptr: Tensor, kv: PagedKV) -> None:
    def walk(counts: Tensor | None) -> None:
        launch(
            list_slots_kernel,
            (len(kv.positions),),
            counts_ptr=counts,
            kv_indices_ptr=kv_indices,
            kv_indptr_ptr=kv_indptr,
            pages_ptr=kv.page_table.pages,
            max_pages=kv.page_table.pages.shape[1],
            request_indices_ptr=kv.page_table.request_indices,
            positions_ptr=kv.positions,
            max_kv_len=min(kv.window or kv.shape.max_seq_len, kv.shape.max_seq_len),
            PAGE_SIZE=kv.page_table.page_size,
            BLOCK_N=BLOCK_INDICES,
        )

    counts = kv_indptr.new_empty(len(kv.positions))
    walk(counts)
    torch.cumsum(counts, 0, dtype=torch.int32, out=kv_indptr[1:])
    walk(None)
