"""The compressor's pooling, step by step through the ring of states, against whole groups."""

from dataclasses import replace

import pytest
import torch
from kernel_helpers import (
    DEVICE,
    gpu,
    randn,
    run_both,
    shuffled_page_table,
    use_kernels,
    worst_row_error,
)

from minidsv4.kernels.ops.compressor import find_groups, pool_groups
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


@pytest.mark.parametrize("ratio", [1, 4])
@pytest.mark.parametrize("num_rows", [1, 150])
def test_find_groups(ratio, num_rows):
    """Two spans, of which the second runs past its pages, and then padding."""
    rows = torch.arange(num_rows, device=DEVICE)
    request_indices = torch.where(rows < 40, 2, 1) * (rows < 140)
    positions = torch.where(rows < 40, rows + 3, rows - 10) * (rows < 140)
    table = replace(shuffled_page_table(request_indices, 6, page_size=16), ring_size=RING_SIZE)
    slots = lookup_slots(positions[:, None], replace(table, ring_size=0), missing=0)[:, 0]
    actual, expected = run_both(find_groups, positions, rows, slots, table, ratio)
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)
    kept = actual.state_slots[actual.state_slots > 0]
    assert len(kept) == len(kept.unique())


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
@pytest.mark.sample("2-16-24", "4-16-48", "definition")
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
        with use_kernels(kernels):
            groups = find_groups(positions, positions - start, positions.int(), state_table, ratio)
            pooled, new_states = pool_groups(
                rows, positions, groups, states, state_table, ape, overlap
            )
        states[groups.state_slots] = new_states
        ends_group = positions[:num_kept] % ratio == ratio - 1
        pooled_groups.append(pooled[:num_kept][ends_group])
        start += num_kept

    expected = pool_whole_groups(kv_and_gate[:start], ape, ratio, overlap)
    assert worst_row_error(torch.cat(pooled_groups), expected) < 1e-5
