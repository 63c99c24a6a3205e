"""What the contract test of the backends is too small to reach: work lists and splits."""

import pytest
import torch
from kernel_helpers import BF16, DEVICE, F32, gpu, randn, shuffled_page_table, worst_row_error

from minidsv4.batch import BatchShape
from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.ops.kv_cache import rope_and_cache
from minidsv4.kernels.ops.linear import linear_unquantized
from minidsv4.kernels.ops.paging import lookup_slots
from minidsv4.kernels.triton import grouped_query as kernels
from minidsv4.kernels.triton import work_list

TOLERANCE = {F32: 1e-5, BF16: 8e-3}


@pytest.fixture(params=[False, True], ids=["default", "invariant"])
def both_modes(request):
    with batch_invariant_mode(request.param):
        yield


def paged_kv(spans, num_kv_heads, dtype, window=None, page_size=16, head_dim=64):
    """A span is (first position, rows) of the next request, or (None, rows) of padding.

    Every slot that no row reads holds NaN.
    """
    rows = [
        (0, 0) if start is None else (request, start + offset)
        for request, (start, count) in enumerate(spans, 1)
        for offset in range(count)
    ]
    request_indices, positions = torch.tensor(rows, device=DEVICE).T.contiguous()
    max_seq_len = int(positions.max()) + 1
    page_table = shuffled_page_table(request_indices, max_seq_len // page_size + 1, page_size)
    shape = (int(page_table.pages.max()) + 1) * page_size, 2, num_kv_heads, head_dim
    cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
    kv = PagedKV(cache, page_table, positions, BatchShape(len(rows), max_seq_len), window)
    for request, (start, count) in enumerate(spans, 1):
        if start is not None:
            slots = slots_of(kv, request, start, count)[1]
            cache[slots] = randn(len(slots), *shape[1:], dtype=dtype)
    return kv


def slots_of(kv, request, start, count):
    """The positions that a span reads, and their slots."""
    first = max(0, start + 1 - kv.window) if kv.window else 0
    positions = torch.arange(first, start + count, device=DEVICE)
    page_size = kv.page_table.page_size
    pages = kv.page_table.pages[request, positions // page_size]
    return positions, pages * page_size + positions % page_size


def exact_attention(q, kv, spans, attn_sink):
    results = []
    span_queries = q.split([count for _, count in spans])
    for request, ((start, count), span_q) in enumerate(zip(spans, span_queries, strict=True), 1):
        if start is None:
            results.append(torch.zeros_like(span_q))
            continue
        key_positions, slots = slots_of(kv, request, start, count)
        keys, values = kv.cache[slots].double().unbind(1)
        groups = span_q.double().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("rgid,kgd->girk", groups, keys) / q.shape[2] ** 0.5
        distance = torch.arange(start, start + count, device=DEVICE)[:, None] - key_positions
        scores.masked_fill_((distance < 0) | (distance >= (kv.window or 1 << 30)), -torch.inf)
        sink_scores = attn_sink.view(*scores.shape[:2], 1, 1).expand(-1, -1, count, 1)
        probs = torch.cat([scores, sink_scores], 3).softmax(3)[..., :-1]
        results.append(torch.einsum("girk,kgd->rgid", probs, values).flatten(1, 2).to(q.dtype))
    return torch.cat(results)


def check(spans, num_heads, num_kv_heads, dtype, **options):
    kv = paged_kv(spans, num_kv_heads, dtype, **options)
    head_dim = kv.cache.shape[3]
    q = (2 * randn(len(kv.positions), num_heads + 2, head_dim, dtype=dtype))[:, :num_heads]
    attn_sink = randn(num_heads) * 3
    actual = kernels.grouped_query(q, kv, attn_sink)
    assert worst_row_error(actual, exact_attention(q, kv, spans, attn_sink)) < TOLERANCE[dtype]
    # The splits end in any order, and must leave their counters ready for the next launch.
    assert torch.equal(kernels.grouped_query(q, kv, attn_sink), actual)


@pytest.mark.parametrize("dtype", [F32, gpu(BF16)])
@pytest.mark.parametrize(
    ("spans", "window"),
    [
        ([(600, 1), (5, 1), (None, 1)], None),
        ([(500, 1)], 300),
        ([(1100, 1), (0, 1), (510, 5), (0, 25), (None, 3)], None),
        ([(300, 1), (0, 9), (200, 24), (None, 3)], 70),
    ],
    ids=["rows", "rows in a wide window", "listed", "listed in a window"],
)
@pytest.mark.sample("rows", "window", "invariant")
def test_against_float64(spans, window, dtype, both_modes, monkeypatch):
    monkeypatch.setattr(kernels, "MAX_UNLISTED_ROWS", 8)
    monkeypatch.setattr(work_list, "MIN_KEYS_TO_SPLIT", 600)
    check(spans, 3, 1, dtype, window=window)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(
    "spans",
    [
        [(20_000, 1), (300, 1)],
        [(20_000, 1), (0, 500), (None, 11)],
        [(9000, 70), (4095, 9), (1023, 17), (None, 2)],
        [(37 * i % 1500, 1) for i in range(300)],
        [(0, 1100), (640, 300)],
        [(20_000, 1)],
        [(8000, 500)],
        [(0, 2048)] * 4 + [(700, 3)],
    ],
    ids=[
        "long decode",
        "long decode and chunk",
        "chunks",
        "decodes",
        "prefills",
        "one row",
        "split and whole",
        "two lists",
    ],
)
def test_at_release_shapes(spans, window, both_modes):
    check(spans, 64, 8, BF16, window=window)


@pytest.mark.gpu
@pytest.mark.parametrize(("page_size", "head_dim"), [(1, 64), (24, 64), (16, 80), (16, 128)])
def test_other_pages_and_heads(page_size, head_dim):
    for num_rows in (3, 100):
        check([(3000, 1), (2000, num_rows)], 10, 2, BF16, page_size=page_size, head_dim=head_dim)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
def test_keys_of_this_step_are_not_read_before_they_are_written(window, both_modes):
    kv = paged_kv([(300, 1), (40, 3), (0, 1)], 8, BF16, window)
    slots = lookup_slots(kv.positions[:, None], kv.page_table)[:, 0]
    x = randn(5, 2880, dtype=BF16)
    weight = randn(80 * 64, 2880, dtype=BF16) / 50
    inv_freq = randn(32)
    for _ in range(3):  # the first round compiles
        kv.cache[slots] = torch.nan
        torch.cuda._sleep(10_000_000)  # so that all three are queued, and overlap as in a graph
        qkv = linear_unquantized(x, weight).unflatten(1, (80, 64))
        q = rope_and_cache(qkv, kv.positions, inv_freq, 1.0, kv.cache, slots)
        overlapped = kernels.grouped_query(q, kv, None)
        torch.cuda.synchronize()
        assert torch.equal(overlapped, kernels.grouped_query(q, kv, None))


@pytest.mark.parametrize("seed", range(4))
def test_work_list_covers_each_row_once_and_splits_only_long_tiles(seed):
    generator = torch.Generator().manual_seed(seed)
    counts = torch.tensor([1, 1, 2, 23, 24, 25, 50])[torch.randperm(7, generator=generator)]
    starts = 4 ** torch.randint(1, 8, (7,), generator=generator)
    kv = paged_kv(list(zip(starts.tolist(), counts.tolist(), strict=True)), 8, BF16, head_dim=1)
    work = work_list.plan_work(kv, tile_rows=24, programs_per_sm=1)
    items = work.items[: int(work.num_items), :7].tolist()

    rows = []
    partials = []
    for index, item in enumerate(items):
        first_row, num_rows, request, seq_len, split, num_splits, first_partial = item
        tile = slice(first_row, first_row + num_rows)
        assert num_rows <= 24 and (kv.page_table.request_indices[tile] == request).all()
        assert seq_len == kv.positions[tile][-1] + 1
        if num_splits > 1:
            partials.append(first_partial + split)
            assert seq_len >= work_list.MIN_KEYS_TO_SPLIT
            assert num_splits == min(-(-seq_len // work_list.SPLIT_KEYS), 16)
        if split == 0:
            rows += range(tile.start, tile.stop)
            splits = [(item[0], item[4]) for item in items[index : index + num_splits]]
            assert splits == [(first_row, number) for number in range(num_splits)]
    assert partials == list(range(len(partials))) and len(partials) <= work.max_partials
    assert sorted(rows) == list(range(len(kv.positions)))
    assert sum(item[4] == 0 for item in items) == sum(-(-counts // 24))
