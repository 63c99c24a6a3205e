"""The compressor's pooling: a group of positions is averaged under a softmax of their gates.

A position's *state* is its group's average so far, and the log-sum-exp of the gates so far. That
pools like one more value and gate, as in an online softmax. So a step that starts inside a group
needs only the state before its first row, and none of the group's earlier inputs.

Which position that will be is not known when states are written. If a step runs positions 20 to 25
and all its proposals are rejected, the next starts at 21 and needs the state of 20. So each window
page keeps the states of its latest positions in a ring, which has room for a whole draft block.
"""

import torch
from torch import Tensor

from minidsv4.batch import CompressionGroups
from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.paging import PageTable, lookup_slots

MASKED_GATE = -1e30  # finite, so that a group of nothing but masked items gives zeros and no NaN


@custom_op
def find_groups(
    positions: Tensor,
    span_offsets: Tensor,
    full_write_slots: Tensor,
    state_table: PageTable,
    ratio: int,
) -> CompressionGroups:
    """Where each row stands among the groups of `ratio` positions. Slot 0 is the sink."""
    state_slots = lookup_slots(positions[:, None], state_table, missing=0)[:, 0]
    # Rows of one page that lie a ring apart share a slot, and a scatter to equal indices has no
    # order. So the earlier row writes to the sink.
    ring_size = state_table.ring_size
    is_overwritten = state_slots[:-ring_size] == state_slots[ring_size:]
    state_slots[:-ring_size].masked_fill_(is_overwritten, 0)

    seq_lens = positions + 1  # each row's context, itself included
    return CompressionGroups(
        ratio=ratio,
        start_positions=seq_lens - ratio,
        entry_slots=(full_write_slots // ratio).masked_fill_(seq_lens % ratio > 0, 0),
        num_visible=seq_lens // ratio,
        span_offsets=span_offsets,
        state_slots=state_slots.long(),  # or each layer's scatter would convert them
    )


def _pool(items: Tensor) -> Tensor:
    """From values and gates [rows, items, 2, channels] to their state [rows, 2, channels]."""
    values, gates = items.unbind(2)
    return torch.stack([(gates.softmax(1) * values).sum(1), gates.logsumexp(1)], 1)


@custom_op
def pool_groups(
    kv_and_gate: Tensor,
    positions: Tensor,
    groups: CompressionGroups,
    states: Tensor,
    state_table: PageTable,
    ape: Tensor | None = None,
    overlap: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each row's pooled group [rows, width], and its state [rows, 2, channels].

    The first is defined only for a row that ends a group, the second only for a row with a state
    slot. All is in float32.

    kv_and_gate: [rows, 2, channels].
    states: [slots, 2, channels], as earlier steps left them; `state_table` finds them by position.
    ape: [ratio, channels], added to the gates by the position within the group.
    overlap: if set, width is channels / 2, and a group pools the second half of its own channels
        with the first half of those of the group before it.
    """
    ratio = groups.ratio
    device = kv_and_gate.device
    rows = torch.arange(len(kv_and_gate), device=device)
    steps_back = torch.arange(min(ratio, len(rows)), device=device)
    masked_item = kv_and_gate.new_zeros(2, 1)  # a value and a gate
    masked_item[1].fill_(MASKED_GATE)
    if ape is not None:
        kv, gate = kv_and_gate.unbind(1)
        kv_and_gate = torch.stack([kv, gate + ape[positions % ratio]], 1)

    def state_at(shift: int) -> Tensor:
        """The state of the position that lies `shift` before each row's."""
        position = positions - shift
        earlier_in_group = position % ratio
        earlier_in_step = groups.span_offsets - shift  # negative if the step starts after it

        in_step = steps_back <= torch.minimum(earlier_in_group, earlier_in_step)[:, None]
        items = kv_and_gate[(rows[:, None] - shift - steps_back).clamp(min=0)]
        items = items.where(in_step[..., None, None], masked_item)

        last_before_step = torch.minimum(position, position - earlier_in_step - 1)
        began_before_step = earlier_in_step < earlier_in_group
        slots = lookup_slots(last_before_step.where(began_before_step, -1)[:, None], state_table)
        carried = states[slots.clamp(min=0)].where(slots[..., None, None] >= 0, masked_item)
        return _pool(torch.cat([items, carried], 1))

    state = state_at(shift=0)
    if not overlap:
        return state[:, 0], state
    first_half, _ = state_at(shift=ratio).chunk(2, 2)
    _, second_half = state.chunk(2, 2)
    return _pool(torch.stack([first_half, second_half], 1))[:, 0], state
