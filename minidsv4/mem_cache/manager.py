"""Which request holds which pages, and the prefix cache."""

from dataclasses import dataclass, field

from minidsv4.kernels.sizes import cdiv
from minidsv4.mem_cache.allocator import PageAllocator
from minidsv4.mem_cache.lookup import Hit, find_hit
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.prefix import PrefixHasher
from minidsv4.mem_cache.translator import SINK, PageUpdate, Space


@dataclass(eq=False, slots=True)
class Allocation:
    """One running request's share of the cache. Its page i holds positions from i · page_size."""

    prefix: PrefixHasher
    request_index: int  # its row in the page tables, and in every other table on the device
    hit: Hit
    pages: dict[Space, dict[int, int]]  # from i to the pool's page, ascending
    next_page: dict[Space, int]  # the first i that has had no page yet
    num_published: int  # the first i that is still to be offered to the prefix cache
    unsent: list[PageUpdate] = field(default_factory=list)  # not yet in the device's page tables
    # Most decodes need no page and free none. These two lengths tell so with one comparison each.
    num_reserved_tokens: int = 0  # that have a page in every id space
    next_confirmation: int = 0  # at which a page is next complete, or slides out


class KVCacheManager:
    """A page is cached under the hash of all tokens up to its end, in each id space on its own.

    So window pages that slid out stay until their space is needed, and whoever recomputes one
    restores it.
    """

    def __init__(self, pool: BaseSWAKVPool, max_requests: int, prefix_caching: bool) -> None:
        self.pool = pool
        self.page_size = pool.page_size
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

    def find_hit(self, prefix: PrefixHasher, max_end: int) -> Hit:
        return find_hit(self.pool, self.allocators, prefix, max_end if self.prefix_caching else 0)

    def admit(
        self, prefix: PrefixHasher, hit: Hit, spare_pages: int, window_tokens: int
    ) -> Allocation | None:
        """Take the hit's pages, and full pages for the rest of the tokens.

        Refuses unless `spare_pages` more full pages remain, and window pages for `window_tokens`.
        """
        if not self.free_request_indices:
            return None
        num_pages = cdiv(len(prefix.token_ids), self.page_size)
        hit_pages = hit.end // self.page_size
        needed = {
            Space.FULL: num_pages - hit_pages + spare_pages,
            Space.WINDOW: cdiv(window_tokens, self.page_size),
        }
        for space, allocator in self.allocators.items():
            # A cached page that nobody holds counts as available until this request takes it.
            needed[space] += allocator.num_evictable(hit.pages[space])
        if not self._can_allocate(needed):
            return None

        allocation = Allocation(
            prefix=prefix,
            request_index=self.free_request_indices.pop(),
            hit=hit,
            pages={space: {} for space in self.allocators},
            next_page=dict.fromkeys(self.allocators, hit.start // self.page_size),
            num_published=hit.first_exact_page,
        )
        for space, pages in hit.pages.items():
            if pages:
                self.allocators[space].acquire_cached(pages)
                _attach(allocation, space, hit_pages - len(pages), pages)
        self._grow(allocation, Space.FULL, num_pages)
        return allocation

    def reserve(self, allocation: Allocation, num_tokens: int) -> bool:
        """Give it pages for its first `num_tokens`: in every id space, or in none."""
        if num_tokens <= allocation.num_reserved_tokens:
            return True
        num_pages = cdiv(num_tokens, self.page_size)
        needed = {space: max(0, num_pages - i) for space, i in allocation.next_page.items()}
        if not self._can_allocate(needed):
            return False
        for space in self.allocators:
            self._grow(allocation, space, num_pages)
        allocation.num_reserved_tokens = num_pages * self.page_size
        return True

    def publish(self, allocation: Allocation, num_tokens: int) -> None:
        """Any later step will find the first `num_tokens` written: offer their complete pages."""
        first = allocation.num_published
        num_complete = num_tokens // self.page_size
        if not self.prefix_caching or num_complete <= first:
            return
        prefix = allocation.prefix
        full = self.allocators[Space.FULL]
        window = self.allocators.get(Space.WINDOW)
        for i, page_hash in enumerate(prefix.page_hashes(first, num_complete), first):
            full.publish(allocation.pages[Space.FULL][i], page_hash)
            if window:
                for key in prefix.offered_window_keys(i):
                    window.publish(allocation.pages[Space.WINDOW][i], key)
        allocation.num_published = num_complete

    def confirm(self, allocation: Allocation, num_tokens: int) -> None:
        """The first `num_tokens` are final: publish their pages, and free what slid out."""
        if num_tokens < allocation.next_confirmation:
            return
        self.publish(allocation, num_tokens)
        first_needed = self.pool.first_window_page(num_tokens)
        pages = allocation.pages.get(Space.WINDOW)
        if pages:
            slid_out = [pages.pop(i) for i in range(next(iter(pages)), first_needed)]
            self.allocators[Space.WINDOW].release(*slid_out)
        next_complete = (num_tokens // self.page_size + 1) * self.page_size
        next_slide = (first_needed + 1) * self.page_size + self.pool.look_back
        allocation.next_confirmation = min(next_complete, next_slide)

    def release(self, allocation: Allocation) -> None:
        """Pages are evicted in the order of their release.

        Every hit needs the first full pages, and a conversation's next turn the last window pages.
        """
        for space, pages in allocation.pages.items():
            in_order = reversed(pages.values()) if space == Space.FULL else pages.values()
            self.allocators[space].release(*in_order)
        self.free_request_indices.append(allocation.request_index)

    def _can_allocate(self, needed: dict[Space, int]) -> bool:
        if self.pool.unified:
            return sum(needed.values()) <= self.allocators[Space.FULL].num_available
        return all(needed[space] <= a.num_available for space, a in self.allocators.items())

    def _grow(self, allocation: Allocation, space: Space, num_pages: int) -> None:
        first = allocation.next_page[space]
        if first < num_pages:
            allocate = self.allocators[space].allocate
            _attach(allocation, space, first, [allocate() for _ in range(first, num_pages)])


def _attach(allocation: Allocation, space: Space, first: int, pages: list[int]) -> None:
    allocation.pages[space].update(enumerate(pages, first))
    allocation.next_page[space] = first + len(pages)
    allocation.unsent.append(PageUpdate(space, allocation.request_index, first, tuple(pages)))
