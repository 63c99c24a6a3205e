"""Offsets beyond 2^31 bytes, and elements, through every kernel that takes a slot."""

import pytest
import torch
from kernel_helpers import BF16, DEVICE, RELEASE, assert_agree, load_backend, randn

from minidsv4.batch import BatchShape
from minidsv4.kernels.ops.attention import PagedKV, SparseKV, merge_splits
from minidsv4.kernels.ops.indexer import index_scores
from minidsv4.kernels.ops.kv_cache import gather_entries, rope_and_cache, write_entries
from minidsv4.kernels.ops.paging import PageTable, lookup_slots
from minidsv4.kernels.ops.quantization import (
    COMPRESSED_FORMAT,
    INDEX_FORMAT,
    V4_KV_FORMAT,
    WINDOW_FORMAT,
    QuantizedTensor,
    quantize,
)

pytestmark = pytest.mark.gpu

ROWS = 16  # also the page size
LARGE_POOL_BYTES = 1 << 32


def last_page_table(num_slots):
    """One request, whose only page is the pool's last."""
    pages = torch.tensor([[0, 0], [num_slots // ROWS - 1, 0]], dtype=torch.int32, device=DEVICE)
    return PageTable(pages, torch.ones(ROWS, dtype=torch.long, device=DEVICE), ROWS)


def filled_last_page(format, width, extra_bytes):
    """A pool of two pages and `extra_bytes`, with the slots of its last page for each row."""
    entry_bytes = width if format.values == "e4m3" else width // 2
    num_slots = 2 * ROWS + extra_bytes // entry_bytes
    cache = QuantizedTensor.empty((num_slots, width), format, BF16, DEVICE)
    positions = torch.arange(ROWS, device=DEVICE)
    slots = lookup_slots(positions.expand(ROWS, -1), last_page_table(num_slots))
    write_entries(randn(ROWS, width, dtype=BF16), None, positions, randn(32), cache, slots[0])
    return SparseKV(cache, slots)


def assert_pool_size_does_not_matter(results_with):
    runs = []
    for extra_bytes in (LARGE_POOL_BYTES, 0):
        torch.manual_seed(0)
        runs.append(results_with(extra_bytes))
    for actual, expected in zip(*runs, strict=True):
        assert_agree(actual, expected)


@pytest.mark.parametrize("name", ["torch", "triton", "flashinfer"])
@pytest.mark.parametrize(
    "format", [WINDOW_FORMAT, COMPRESSED_FORMAT, V4_KV_FORMAT], ids=["window", "compressed", "v4"]
)
def test_sparse_mla(name, format):
    def results_with(extra_bytes):
        kv = filled_last_page(format, RELEASE.head_dim, extra_bytes)
        window = kv
        selected = None
        if format == COMPRESSED_FORMAT:
            window = filled_last_page(WINDOW_FORMAT, RELEASE.head_dim, extra_bytes=0)
            selected = kv
        q = randn(ROWS, RELEASE.heads, RELEASE.head_dim, dtype=BF16)
        splits = load_backend(name).sparse_mla(q, window, selected, randn(RELEASE.heads))
        return [gather_entries(kv.slots, kv.cache, BF16), merge_splits(splits)]

    assert_pool_size_does_not_matter(results_with)


def test_index_scores():
    def results_with(extra_bytes):
        keys = filled_last_page(INDEX_FORMAT, RELEASE.index_head_dim, extra_bytes).cache
        q = quantize(randn(ROWS, RELEASE.index_heads, RELEASE.index_head_dim), INDEX_FORMAT)
        head_weights = randn(ROWS, RELEASE.index_heads)
        page_table = last_page_table(len(keys.data))
        counts = torch.full((ROWS,), ROWS, device=DEVICE)
        scores = randn(ROWS, 128)
        index_scores(q, head_weights, keys, page_table, counts, 1, None, scores, is_prefill=False)
        return [scores]

    assert_pool_size_does_not_matter(results_with)


@pytest.mark.parametrize("name", ["torch", "triton", "flashinfer"])
def test_grouped_query(name):
    def results_with(extra_bytes):
        page_bytes = ROWS * 2 * 3 * 64 * BF16.itemsize
        num_slots = (2 + extra_bytes // page_bytes) * ROWS
        cache = torch.empty(num_slots, 2, 3, 64, dtype=BF16, device=DEVICE)
        cache[-ROWS:] = randn(ROWS, 2, 3, 64)
        positions = torch.arange(ROWS, device=DEVICE)
        first_slot = positions[:1] + num_slots - ROWS
        qkv = randn(1, 9 + 2 * 3, 64, dtype=BF16)
        rope_and_cache(qkv, positions[:1], randn(32), 1.0, cache, first_slot)
        kv = PagedKV(cache, last_page_table(num_slots), positions, BatchShape(ROWS, ROWS))
        return [load_backend(name).grouped_query(randn(ROWS, 9, 64, dtype=BF16), kv, None)]

    assert_pool_size_does_not_matter(results_with)
