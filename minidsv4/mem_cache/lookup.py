"""How much of a request's prefix the cache can spare it."""

import itertools
from dataclasses import dataclass

from minidsv4.mem_cache.allocator import PageAllocator
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.prefix import PAGES_AT_ONCE, PrefixHasher
from minidsv4.mem_cache.translator import Space


@dataclass(frozen=True)
class Hit:
    """Cached pages up to a page boundary. It holds until the next page is allocated.

    If the window pages before that boundary are gone, the rows from `start` to `end` *rebuild*
    them. Those rows read the shared full pages and write only window pages of their own.
    """

    start: int  # the first position to run
    end: int  # the first position whose full entries the request writes itself
    pages: dict[Space, list[int]]  # in each space, the last ones before `end`
    # The first page of which the request will compute exact window entries. A rebuild's first rows
    # lack their windows, so the pages before this one must never be published.
    first_exact_page: int


def find_hit(
    pool: BaseSWAKVPool, allocators: dict[Space, PageAllocator], prefix: PrefixHasher, max_end: int
) -> Hit:
    """The hit that leaves the fewest rows to run, among those that end by `max_end`."""
    page_size = pool.page_size
    full_pages = _cached_full_pages(allocators[Space.FULL], prefix, max_end // page_size)
    if Space.WINDOW not in allocators:
        end = len(full_pages) * page_size
        return Hit(end, end, {Space.FULL: full_pages}, len(full_pages))

    # The layers after the cut need no rebuild if the hit ends by the replay start.
    before_replay = full_pages[: prefix.replay_start // page_size]
    rebuild = max(
        _rebuilding_hit(pool, before_replay, pool.front_window_depth),
        _rebuilding_hit(pool, full_pages, pool.window_depth),
        key=lambda hit: hit.start,
    )
    # This finds the empty hit at the latest, unless the rebuild starts later than that.
    for num_pages in range(len(full_pages), rebuild.start // page_size - 1, -1):
        end = num_pages * page_size
        window_pages = _cached_look_back(pool, allocators[Space.WINDOW], prefix, end)
        if window_pages is not None:
            pages = {Space.FULL: full_pages[:num_pages], Space.WINDOW: window_pages}
            return Hit(end, end, pages, num_pages)
    return rebuild


def _cached_full_pages(allocator: PageAllocator, prefix: PrefixHasher, max_pages: int) -> list[int]:
    """The first pages, up to the first that is not cached. A miss hashes little of its prompt."""
    pages: list[int] = []
    for start in range(0, max_pages, PAGES_AT_ONCE):
        stop = min(start + PAGES_AT_ONCE, max_pages)
        keys = itertools.takewhile(allocator.page_of.__contains__, prefix.page_hashes(start, stop))
        pages += map(allocator.page_of.__getitem__, keys)
        if len(pages) < stop:
            break
    return pages


def _cached_look_back(
    pool: BaseSWAKVPool, allocator: PageAllocator, prefix: PrefixHasher, position: int
) -> list[int] | None:
    """The window pages that the row at this page boundary reads, if all are cached."""
    pages = []
    for index in range(pool.first_window_page(position), position // pool.page_size):
        page = allocator.page_of.get(prefix.window_key(index))
        if page is None:
            return None
        pages.append(page)
    return pages


def _rebuilding_hit(pool: BaseSWAKVPool, full_pages: list[int], depth: int) -> Hit:
    """Starts early enough that the look-back of its end is exact in `depth` window layers.

    The first of those layers gets exact inputs at every row, since full entries come from the
    cache. Each one spoils its outputs for `look_back - 1` more rows, whose windows are incomplete.
    """
    page_size = pool.page_size
    end = len(full_pages) * page_size
    first_exact_page = pool.first_window_page(end)
    first_needed = first_exact_page * page_size - (depth - 1) * (pool.look_back - 1)
    start = max(0, first_needed) // page_size * page_size
    return Hit(start, end, {Space.FULL: full_pages, Space.WINDOW: []}, first_exact_page)
