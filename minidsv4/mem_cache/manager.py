"""Which request holds which pages, and the prefix cache."""

import hashlib
from array import array
from collections import Counter
from dataclasses import dataclass, field

from minidsv4.mem_cache.pages import PageAllocator
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.translator import Space


@dataclass(eq=False)
class Lease:
    """One running request's share of the cache."""

    line: int  # in the page tables
    hit: int  # tokens that it found cached
    pages: dict[Space, dict[int, int]]  # index in the request -> page
    published: int  # pages from its start that the prefix cache has been offered
    reserved: dict[Space, int]  # the first index that has no page yet
    unsent: list[tuple[int, int, int, int]] = field(
        default_factory=list
    )  # (space, line, index, page)


class CacheManager:
    """A page is cached under the hash of all tokens up to its end, in each id space on its own.

    So window pages that slid out stay until their space is needed, and whoever recomputes one restores it.
    """

    def __init__(self, pool: BaseSWAKVPool, requests: int, prefix_caching: bool) -> None:
        self.page_size, self.look_back = pool.page_size, pool.look_back
        self.prefix_caching = prefix_caching
        self.spaces = {
            space: PageAllocator(pool.layout.pages[space]) for space in Space if pool.buffers[space]
        }
        if pool.unified:
            self.spaces[Space.WINDOW] = self.spaces[Space.FULL]
        self.lines = list(range(requests, 0, -1))

    @property
    def pages_in_use(self) -> int:
        return sum(len(allocator.holders) for allocator in set(self.spaces.values()))

    def admit(
        self, tokens: list[int], keys: list[bytes], hit_limit: int, spare: int, chunk: int
    ) -> Lease | None:
        """A lease with the longest usable prefix and full pages for all `tokens`.

        But only if `spare` more remain, and window pages for the first `chunk` of rows.
        """
        if not self.lines:
            return None
        hit = (
            self._longest_hit(tokens, keys, hit_limit // self.page_size)
            if self.prefix_caching
            else 0
        )
        rest = len(tokens) - hit * self.page_size
        wanted = {
            Space.FULL: self._pages_for(rest) + spare,
            Space.WINDOW: self._pages_for(min(rest, chunk)),
        }
        for space, allocator in self.spaces.items():
            shared = keys[self._first_needed(space, hit * self.page_size) : hit]
            wanted[space] += sum(
                allocator.page_of[space, key] not in allocator.holders for key in shared
            )
        if not self._has(wanted):
            return None
        pages: dict[Space, dict[int, int]] = {space: {} for space in self.spaces}
        lease = Lease(
            self.lines.pop(), hit * self.page_size, pages, hit, dict.fromkeys(self.spaces, hit)
        )
        for space, allocator in self.spaces.items():
            for index in range(self._first_needed(space, lease.hit), hit):
                self._attach(lease, space, index, allocator.share((space, keys[index])))
        self._grow(lease, Space.FULL, self._pages_for(len(tokens)))
        return lease

    def reserve(self, lease: Lease, length: int) -> bool:
        """Give the lease pages for the positions below `length`: in every id space, or in none."""
        end = self._pages_for(length)
        if end <= min(lease.reserved.values()):
            return True
        if not self._has(
            {space: max(0, end - reserved) for space, reserved in lease.reserved.items()}
        ):
            return False
        for space in self.spaces:
            self._grow(lease, space, end)
        return True

    def confirm(self, lease: Lease, tokens: list[int], keys: list[bytes], length: int) -> None:
        """The positions below `length` are written for good: publish their pages, and let go what slid out."""
        complete = length // self.page_size
        if self.prefix_caching and complete > lease.published:
            self._extend_keys(tokens, keys, complete)
            for space, allocator in self.spaces.items():
                for index in range(lease.published, complete):
                    allocator.publish(lease.pages[space][index], (space, keys[index]))
            lease.published = complete
        for space, pages in lease.pages.items():
            while pages and (oldest := next(iter(pages))) < self._first_needed(space, length):
                self.spaces[space].release(pages.pop(oldest))

    def release(self, lease: Lease) -> None:
        for space, pages in lease.pages.items():
            # Any hit needs the first full pages, so they go last. The newest window pages serve the next turn.
            for page in reversed(pages.values()) if space == Space.FULL else pages.values():
                self.spaces[space].release(page)
        self.lines.append(lease.line)

    def _has(self, wanted: dict[Space, int]) -> bool:
        needs = Counter[PageAllocator]()
        for space, allocator in self.spaces.items():
            needs[allocator] += wanted[space]
        return all(count <= allocator.available for allocator, count in needs.items())

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _first_needed(self, space: Space, length: int) -> int:
        return 0 if space == Space.FULL else max(0, length - self.look_back) // self.page_size

    def _attach(self, lease: Lease, space: Space, index: int, page: int) -> None:
        lease.pages[space][index] = page
        lease.unsent.append((space, lease.line, index, page))

    def _grow(self, lease: Lease, space: Space, end: int) -> None:
        for index in range(lease.reserved[space], end):
            self._attach(lease, space, index, self.spaces[space].allocate())
            lease.reserved[space] = index + 1

    def _extend_keys(self, tokens: list[int], keys: list[bytes], pages: int) -> None:
        for start in range(len(keys) * self.page_size, pages * self.page_size, self.page_size):
            content = array("i", tokens[start : start + self.page_size]).tobytes()
            keys.append(hashlib.sha256((keys[-1] if keys else b"") + content).digest())

    def _longest_hit(self, tokens: list[int], keys: list[bytes], limit: int) -> int:
        """In pages: the last boundary that has every full page before it, and its look-back."""
        cached = self.spaces[Space.FULL].page_of
        end = 0
        while end < limit:
            self._extend_keys(tokens, keys, end + 1)
            if (Space.FULL, keys[end]) not in cached:
                break
            end += 1
        if window := self.spaces.get(Space.WINDOW):
            while not all(
                (Space.WINDOW, key) in window.page_of
                for key in keys[self._first_needed(Space.WINDOW, end * self.page_size) : end]
            ):
                end -= 1
        return end
