from dataclasses import replace
from unittest import mock

import pytest
import torch
from kernel_helpers import (
    DEVICE,
    RELEASE,
    TINY,
    assert_agree,
    both_sizes,
    gpu,
    overall_error,
    poison,
    quantized,
    randint,
    randn,
    run_both,
    shuffled_page_table,
    use_kernels,
)

from minidsv4.kernels import cuda
from minidsv4.kernels.ops import indexer
from minidsv4.kernels.ops.indexer import (
    Candidates,
    block_scores,
    empty_candidates,
    index_scores,
    select_topk,
    topk_entries,
)
from minidsv4.kernels.ops.quantization import INDEX_FORMAT, UNQUANTIZED
from minidsv4.kernels.sizes import cdiv

PAGE_SIZE = 8


@pytest.fixture(params=["fastest", gpu("triton")])
def each_kernel(request, monkeypatch):
    """On Hopper the CUDA kernels would hide the Triton ones."""
    if request.param == "triton":
        monkeypatch.setattr(cuda.index_scores, "supports", lambda q, keys: False)
        monkeypatch.setattr(cuda.topk_entries, "supports", lambda scores: False)


def indexer_inputs(sizes, requests, max_entries, format=INDEX_FORMAT):
    """q, the head weights, the keys and their page table. The sink holds NaN."""
    request_indices = torch.tensor(requests, device=DEVICE)
    page_table = shuffled_page_table(request_indices, cdiv(max_entries, PAGE_SIZE), PAGE_SIZE)
    num_slots = (int(page_table.pages.max()) + 1) * PAGE_SIZE
    keys = quantized(randn(num_slots, sizes.index_head_dim), format, sizes.dtype)
    poison(keys, slice(PAGE_SIZE))
    q = quantized(
        randn(len(requests), sizes.index_heads, sizes.index_head_dim), format, sizes.dtype
    )
    return q, randn(len(requests), sizes.index_heads), keys, page_table


@pytest.mark.usefixtures("each_kernel")
@both_sizes
@pytest.mark.parametrize("format", [INDEX_FORMAT, UNQUANTIZED], ids=["fp4", "unquantized"])
@pytest.mark.parametrize("case", ["decode", "prefill", "candidates"])
def test_index_scores(sizes, format, case):
    inputs = indexer_inputs(sizes, [2, 1, 1, 1, 1, 1, 3, 3, 0], 200, format)
    counts = randint(1, 200, 9)
    candidates = None
    if case == "candidates":
        counts = randint(1, 80, 9)
        block_ids = randn(9, 50).argsort(1)[:, :20].sort().values.int()
        candidates = Candidates(block_ids, 4, counts)

    def defined_scores(scores):
        index_scores(*inputs, counts, 1, candidates, scores, is_prefill=case == "prefill")
        return scores.masked_fill(torch.arange(256, device=DEVICE) >= counts[:, None], 0)

    assert_agree(*run_both(defined_scores, lambda: randn(9, 256)))


def scores_of(inputs, counts, rows, is_prefill):
    q, head_weights, keys, page_table = inputs
    scores = torch.full((len(counts[rows]), 4096), torch.nan, device=DEVICE)
    context = keys, page_table[rows], counts[rows]
    index_scores(q[rows], head_weights[rows], *context, 1, None, scores, is_prefill)
    return scores.masked_fill(torch.arange(4096, device=DEVICE) >= counts[rows, None], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [32, 64])
def test_scores_of_a_ragged_step_do_not_depend_on_the_other_rows(num_heads):
    requests = [1, 2, 3] * 7 + [4] * 2500 + [2] * 5 + [1] * 77
    inputs = indexer_inputs(replace(RELEASE, index_heads=num_heads), requests, 4096)
    counts = randint(0, 300, len(requests))
    counts[::50] = 4096

    together, expected = run_both(scores_of, inputs, counts, slice(None), True)
    assert overall_error(together, expected) < 1e-6
    if cuda.index_scores.supports(inputs[0], inputs[2]):
        for rows in (slice(0, 1), slice(50, 51), slice(17, 60), slice(1001, None)):
            for is_prefill in (False, True):
                assert torch.equal(scores_of(inputs, counts, rows, is_prefill), together[rows])


