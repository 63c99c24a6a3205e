"""The pages of one id space, or of both if they share their memory."""

from collections import OrderedDict

Key = tuple[int, bytes]  # an id space, and the hash of the tokens


class PageAllocator:
    """Each page but the sink's is in exactly one state: free, held by requests, or only cached."""

    def __init__(self, pages: int) -> None:
        self.free = list(range(pages, 0, -1))
        self.holders: dict[int, int] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()  # least recently held first
        self.page_of: dict[Key, int] = {}
        self.key_of: dict[int, Key] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.evictable)

    def allocate(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.evictable.popitem(last=False)
            del self.page_of[self.key_of.pop(page)]
        self.holders[page] = 1
        return page

    def share(self, key: Key) -> int:
        page = self.page_of[key]
        self.evictable.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1
        return page

    def publish(self, page: int, key: Key) -> None:
        """If a twin is cached already, the page stays private: its holder never swaps."""
        if key not in self.page_of:
            self.page_of[key], self.key_of[page] = page, key

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self.key_of:
                self.evictable[page] = None
            else:
                self.free.append(page)
