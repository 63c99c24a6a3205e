# mypy: allow-untyped-defs, allow-incomplete-defs
"""The compressor's pooling.

A group's items join its state one after another. A later step goes on from a stored state just as
this one would have from its registers, so where a step ends changes no bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.batch import CompressionGroups
from minidsv4.kernels.ops import compressor
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.sizes import cdiv
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.paging import find_slots

MASKED_GATE = tl.constexpr(compressor.MASKED_GATE)


@triton.jit
def _state_slots(
    rows,
    num_rows,
    positions_ptr,
    request_indices_ptr,
    pages_ptr,
    max_pages,
    PAGE_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
):
    mask = rows < num_rows
    positions = tl.load(positions_ptr + rows, mask, 0)
    requests = tl.load(request_indices_ptr + rows, mask, 0)
    slots = find_slots(positions, mask, pages_ptr, max_pages, requests, PAGE_SIZE, RING_SIZE)
    return tl.maximum(slots, 0)


@triton.jit(
    do_not_specialize=["num_rows", "max_pages", "ratio"],
    do_not_specialize_on_alignment=["pages_ptr"],
)
def find_groups_kernel(
    positions_ptr,
    full_write_slots_ptr,
    num_rows,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    ratio,
    start_positions_ptr,
    entry_slots_ptr,
    num_visible_ptr,
    state_slots_ptr,
    PAGE_SIZE: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid (row tiles). Each thread has one row."""
    pdl_wait()
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = rows < num_rows
    seq_lens = tl.load(positions_ptr + rows, mask, 0).to(tl.int32) + 1
    full_write_slots = tl.load(full_write_slots_ptr + rows, mask, 0)
    tables = num_rows, positions_ptr, request_indices_ptr, pages_ptr, max_pages
    state_slots = _state_slots(rows, *tables, PAGE_SIZE, RING_SIZE)
    is_overwritten = state_slots == _state_slots(rows + RING_SIZE, *tables, PAGE_SIZE, RING_SIZE)

    ends_group = seq_lens % ratio == 0
    tl.store(start_positions_ptr + rows, seq_lens - ratio, mask)
    tl.store(entry_slots_ptr + rows, tl.where(ends_group, full_write_slots // ratio, 0), mask)
    tl.store(num_visible_ptr + rows, seq_lens // ratio, mask)
    tl.store(state_slots_ptr + rows, tl.where(is_overwritten, 0, state_slots), mask)


def find_groups(
    positions: Tensor,
    span_offsets: Tensor,
    full_write_slots: Tensor,
    state_table: PageTable,
    ratio: int,
) -> CompressionGroups:
    groups = CompressionGroups(
        ratio=ratio,
        start_positions=torch.empty_like(positions),
        entry_slots=torch.empty_like(full_write_slots),
        num_visible=torch.empty_like(positions),
        span_offsets=span_offsets,
        state_slots=torch.empty_like(positions),
    )
    block = 128
    launch(
        find_groups_kernel,
        (cdiv(len(positions), block),),
        positions_ptr=positions,
        full_write_slots_ptr=full_write_slots,
        num_rows=len(positions),
        pages_ptr=state_table.pages,
        max_pages=state_table.pages.shape[1],
        request_indices_ptr=state_table.request_indices,
        ratio=ratio,
        start_positions_ptr=groups.start_positions,
        entry_slots_ptr=groups.entry_slots,
        num_visible_ptr=groups.num_visible,
        state_slots_ptr=groups.state_slots,
        PAGE_SIZE=state_table.page_size,
        RING_SIZE=state_table.ring_size,
        BLOCK=block,
    )
    return groups


@triton.jit
def _merge(average, lse, value, gate):
    """The state after one more item, or after all the items that another state stands for."""
    average = tl.fma(value - average, tl.sigmoid(gate - lse), average)
    return average, tl.maximum(lse, gate) + tl.log(1 + tl.exp(-tl.abs(gate - lse)))


@triton.jit
def _pool_state(
    kv_and_gate_ptr,
    ape_ptr,
    states_ptr,
    pages_ptr,
    max_pages,
    request,
    row,
    position,
    earlier_in_step,  # rows of the request before this one; negative if the step starts after it
    offs_d,
    mask_d,
    RATIO: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SLOTS_PER_PAGE: tl.constexpr,
):
    """The state of one position: its group's average so far, and the log-sum-exp of the gates."""
    earlier_in_group = (position + RATIO) % RATIO  # the position can be as low as -RATIO

    # The state that an earlier step left stands for the items before this step.
    last_before_step = tl.minimum(position, position - earlier_in_step - 1)
    began_before_step = earlier_in_step < earlier_in_group
    slot = find_slots(
        last_before_step,
        began_before_step,
        pages_ptr,
        max_pages,
        request,
        PAGE_SIZE,
        SLOTS_PER_PAGE,
    )
    carried_ptrs = states_ptr + slot.to(tl.int64) * 2 * CHANNELS + offs_d
    carried_mask = mask_d & (slot >= 0)
    average = tl.load(carried_ptrs, carried_mask, 0)
    lse = tl.load(carried_ptrs + CHANNELS, carried_mask, MASKED_GATE)

    num_items = tl.minimum(earlier_in_group, earlier_in_step).to(tl.int32) + 1
    # Unrolled, so that a long group's loads overlap.
    for item in tl.range(num_items, loop_unroll_factor=max(1, RATIO // 16)):
        steps_back = num_items - 1 - item
        item_ptrs = kv_and_gate_ptr + (row - steps_back) * 2 * CHANNELS + offs_d
        value = tl.load(item_ptrs, mask_d, 0)
        gate = tl.load(item_ptrs + CHANNELS, mask_d, 0)
        if ape_ptr is not None:
            gate += tl.load(ape_ptr + (earlier_in_group - steps_back) * CHANNELS + offs_d, mask_d)
        average, lse = _merge(average, lse, value, gate)
    return average, lse


@triton.jit(do_not_specialize=["max_pages"], do_not_specialize_on_alignment=["pages_ptr"])
def pool_groups_kernel(
    kv_and_gate_ptr,
    ape_ptr,
    positions_ptr,
    span_offsets_ptr,
    states_ptr,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    state_slots_ptr,
    out_ptr,
    new_states_ptr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SLOTS_PER_PAGE: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows, channel tiles). A program pools BLOCK_D channels over all of its row's group.

    Each channel has a softmax of its own, so no program needs another's result. Rows that neither
    end a group nor keep their state return at once.
    """
    NUM_HALVES: tl.constexpr = 2 if OVERLAP else 1
    CHANNELS: tl.constexpr = NUM_HALVES * WIDTH
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    mask_d = offs_d < WIDTH
    position = tl.load(positions_ptr + row)
    span_offset = tl.load(span_offsets_ptr + row)
    request = tl.load(request_indices_ptr + row)
    if (position % RATIO != RATIO - 1) & (tl.load(state_slots_ptr + row) == 0):
        return

    for half in tl.static_range(NUM_HALVES):
        average, lse = _pool_state(
            kv_and_gate_ptr,
            ape_ptr,
            states_ptr,
            pages_ptr,
            max_pages,
            request,
            row,
            position,
            span_offset,
            half * WIDTH + offs_d,
            mask_d,
            RATIO,
            CHANNELS,
            PAGE_SIZE,
            SLOTS_PER_PAGE,
        )
        state_ptrs = new_states_ptr + row * 2 * CHANNELS + half * WIDTH + offs_d
        tl.store(state_ptrs, average, mask_d)
        tl.store(state_ptrs + CHANNELS, lse, mask_d)

    if OVERLAP:
        # The loop has left this group's second half. Pool it with the previous group's first.
        previous_average, previous_lse = _pool_state(
            kv_and_gate_ptr,
            ape_ptr,
            states_ptr,
            pages_ptr,
            max_pages,
            request,
            row - RATIO,
            position - RATIO,
            span_offset - RATIO,
            offs_d,
            mask_d,
            RATIO,
            CHANNELS,
            PAGE_SIZE,
            SLOTS_PER_PAGE,
        )
        average, lse = _merge(average, lse, previous_average, previous_lse)
    tl.store(out_ptr + row * WIDTH + offs_d, average, mask_d)


def pool_groups(
    kv_and_gate: Tensor,
    positions: Tensor,
    groups: CompressionGroups,
    states: Tensor,
    state_table: PageTable,
    ape: Tensor | None = None,
    overlap: bool = False,
) -> tuple[Tensor, Tensor]:
    num_rows, _, channels = kv_and_gate.shape
    width = channels // 2 if overlap else channels
    block_d = 128  # a channel for each thread
    out = kv_and_gate.new_empty(num_rows, width)
    new_states = torch.empty_like(kv_and_gate)
    launch(
        pool_groups_kernel,
        (num_rows, cdiv(width, block_d)),
        kv_and_gate_ptr=kv_and_gate,
        ape_ptr=ape,
        positions_ptr=positions,
        span_offsets_ptr=groups.span_offsets,
        states_ptr=states,
        pages_ptr=state_table.pages,
        max_pages=state_table.pages.shape[1],
        request_indices_ptr=state_table.request_indices,
        state_slots_ptr=groups.state_slots,
        out_ptr=out,
        new_states_ptr=new_states,
        RATIO=groups.ratio,
        WIDTH=width,
        OVERLAP=overlap,
        PAGE_SIZE=state_table.page_size,
        SLOTS_PER_PAGE=state_table.slots_per_page,
        BLOCK_D=block_d,
    )
    return out, new_states
