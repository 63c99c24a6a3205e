"""Offsets beyond 2^31 bytes, and elements, through every kernel that takes a slot."""

import pkgutil

import pytest
import torch
from twins import BF16, RELEASE, assert_agree, packed, randn

from minidsv4.attention import BACKENDS
from minidsv4.attention.base import Context, Reads
from minidsv4.kernels.formats import COMPRESSED, INDEX, TAILED, WINDOW, Packed
from minidsv4.kernels.indexer import score
from minidsv4.kernels.paging import PageMap, lookup
from minidsv4.kernels.vectors import read, write, write_heads

pytestmark = pytest.mark.gpu
ROWS, S = 16, RELEASE


def page_at(slots):
    """One request whose only page is the pool's last."""
    table = torch.tensor([[0, 0], [slots // ROWS - 1, 0]], dtype=torch.int32, device="cuda")
    return PageMap(table, torch.ones(ROWS, dtype=torch.long, device="cuda"), ROWS)


def filled(format, width, large):
    torch.manual_seed(0)
    slots = 2 * ROWS + large * (1 << 32) // (width if format.values == "e4m3" else width // 2)
    cache, pages, position = (
        Packed.empty((slots, width), format, BF16, "cuda"),
        page_at(slots),
        torch.arange(ROWS).cuda(),
    )
    seen = lookup(position.expand(ROWS, -1), pages)
    write(randn(ROWS, 1, width, dtype=BF16), None, position, randn(32), cache, seen[0])
    return cache, pages, seen


def through_every_kernel(large):
    backends = [
        pkgutil.resolve_name(path)() for name, path in BACKENDS.items() if pytest.importorskip(name)
    ]
    for format in (WINDOW, COMPRESSED, TAILED):
        cache, _, seen = filled(format, S.head, large)
        yield read(seen, cache, BF16)
        window = (
            Reads(*filled(WINDOW, S.head, False)[::2])
            if format == COMPRESSED
            else Reads(cache, seen)
        )
        q, selected = (
            randn(ROWS, S.heads, S.head, dtype=BF16),
            Reads(cache, seen) if format == COMPRESSED else None,
        )
        yield from (backend.latent(q, window, selected, randn(S.heads)) for backend in backends)
        del cache, window, selected
    keys, pages, seen = filled(INDEX, S.index_head, large)
    queries, out = packed(randn(ROWS, S.index_heads, S.index_head), INDEX), randn(ROWS, 128)
    score(randn(ROWS, S.index_heads), queries, keys, pages, pages.request * ROWS, None, out, False)
    yield out
    del keys
    cache = torch.empty(2 * ROWS + large * (1 << 31) // 384, 2, 3, 64, dtype=BF16, device="cuda")
    cache, q = cache[: len(cache) // ROWS * ROWS], randn(ROWS, 9, 64, dtype=BF16)
    cache[-ROWS:] = randn(ROWS, 2, 3, 64)
    context = Context(cache, page_at(len(cache)), torch.arange(ROWS).cuda(), ROWS)
    write_heads(
        randn(1, 15, 64, dtype=BF16),
        context.last[:1],
        randn(32),
        1.0,
        cache,
        context.last[:1] + len(cache) - ROWS,
    )
    yield from (backend.grouped(q, context, None) for backend in backends)


def test_the_last_page_of_a_large_pool_reads_like_that_of_a_small_one():
    for actual, expected in zip(
        list(through_every_kernel(True)), list(through_every_kernel(False)), strict=True
    ):
        assert_agree(actual, expected)
