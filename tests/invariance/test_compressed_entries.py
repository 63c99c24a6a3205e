"""Compressed entries, and each row's selection of them, have the same bits in any steps."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from kernel_helpers import (
    DEVICE,
    gpu,
    quantized,
    randint,
    randn,
    shuffled_page_table,
    use_kernels,
)

from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops.compressor import find_groups, pool_groups
from minidsv4.kernels.ops.indexer import empty_candidates, index_scores, select_topk
from minidsv4.kernels.ops.quantization import INDEX_FORMAT, UNQUANTIZED

PAGE_SIZE = 128
RING_SIZE = 9


@pytest.fixture(autouse=True)
def invariant_kernels():
    torch.manual_seed(0)
    with batch_invariant_mode(), use_kernels():
        yield


def pool_in_steps(kv_and_gate, ape, ratio, step_sizes):
    """Every group's latent, from steps that take their sizes from the iterator."""
    length, _, channels = kv_and_gate.shape
    num_pages = length // PAGE_SIZE + 1
    request_indices = torch.ones(length, dtype=torch.long, device=DEVICE)
    table = replace(shuffled_page_table(request_indices, num_pages, PAGE_SIZE), ring_size=RING_SIZE)
    states = torch.full(((num_pages + 1) * RING_SIZE, 2, channels), torch.nan, device=DEVICE)

    latents = []
    start = 0
    while start < length:
        rows = kv_and_gate[start : start + next(step_sizes)]
        positions = torch.arange(start, start + len(rows), device=DEVICE)
        state_table = table[: len(rows)]
        groups = find_groups(positions, positions - start, positions.int(), state_table, ratio)
        pooled, new_states = pool_groups(
            rows, positions, groups, states, state_table, ape, overlap=ratio == 4
        )
        states[groups.state_slots] = new_states
        latents.append(pooled)
        start += len(rows)
    return torch.cat(latents)[ratio - 1 :: ratio]


@pytest.mark.parametrize(
    ("ratio", "channels", "length"),
    [(4, 16, 12), gpu(2, 512, 8192), gpu(2, 64, 8192), gpu(4, 1280, 8192), gpu(128, 512, 8192)],
)
def test_pooling_does_not_depend_on_where_steps_end(ratio, channels, length):
    kv_and_gate = randn(length, 2, channels) * 3
    ape = randn(ratio, channels) if ratio > 2 else None
    at_once = pool_in_steps(kv_and_gate, ape, ratio, itertools.repeat(length))

    one_by_one = pool_in_steps(kv_and_gate[:384], ape, ratio, itertools.repeat(1))
    assert torch.equal(one_by_one, at_once[: len(one_by_one)])
    sizes = [1, 2, 3, 6, *random.Random(0).sample(range(7, 700), 20)]
    assert torch.equal(pool_in_steps(kv_and_gate, ape, ratio, itertools.cycle(sizes)), at_once)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_heads", "head_dim", "topk", "format"),
    [
        (32, 128, 512, INDEX_FORMAT),
        (64, 128, 512, INDEX_FORMAT),
        (32, 128, 512, UNQUANTIZED),
        (4, 32, 24, INDEX_FORMAT),
    ],
    ids=["v4.1", "v4", "unquantized", "bundled"],
)
def test_selection_does_not_depend_on_the_other_rows(num_heads, head_dim, topk, format):
    num_rows = 8192
    max_visible = 16 * topk
    request_indices = randint(1, 4, num_rows // 64).repeat_interleave(64)
    table = shuffled_page_table(request_indices, max_visible // PAGE_SIZE, PAGE_SIZE)
    # Each key is there several times, so that scores tie.
    distinct_keys = randn(4 * topk, head_dim)
    key_ids = randint(0, len(distinct_keys), 3 * max_visible + PAGE_SIZE)
    keys = quantized(distinct_keys[key_ids], format, torch.bfloat16)
    q = quantized(randn(num_rows, num_heads, head_dim), format, torch.bfloat16)
    head_weights = randn(num_rows, num_heads)
    num_visible = randint(0, max_visible, num_rows)

    def select(rows):
        inputs = q[rows], head_weights[rows], keys, table[rows], num_visible[rows]
        scores = head_weights.new_empty(len(rows), max_visible)
        index_scores(*inputs, 1, None, scores, is_prefill=len(rows) > 512)
        scores.masked_fill_(torch.arange(max_visible, device=DEVICE) >= num_visible[rows, None], 0)

        bound = int(num_visible[rows].max())  # an eager step's is tight
        candidates = empty_candidates(num_visible[rows], topk // 2, 8)
        first = select_topk(*inputs, bound, topk, new_candidates=candidates)
        second = select_topk(*inputs, bound, topk, candidates=candidates)
        return scores, first, candidates.block_ids, second

    together = select(torch.arange(num_rows, device=DEVICE))
    for size in (1, 1, 1, 1, 7, 64, 65, 513, 3000):
        rows = torch.randperm(num_rows, device=DEVICE)[:size]
        for actual, expected in zip(select(rows), together, strict=True):
            assert torch.equal(actual, expected[rows]), f"{size} rows"
