from unittest import mock

import pytest
import torch
from twins import (
    DEVICE,
    RELEASE,
    TINY,
    assert_agree,
    both,
    both_sizes,
    gpu,
    kernels,
    packed,
    poison,
    randint,
    randn,
    shuffled_pages,
)

from minidsv4.kernels import indexer
from minidsv4.kernels.formats import INDEX, PLAIN
from minidsv4.kernels.indexer import Candidates, best, block_scores, score, select

PAGE = 8


def inputs(s, request, longest, format=INDEX):
    pages = shuffled_pages(torch.tensor(request, device=DEVICE), -(-longest // PAGE), PAGE)
    keys = packed(randn((int(pages.table.max()) + 1) * PAGE, s.index_head), format, s.dtype)
    poison(keys, slice(PAGE))
    queries = packed(randn(len(request), s.index_heads, s.index_head), format, s.dtype)
    return randn(len(request), s.index_heads), queries, keys, pages


@both_sizes
@pytest.mark.parametrize("format", [INDEX, PLAIN], ids=["rounded", "plain"])
@pytest.mark.parametrize("way", ["rows", "runs", "candidates"])
def test_score(s, format, way):
    arguments, count = inputs(s, [2, 1, 1, 1, 1, 1, 3, 3, 0], 200, format), randint(1, 200, 9)
    among = None
    if way == "candidates":
        count, blocks = randint(1, 80, 9), randn(9, 50).argsort(1)[:, :20].sort().values.int()
        among = Candidates(blocks, 4, count)

    def scored(out):
        score(*arguments, count, among, out, way == "runs")
        return out.masked_fill(torch.arange(256, device=DEVICE) >= count[:, None], 0)

    assert_agree(*both(scored, lambda: randn(9, 256)))


def chosen(scores, count, most):
    out = torch.full((len(scores), most), -7, dtype=torch.int32, device=DEVICE)
    best(scores, count, None, out)
    return out


@pytest.mark.parametrize(
    ("width", "most"), [(256, 6), gpu(1024, 512), gpu(70016, 512), gpu(20000, 2048)]
)
def test_best_is_valid_and_stable_under_ties(width, most):
    scores = randn(9, width)
    scores[1], scores[2], scores[3] = 0, -torch.inf, (scores[3] * 2).round()
    scores[4], scores[5] = scores[4].clamp(max=0) * (scores[5] > 0), scores[5].sort().values
    count = torch.tensor([width] * 6 + [0, most - 1, width // 3], device=DEVICE)
    scores[8, width // 3 :] = torch.nan
    actual, expected = both(chosen, scores, count, most)
    assert torch.equal(actual, expected)
    assert actual[1].tolist() == actual[2].tolist() == list(range(most))
    with kernels():
        assert torch.equal(chosen(scores[3:4], count[3:4], most), actual[3:4])


def test_block_scores():
    count = torch.tensor([1, 4, 5, 1100], device=DEVICE)
    actual, expected = both(block_scores, randn(4, 1152), count, 4)
    for row, blocks in enumerate([1, 1, 2, 275]):
        assert torch.equal(actual[row, :blocks], expected[row, :blocks])


@pytest.mark.parametrize(
    ("s", "longest", "most", "forms"), [(TINY, 90, 6, (4, 4)), gpu(RELEASE, 30000, 512, (2048, 8))]
)
def test_selection_is_the_same_in_any_slices_of_rows(s, longest, most, forms):
    weights, *rest = inputs(s, [1] * 11 + [2] * 9, longest)
    weights, visible = (weights * 4).round(), randint(0, longest, 20)  # so that every sum is exact

    def selected(workspace):
        with mock.patch.object(indexer, "WORKSPACE", workspace):
            first, candidates = select(weights, *rest, visible, longest, most, None, forms)
            second, _ = select(-weights, *rest, visible, longest, most, candidates, None)
        return torch.cat([first, candidates.blocks, second], 1)

    actual, expected = both(selected, iter([1, indexer.WORKSPACE]).__next__)
    assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_temporary_memory_stays_flat_as_the_context_grows():
    peaks = []
    for longest in (1 << 15, 1 << 18):
        arguments, visible = (
            inputs(RELEASE, [1] * 4096, longest),
            randint(longest - 9, longest, 4096),
        )
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()[
            "requested_bytes.all.current"
        ]  # without the allocator's own rounding
        select(*arguments, visible, longest, 512, None, (2048, 8))
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert peaks[1] <= peaks[0]
