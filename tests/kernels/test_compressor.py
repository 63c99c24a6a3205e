"""The compressor's pooling, step by step through the ring of states, against whole groups."""

from dataclasses import replace

import pytest
import torch
from kernel_helpers import DEVICE, gpu, randn, shuffled_page_table, use_kernels, worst_row_error

from minidsv4.batch import CompressionGroups
from minidsv4.kernels.ops.compressor import pool_groups
from minidsv4.kernels.ops.paging import lookup_slots

RING_SIZE = 9
NUM_PROPOSALS = 5
MAX_POSITIONS = 1024


def with_previous_group(x, fill):
    """Of [groups, ratio, channels]: the previous group's first half, and a group's second."""
    previous = torch.cat([torch.full_like(x[:1], fill), x[:-1]])
    return torch.cat([previous.chunk(2, 2)[0], x.chunk(2, 2)[1]], 1)


def pool_whole_groups(kv_and_gate, ape, ratio, overlap):
    values, gates = kv_and_gate.double().unflatten(0, (-1, ratio)).unbind(2)
    if ape is not None:
        gates = gates + ape
    if overlap:
        values = with_previous_group(values, 0)
        gates = with_previous_group(gates, -torch.inf)
    return (gates.softmax(1) * values).sum(1).float()


def groups_of_span(positions, ratio, state_table):
    state_slots = lookup_slots(positions[:, None], state_table)[:, 0]
    # Of the rows that would keep their state in one slot, only the last does.
    is_overwritten = state_slots[:-RING_SIZE] == state_slots[RING_SIZE:]
    state_slots[:-RING_SIZE].masked_fill_(is_overwritten, 0)
    return CompressionGroups(
        ratio,
        start_positions=positions + 1 - ratio,
        entry_slots=torch.zeros_like(state_slots),
        num_visible=(positions + 1) // ratio,
        span_offsets=positions - positions[0],
        state_slots=state_slots,
    )


@pytest.mark.parametrize("kernels", [False, True], ids=["definition", "kernel"])
@pytest.mark.parametrize(
    ("ratio", "page_size", "channels", "has_ape", "step_sizes"),
    [
        (2, 16, 24, True, [3, 1, 14]),
        (2, 16, 24, False, [3, 1, 2]),
        (4, 16, 48, True, [1, 2, 2, 3, 13, 1, 2]),
        (128, 128, 16, True, [100, 27, 2, 127]),
        gpu(4, 128, 1280, True, [1, 600, 5, 1, 1]),
        gpu(128, 128, 512, True, [1, 600, 38, 1]),
    ],
)
def test_pool_groups(kernels, ratio, page_size, channels, has_ape, step_sizes):
    overlap = ratio == 4
    num_pages = MAX_POSITIONS // page_size
    request_indices = torch.ones(MAX_POSITIONS, dtype=torch.long, device=DEVICE)
    table = replace(shuffled_page_table(request_indices, num_pages, page_size), ring_size=RING_SIZE)
    states = torch.full(((num_pages + 1) * RING_SIZE, 2, channels), torch.nan, device=DEVICE)
    kv_and_gate = randn(sum(step_sizes) + NUM_PROPOSALS, 2, channels) * 3
    ape = randn(ratio, channels) if has_ape else None

    pooled_groups = []
    start = 0
    for num_kept in step_sizes:
        num_rows = 1 + NUM_PROPOSALS if num_kept == 1 else num_kept
        rows = kv_and_gate[start : start + num_rows].clone()
        rows[num_kept:] = 50  # proposals that will be rejected
        positions = torch.arange(start, start + num_rows, device=DEVICE)
        state_table = table[:num_rows]
        groups = groups_of_span(positions, ratio, state_table)
        with use_kernels(kernels):
            pooled, new_states = pool_groups(
                rows, positions, groups, states, state_table, ape, overlap
            )
        states[groups.state_slots] = new_states
        ends_group = positions[:num_kept] % ratio == ratio - 1
        pooled_groups.append(pooled[:num_kept][ends_group])
        start += num_kept

    expected = pool_whole_groups(kv_and_gate[:start], ape, ratio, overlap)
    assert worst_row_error(torch.cat(pooled_groups), expected) < 1e-5
