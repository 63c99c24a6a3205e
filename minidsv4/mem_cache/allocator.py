"""The pages of one id space, or of both if they share their memory."""

from collections import OrderedDict

from minidsv4.mem_cache.prefix import PageKey
from minidsv4.mem_cache.translator import SINK


class PageAllocator:
    """Each page but the sink's is in exactly one state: free, referenced, or only cached."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, SINK, -1))
        self.ref_counts: dict[int, int] = {}  # of the pages that requests hold
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self.page_of: dict[PageKey, int] = {}  # the prefix cache
        self.keys_of: dict[int, tuple[PageKey, ...]] = {}

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.evictable)

    def allocate(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.evictable.popitem(last=False)
            for key in self.keys_of.pop(page):
                del self.page_of[key]
        assert page not in self.ref_counts
        self.ref_counts[page] = 1
        return page

    def num_evictable(self, pages: list[int]) -> int:
        return sum(map(self.evictable.__contains__, pages))

    def acquire_cached(self, pages: list[int]) -> None:
        for page in pages:
            if page in self.ref_counts:
                self.ref_counts[page] += 1
            else:
                del self.evictable[page]
                self.ref_counts[page] = 1

    def publish(self, page: int, key: PageKey) -> None:
        """Offer a written page to the prefix cache.

        If the key has a page already, that one stays. The holder of this one must not swap it for
        the other, which may lack the entries after the cut that the holder has written.
        """
        if key not in self.page_of:
            self.page_of[key] = page
            self.keys_of[page] = (*self.keys_of.get(page, ()), key)

    def release(self, *pages: int) -> None:
        """Cached pages are evicted in the order of their release."""
        for page in pages:
            ref_count = self.ref_counts.pop(page)
            if ref_count > 1:
                self.ref_counts[page] = ref_count - 1
            elif page in self.keys_of:
                self.evictable[page] = None
            else:
                self.free.append(page)
