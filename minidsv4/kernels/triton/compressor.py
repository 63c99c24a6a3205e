# mypy: allow-untyped-defs, allow-incomplete-defs
"""The compressor's pooling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.batch import CompressionGroups
from minidsv4.kernels.ops import compressor
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.paging import find_slots

MASKED_GATE = tl.constexpr(compressor.MASKED_GATE)
TILE_ELEMENTS = 4096  # of [positions of a group, channels], so that it fits in registers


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
    # The group's items that this step has. The position can be as low as -RATIO.
    earlier_in_group = (position + RATIO) % RATIO
    steps_back = tl.arange(0, triton.next_power_of_2(RATIO))[:, None]
    in_step = (steps_back <= tl.minimum(earlier_in_group, earlier_in_step)) & mask_d[None, :]
    item_ptrs = kv_and_gate_ptr + (row - steps_back) * 2 * CHANNELS + offs_d
    values = tl.load(item_ptrs, in_step, 0)
    gates = tl.load(item_ptrs + CHANNELS, in_step, MASKED_GATE)
    if ape_ptr is not None:
        gates += tl.load(ape_ptr + (earlier_in_group - steps_back) * CHANNELS + offs_d, in_step, 0)

    # The state that an earlier step left stands for the others.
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
    carried_value = tl.load(carried_ptrs, carried_mask, 0)
    carried_gate = tl.load(carried_ptrs + CHANNELS, carried_mask, MASKED_GATE)

    max_gate = tl.maximum(tl.max(gates, 0), carried_gate)
    weights = tl.exp(gates - max_gate[None, :])
    carried_weight = tl.exp(carried_gate - max_gate)
    weight_sum = tl.sum(weights, 0) + carried_weight
    average = (tl.sum(weights * values, 0) + carried_weight * carried_value) / weight_sum
    return average, max_gate + tl.log(weight_sum)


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
        average += (previous_average - average) * tl.sigmoid(previous_lse - lse)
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
    block_d = max(16, min(128, TILE_ELEMENTS // next_power_of_2(groups.ratio)))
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