def topk_of(scores, counts, k):
    out = torch.full((len(scores), k), -7, dtype=torch.int32, device=DEVICE)
    topk_entries(scores, counts, None, out)
    return out


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(
    ("num_columns", "k"),
    [
        (256, 6),
        gpu(1024, 512),
        gpu(6160, 512),
        gpu(70016, 512),
        gpu(1 << 20, 512),
        gpu(20000, 2048),
    ],
)
def test_topk_entries_are_valid_and_stable_under_ties(num_columns, k):
    scores = randn(11, num_columns)
    scores[1] = 0
    scores[2] = -torch.inf
    scores[3] = (scores[3] * 2).round()
    scores[4] = scores[4].clamp(max=0) * (scores[5] > 0)  # zeros of both signs
    scores[5] = scores[5].sort().values
    scores[8, num_columns // 3 :] = torch.nan
    scores[9] = 1 + (scores[9] * 8).round() * 2**-23  # only the last bits differ
    scores[10, -5:] = 9  # on both sides of the count
    short_counts = [0, k - 1, num_columns // 3, num_columns - 1, num_columns - 3]
    counts = torch.tensor([num_columns] * 6 + short_counts, device=DEVICE)

    actual, expected = run_both(topk_of, scores, counts, k)
    assert torch.equal(actual, expected)
    assert actual[1].tolist() == actual[2].tolist() == list(range(k))
    with use_kernels():
        assert torch.equal(topk_of(scores[3:4], counts[3:4], k), actual[3:4])
        if DEVICE == "cuda":  # with many rows, the CUDA kernel cuts them into other groups
            many = topk_of(scores.repeat(7, 1), counts.repeat(7), k)
            assert torch.equal(many, actual.repeat(7, 1))


def test_block_scores():
    counts = torch.tensor([1, 4, 5, 1100], device=DEVICE)
    actual, expected = run_both(block_scores, randn(4, 1152), counts, 4)
    for row, num_blocks in enumerate([1, 1, 2, 275]):
        assert torch.equal(actual[row, :num_blocks], expected[row, :num_blocks])


@pytest.mark.parametrize(
    ("sizes", "max_visible", "k", "max_blocks", "block_size"),
    [(TINY, 90, 6, 4, 4), (TINY, 40, 24, 2, 4), gpu(RELEASE, 30000, 512, 2048, 8)],
)
@pytest.mark.sample("sizes1")
def test_selection_is_the_same_in_any_chunks_of_rows(sizes, max_visible, k, max_blocks, block_size):
    q, head_weights, keys, page_table = indexer_inputs(sizes, [1] * 11 + [2] * 9, max_visible)
    head_weights = (head_weights * 4).round()  # so that every sum is exact
    num_visible = randint(0, max_visible, 20)
    # Around the counts from which a row needs scores.
    max_candidates = max_blocks * block_size
    num_visible[:4] = torch.tensor([k, k + 1, max_candidates, max_candidates + 1])

    def select_twice(max_scores):
        candidates = empty_candidates(num_visible, max_blocks, block_size)
        context = keys, page_table, num_visible, max_visible, k
        with mock.patch.object(indexer, "MAX_SCORES", max_scores):
            first = select_topk(q, head_weights, *context, new_candidates=candidates)
            second = select_topk(q, -head_weights, *context, candidates=candidates)
        return torch.cat([first, candidates.block_ids, second], 1)

    with use_kernels():
        actual = select_twice(max_scores=1)
    with use_kernels(False):
        expected = select_twice(indexer.MAX_SCORES)
    assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_temporary_memory_stays_flat_as_the_context_grows():
    peaks = []
    for max_visible in (1 << 15, 1 << 18):
        inputs = indexer_inputs(RELEASE, [1] * 4096, max_visible)
        num_visible = randint(max_visible - 9, max_visible, 4096)
        candidates = empty_candidates(num_visible, 2048, 8)
        # Requested bytes leave out the allocator's rounding.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        select_topk(*inputs, num_visible, max_visible, 512, new_candidates=candidates)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert peaks[1] <= peaks[0]
