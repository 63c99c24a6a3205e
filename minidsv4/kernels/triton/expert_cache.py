# mypy: allow-untyped-defs, allow-incomplete-defs
"""The expert cache: one program chooses the slots, and a few read the experts from host memory."""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.expert_cache import MAX_AGE, CacheTables
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait

# It takes four SMs to fill the link. Beside other kernels, four programs may share one.
MOVE_PROGRAMS = 16
MOVE_WARPS = 16
MOVE_BLOCK_WORDS = 8192


@triton.jit(
    do_not_specialize=["layer_id", "num_experts", "num_slots", "num_pairs"],
    do_not_specialize_on_alignment=["request_indices_ptr"],
)
def assign_slots_kernel(
    slot_of_ptr,
    key_in_slot_ptr,
    last_needed_ptr,
    last_decoded_ptr,
    clock_ptr,
    totals_ptr,
    missing_ptr,
    num_missing_ptr,
    layer_id,
    num_experts,
    num_slots,
    slots_ptr,
    request_indices_ptr,
    local_ids_ptr,
    num_pairs,
    num_decode_rows_ptr,
    NUM_LAYERS: tl.constexpr,
    MAX_EXPERTS: tl.constexpr,
    MAX_AGE: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
):
    """Grid (1). It takes one maximum over all slots for each miss, far less than the copy costs."""
    pdl_wait()
    clock = tl.load(clock_ptr)
    now = clock + NUM_LAYERS - (clock + NUM_LAYERS - layer_id) % NUM_LAYERS
    first_key = layer_id * MAX_EXPERTS
    offs_e = tl.arange(0, triton.next_power_of_2(MAX_EXPERTS))
    mask_e = offs_e < num_experts
    slots = tl.load(slot_of_ptr + first_key + offs_e, mask_e, 0)

    if local_ids_ptr is None:
        first_tick_in_use = now - 1
        has_real_rows = tl.load(request_indices_ptr) != 0
        tl.store(last_needed_ptr + first_key + offs_e, now, mask_e & has_real_rows)
    else:
        first_tick_in_use = now
        for start in range(0, num_pairs, BLOCK_PAIRS):
            pairs = start + tl.arange(0, BLOCK_PAIRS)
            rows = pairs // TOPK
            experts = tl.load(local_ids_ptr + pairs, pairs < num_pairs, -1)
            is_real = tl.load(request_indices_ptr + rows, pairs < num_pairs, 0) != 0
            is_wanted = is_real & (experts >= 0) & (experts < num_experts)
            tl.store(last_needed_ptr + first_key + experts, now, is_wanted)
            if num_decode_rows_ptr is not None:
                is_wanted &= rows < tl.load(num_decode_rows_ptr)
            tl.store(last_decoded_ptr + first_key + experts, now, is_wanted)
    tl.debug_barrier()  # other threads read those ticks
    tl.store(clock_ptr, now)

    is_needed = tl.load(last_needed_ptr + first_key + offs_e, mask_e, -1) == now
    is_missing = is_needed & (slots < 0)
    num_missing = tl.sum(is_missing.to(tl.int32))
    if num_missing > 0:
        offs_s = tl.arange(0, BLOCK_SLOTS)
        keys = tl.load(key_in_slot_ptr + offs_s, offs_s < num_slots, 0)
        idle_ticks = tl.minimum(now - tl.load(last_decoded_ptr + keys), MAX_AGE * NUM_LAYERS)
        age = idle_ticks.to(tl.int32) // NUM_LAYERS
        ticks_until_layer = (keys // MAX_EXPERTS + NUM_LAYERS - layer_id - 1) % NUM_LAYERS
        is_free = (offs_s < num_slots) & (tl.load(last_needed_ptr + keys) < first_tick_in_use)
        priority = tl.where(is_free, age * NUM_LAYERS + ticks_until_layer, -1)

        order = tl.cumsum(is_missing.to(tl.int32)) - 1
        tl.store(missing_ptr + order, offs_e, is_missing)
        for i in range(num_missing):
            victim = tl.min(tl.where(priority == tl.max(priority), offs_s, BLOCK_SLOTS))
            priority = tl.where(offs_s == victim, -1, priority)
            slots = tl.where(is_missing & (order == i), victim, slots)

    tl.store(slots_ptr + offs_e, tl.where(slots < 0, offs_e, slots), mask_e)
    tl.store(num_missing_ptr, num_missing)
    num_hits = tl.sum(is_needed.to(tl.int32)) - num_missing
    tl.atomic_add(totals_ptr, num_hits.to(tl.int64), sem="relaxed")
    tl.atomic_add(totals_ptr + 1, num_missing.to(tl.int64), sem="relaxed")


def assign_slots(
    tables: CacheTables,
    layer_id: int,
    slots: Tensor,
    request_indices: Tensor,
    local_ids: Tensor | None,
    num_decode_rows: Tensor | None,
) -> None:
    num_layers, max_experts = tables.slot_of.shape
    num_slots = len(tables.key_in_slot)
    assert request_indices.is_contiguous() and MAX_AGE * (num_layers + 1) < 2**31
    launch(
        assign_slots_kernel,
        (1,),
        slot_of_ptr=tables.slot_of,
        key_in_slot_ptr=tables.key_in_slot,
        last_needed_ptr=tables.last_needed,
        last_decoded_ptr=tables.last_decoded,
        clock_ptr=tables.clock,
        totals_ptr=tables.totals,
        missing_ptr=tables.missing,
        num_missing_ptr=tables.num_missing,
        layer_id=layer_id,
        num_experts=len(slots),
        num_slots=num_slots,
        slots_ptr=slots,
        request_indices_ptr=request_indices,
        local_ids_ptr=local_ids,
        num_pairs=0 if local_ids is None else local_ids.numel(),
        num_decode_rows_ptr=num_decode_rows,
        NUM_LAYERS=num_layers,
        MAX_EXPERTS=max_experts,
        MAX_AGE=MAX_AGE,
        TOPK=0 if local_ids is None else local_ids.shape[1],
        BLOCK_PAIRS=512,
        BLOCK_SLOTS=next_power_of_2(num_slots),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["first_key"])
def move_experts_kernel(
    slot_of_ptr,
    host_row_of_ptr,
    key_in_slot_ptr,
    missing_ptr,
    num_missing_ptr,
    first_key,
    slots_ptr,
    part_ptrs,
    part_words,
    host_ptr,
    host_row_words,
    SWAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid (a few). Programs take turns at each expert's blocks, and the first keeps the tables.

    A swap is in place: the thread that has read a word of the host's row also overwrites it.
    """
    pdl_wait()
    program = tl.program_id(0)
    for i in range(tl.load(num_missing_ptr)):
        expert = tl.load(missing_ptr + i)
        key = first_key + expert
        slot = tl.load(slots_ptr + expert)
        host_row = tl.load(host_row_of_ptr + key)
        host_part_ptr = host_ptr + host_row.to(tl.int64) * host_row_words
        for part in tl.static_range(len(part_ptrs)):
            num_words = part_words[part]
            cached_ptr = part_ptrs[part] + slot.to(tl.int64) * num_words
            for block in range(program, tl.cdiv(num_words, BLOCK), tl.num_programs(0)):
                offs = block * BLOCK + tl.arange(0, BLOCK)
                mask = offs < num_words
                fetched = tl.load(host_part_ptr + offs, mask)
                if SWAPS:
                    evicted = tl.load(cached_ptr + offs, mask)
                tl.store(cached_ptr + offs, fetched, mask)
                if SWAPS:
                    tl.store(host_part_ptr + offs, evicted, mask)
            host_part_ptr += num_words

        if program == 0:
            victim = tl.load(key_in_slot_ptr + slot)
            if SWAPS:
                tl.store(host_row_of_ptr + victim, host_row)
            tl.store(slot_of_ptr + victim, -1)
            tl.store(slot_of_ptr + key, slot)
            tl.store(key_in_slot_ptr + slot, key)


def move_experts(
    tables: CacheTables,
    layer_id: int,
    slots: Tensor,
    parts: tuple[Tensor, ...],
    host: Tensor,
    swaps: bool,
) -> None:
    launch(
        move_experts_kernel,
        (MOVE_PROGRAMS,),
        slot_of_ptr=tables.slot_of,
        host_row_of_ptr=tables.host_row_of,
        key_in_slot_ptr=tables.key_in_slot,
        missing_ptr=tables.missing,
        num_missing_ptr=tables.num_missing,
        first_key=layer_id * tables.slot_of.shape[1],
        slots_ptr=slots,
        part_ptrs=parts,
        part_words=tuple(part.shape[1] for part in parts),
        host_ptr=host,
        host_row_words=host.shape[1],
        SWAPS=swaps,
        BLOCK=MOVE_BLOCK_WORDS,
        num_warps=MOVE_WARPS,
    )
