"""The expert cache's policy, and the copies that follow from it. No step of it needs the host.

Time is counted in *ticks*, one for each layer, so a step takes as many ticks as there are layers.
Tables over all experts are [layers, experts], and an expert's *key* is its index in a flat one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op

MAX_AGE = 1 << 20  # in steps; older experts count as equally old


@dataclass(frozen=True)
class CacheTables:
    """On the device. Every slot always holds an expert."""

    slot_of: Tensor  # int32 [layers, experts]; -1 if it is not cached
    host_row_of: Tensor  # int32 [layers, experts]; with swapping, valid only if it is not cached
    key_in_slot: Tensor  # int32 [slots]
    last_needed: Tensor  # int64 [layers, experts] the tick at which any row last chose it
    last_decoded: Tensor  # int64 [layers, experts] the same for decode rows alone
    clock: Tensor  # int64 [1] the latest tick
    totals: Tensor  # int64 [2] hits and misses
    # From `assign_slots` to `move_experts`: the layer's experts that are missing.
    missing: Tensor  # int32 [experts]
    num_missing: Tensor  # int32 [1]

    @property
    def is_cuda(self) -> bool:
        return self.clock.is_cuda


@custom_op
def assign_slots(
    tables: CacheTables,
    layer_id: int,
    slots: Tensor,
    request_indices: Tensor,
    local_ids: Tensor | None,
    num_decode_rows: Tensor | None,
) -> None:
    """Choose a slot for each expert that the rows need, and list those that are missing.

    slots: int32 [the layer's experts], the result. An expert that only padding rows chose is not
        needed, and gets an arbitrary slot.
    request_indices: int64 [rows], 0 for padding, which comes last
    local_ids: int32 [rows, topk] as in `Routes`. None stands for all experts, and for a call
        that runs ahead, while the layer before still reads its slots.
    num_decode_rows: int64 [1], so many of the first rows are decodes; None if all are

    The victims are the experts that no decode has chosen for the most steps. So what only a
    prefill needed goes first, and a prefill reuses a few slots over and over. Of equally old ones,
    those whose layer runs again last go first: plain LRU would evict the next layer's, and never
    hit once a step needs more experts than there are slots.
    """
    num_layers, max_experts = tables.slot_of.shape
    num_experts = len(slots)
    tables.clock.add_((layer_id - tables.clock - 1) % num_layers + 1)
    now = int(tables.clock)

    is_real = request_indices != 0
    if local_ids is None:
        if is_real[0]:
            tables.last_needed[layer_id, :num_experts] = now
    else:
        is_wanted = is_real[:, None] & (local_ids >= 0) & (local_ids < num_experts)
        tables.last_needed[layer_id, local_ids[is_wanted]] = now
        decodes = slice(None if num_decode_rows is None else int(num_decode_rows))
        tables.last_decoded[layer_id, local_ids[decodes][is_wanted[decodes]]] = now

    is_needed = tables.last_needed[layer_id, :num_experts] == now
    cached_slots = tables.slot_of[layer_id, :num_experts]
    (missing,) = torch.where(is_needed & (cached_slots < 0))

    keys = tables.key_in_slot
    age = ((now - tables.last_decoded.flatten()[keys]) // num_layers).clamp(max=MAX_AGE)
    ticks_until_layer = (keys // max_experts - layer_id - 1) % num_layers
    first_tick_in_use = now - 1 if local_ids is None else now
    is_in_use = tables.last_needed.flatten()[keys] >= first_tick_in_use
    priority = torch.where(is_in_use, -1, age * num_layers + ticks_until_layer)
    victims = priority.sort(descending=True, stable=True).indices[: len(missing)]
    assert not is_in_use[victims].any(), "the cache must have room for all experts in use"

    arbitrary_slots = torch.arange(num_experts, device=slots.device)
    slots.copy_(torch.where(cached_slots < 0, arbitrary_slots, cached_slots))
    slots[missing] = victims.int()
    tables.missing[: len(missing)] = missing
    tables.num_missing.fill_(len(missing))
    tables.totals[0] += is_needed.sum() - len(missing)
    tables.totals[1] += len(missing)


@custom_op
def move_experts(
    tables: CacheTables,
    layer_id: int,
    slots: Tensor,
    parts: tuple[Tensor, ...],
    host: Tensor,
    swaps: bool,
) -> None:
    """Copy the experts that `assign_slots` found missing into their slots, and enter them there.

    parts: each int32 [slots, words], one of the tensors that make up the cached experts
    host: int32 [host rows, all parts' words], an expert in each row; pinned, if a GPU reads it
    swaps: whether each victim takes the host row of the expert that replaces it

    One kernel changes both the weights and their tables, so an interrupted step leaves them right.
    """
    max_experts = tables.slot_of.shape[1]
    slot_of = tables.slot_of.view(-1)
    host_row_of = tables.host_row_of.view(-1)
    for expert in tables.missing[: int(tables.num_missing)].tolist():
        key = layer_id * max_experts + expert
        slot = int(slots[expert])
        victim = int(tables.key_in_slot[slot])
        host_parts = host[int(host_row_of[key])].split([part.shape[1] for part in parts])
        for part, host_part in zip(parts, host_parts, strict=True):
            evicted = part[slot].clone()
            part[slot] = host_part
            if swaps:
                host_part.copy_(evicted)
        if swaps:
            host_row_of[victim] = host_row_of[key]
        slot_of[victim] = -1
        slot_of[key] = slot
        tables.key_in_slot[slot] = key
