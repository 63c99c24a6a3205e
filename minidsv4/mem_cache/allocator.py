"""The pages of one id space, or of both if they share their memory."""

from collections import OrderedDict

from minidsv4.mem_cache.translator import SINK, Space

PageKey = tuple[Space, bytes]  # with the hash of all tokens up to the page's end


class PageAllocator:
    """Each page but the sink's is in exactly one state: free, referenced, or only cached."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.free = list(range(num_pages, SINK, -1))
        self.ref_counts: dict[int, int] = {}  # of the pages that requests hold
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self.page_of: dict[PageKey, int] = {}  # the prefix cache
        self.key_of: dict[int, PageKey] = {}

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.evictable)

    def allocate(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.evictable.popitem(last=False)
            del self.page_of[self.key_of.pop(page)]
        assert page not in self.ref_counts
        self.ref_counts[page] = 1
        return page

    def acquire_cached(self, key: PageKey) -> int:
        page = self.page_of[key]
        self.evictable.pop(page, None)
        self.ref_counts[page] = self.ref_counts.get(page, 0) + 1
        return page

    def publish(self, page: int, key: PageKey) -> None:
        """Offer a written page to the prefix cache.

        If an equal page is cached already, this one stays private. Its holder must not swap it for
        the other, which may lack the entries after the cut that the holder has written.
        """
        if key not in self.page_of:
            self.page_of[key] = page
            self.key_of[page] = key

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        del self.ref_counts[page]
        if page in self.key_of:
            self.evictable[page] = None
        else:
            self.free.append(page)
