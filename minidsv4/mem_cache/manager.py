"""Which request holds which pages, and the prefix cache."""

from collections import Counter
from dataclasses import dataclass, field

from minidsv4.kernels.sizes import cdiv
from minidsv4.mem_cache.allocator import PageAllocator, PageKey
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.prefix import PrefixHasher
from minidsv4.mem_cache.translator import SINK, PageUpdate, Space


@dataclass(eq=False)
class Allocation:
    """One running request's share of the cache. Its page i holds positions from i · page_size."""

    prefix: PrefixHasher
    request_index: int  # its row in the page tables, and in every other table on the device
    num_cached_tokens: int  # the length of its prefix hit
    pages: dict[Space, dict[int, int]]  # from i to the pool's page, ascending
    next_page: dict[Space, int]  # the first i that has had no page yet
    num_published: int  # so many first pages have been offered to the prefix cache
    unsent: list[PageUpdate] = field(default_factory=list)  # not yet in the device's page tables


class KVCacheManager:
    """A page is cached under the hash of all tokens up to its end, in each id space on its own.

    So window pages that slid out stay until their space is needed, and whoever recomputes one
    restores it.
    """

    def __init__(self, pool: BaseSWAKVPool, max_requests: int, prefix_caching: bool) -> None:
        self.page_size = pool.page_size
        self.look_back = pool.look_back
        self.prefix_caching = prefix_caching
        self.allocators = {
            space: PageAllocator(pool.layout.num_pages[space])
            for space in Space
            if pool.buffers[space]
        }
        if pool.unified:
            self.allocators[Space.WINDOW] = self.allocators[Space.FULL]
        self.free_request_indices = list(range(max_requests, SINK, -1))

    @property
    def pages_in_use(self) -> int:
        return sum(len(allocator.ref_counts) for allocator in set(self.allocators.values()))

    @property
    def usage(self) -> float:
        """The share of pages that requests hold, in the id space where that is largest."""
        return max(len(a.ref_counts) / a.num_pages for a in self.allocators.values())

    def admit(
        self,
        prefix: PrefixHasher,
        max_hit: int,
        spare_pages: int,
        first_chunk: int,
    ) -> Allocation | None:
        """Take the longest usable prefix of up to `max_hit` tokens, and full pages for the rest.

        Refuses unless `spare_pages` more full pages remain, and window pages for the first chunk.
        """
        if not self.free_request_indices:
            return None
        hit_pages = self._longest_hit(prefix, max_hit // self.page_size)
        hit = hit_pages * self.page_size
        shared = {space: range(self._first_needed(space, hit), hit_pages) for space in Space}

        num_new = len(prefix.token_ids) - hit
        needed = {
            Space.FULL: cdiv(num_new, self.page_size) + spare_pages,
            Space.WINDOW: cdiv(min(num_new, first_chunk), self.page_size),
        }
        for space, allocator in self.allocators.items():
            # A cached page that nobody holds counts as available until this request takes it.
            cached = (allocator.page_of[self._key(space, prefix, i)] for i in shared[space])
            needed[space] += sum(page not in allocator.ref_counts for page in cached)
        if not self._can_allocate(needed):
            return None

        allocation = Allocation(
            prefix=prefix,
            request_index=self.free_request_indices.pop(),
            num_cached_tokens=hit,
            pages={space: {} for space in self.allocators},
            next_page=dict.fromkeys(self.allocators, hit_pages),
            num_published=hit_pages,
        )
        for space, allocator in self.allocators.items():
            for i in shared[space]:
                _attach(allocation, space, i, allocator.acquire_cached(self._key(space, prefix, i)))
        self._grow(allocation, Space.FULL, cdiv(len(prefix.token_ids), self.page_size))
        return allocation

    def reserve(self, allocation: Allocation, num_tokens: int) -> bool:
        """Give it pages for its first `num_tokens`: in every id space, or in none."""
        num_pages = cdiv(num_tokens, self.page_size)
        if num_pages <= min(allocation.next_page.values()):
            return True
        needed = {space: max(0, num_pages - i) for space, i in allocation.next_page.items()}
        if not self._can_allocate(needed):
            return False
        for space in self.allocators:
            self._grow(allocation, space, num_pages)
        return True

    def confirm(self, allocation: Allocation, num_tokens: int) -> None:
        """The first `num_tokens` are final: publish their pages, and free what slid out."""
        num_complete = num_tokens // self.page_size
        if self.prefix_caching and num_complete > allocation.num_published:
            for space, allocator in self.allocators.items():
                for i in range(allocation.num_published, num_complete):
                    key = self._key(space, allocation.prefix, i)
                    allocator.publish(allocation.pages[space][i], key)
            allocation.num_published = num_complete

        for space, pages in allocation.pages.items():
            first_needed = self._first_needed(space, num_tokens)
            while pages and (oldest := next(iter(pages))) < first_needed:
                self.allocators[space].release(pages.pop(oldest))

    def release(self, allocation: Allocation) -> None:
        """Pages are evicted in the order of their release.

        Every hit needs the first full pages, and a conversation's next turn the last window pages.
        """
        for space, pages in allocation.pages.items():
            in_order = reversed(pages.values()) if space == Space.FULL else pages.values()
            for page in in_order:
                self.allocators[space].release(page)
        self.free_request_indices.append(allocation.request_index)

    def _can_allocate(self, needed: dict[Space, int]) -> bool:
        totals = Counter[PageAllocator]()  # in a unified pool both spaces draw on one allocator
        for space, allocator in self.allocators.items():
            totals[allocator] += needed[space]
        return all(total <= allocator.num_available for allocator, total in totals.items())

    def _first_needed(self, space: Space, num_tokens: int) -> int:
        """The first page that the row after `num_tokens` tokens can read."""
        if space == Space.FULL:
            return 0
        return max(0, num_tokens - self.look_back) // self.page_size

    def _grow(self, allocation: Allocation, space: Space, num_pages: int) -> None:
        for i in range(allocation.next_page[space], num_pages):
            _attach(allocation, space, i, self.allocators[space].allocate())
            allocation.next_page[space] = i + 1

    def _key(self, space: Space, prefix: PrefixHasher, index: int) -> PageKey:
        return space, prefix.page_hash(index, self.page_size)

    def _is_cached(self, space: Space, prefix: PrefixHasher, index: int) -> bool:
        return self._key(space, prefix, index) in self.allocators[space].page_of

    def _longest_hit(self, prefix: PrefixHasher, max_pages: int) -> int:
        """In pages: the last boundary that has every full page before it, and its look-back."""
        if not self.prefix_caching:
            return 0
        num_pages = 0
        while num_pages < max_pages and self._is_cached(Space.FULL, prefix, num_pages):
            num_pages += 1
        while not self._has_look_back(prefix, num_pages):
            num_pages -= 1
        return num_pages

    def _has_look_back(self, prefix: PrefixHasher, num_pages: int) -> bool:
        if Space.WINDOW not in self.allocators:
            return True
        first = self._first_needed(Space.WINDOW, num_pages * self.page_size)
        return all(self._is_cached(Space.WINDOW, prefix, i) for i in range(first, num_pages))


def _attach(allocation: Allocation, space: Space, index: int, page: int) -> None:
    allocation.pages[space][index] = page
    allocation.unsent.append(PageUpdate(space, allocation.request_index, index, page))
