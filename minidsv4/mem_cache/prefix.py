"""The keys under which a request's pages are cached."""

import functools
import hashlib
from array import array

import numpy as np

# A full page's key is the hash of all tokens up to its end. A window page's also has the replay
# start with which its entries after the cut were written, or None if they are not vouched for.
PageKey = bytes | tuple[bytes, int | None]

PAGES_AT_ONCE = 64  # that are hashed together


def _hash_pages(parent: bytes, tokens: bytes, page_bytes: int) -> tuple[bytes, ...]:
    hashes = []
    for offset in range(0, len(tokens), page_bytes):
        parent = hashlib.sha256(parent + tokens[offset : offset + page_bytes]).digest()
        hashes.append(parent)
    return tuple(hashes)


# A conversation sends its whole history at every turn, and hashing it again would take a
# microsecond a page. With pages of 16, this remembers four million tokens in about 40 MB.
_remembered_hashes = functools.lru_cache(maxsize=4096)(_hash_pages)


class PrefixHasher:
    """A page's hash covers the salt and every token up to the page's end."""

    def __init__(
        self, token_ids: "array[int]", page_size: int, replay_start: int, salt: str | None = None
    ) -> None:
        self.token_ids = token_ids  # the request's own, which grow
        self.page_size = page_size
        self.replay_start = replay_start
        self._root = hashlib.sha256(ascii(salt).encode()).digest()
        self._hashes: list[bytes] = []

    def page_hashes(self, start: int, stop: int) -> list[bytes]:
        """Of the pages in `range(start, stop)`."""
        num_complete = len(self.token_ids) // self.page_size
        assert stop <= num_complete, "only a complete page has a hash"
        page_bytes = self.page_size * self.token_ids.itemsize
        while len(self._hashes) < stop:
            first = len(self._hashes)
            end = min((first // PAGES_AT_ONCE + 1) * PAGES_AT_ONCE, num_complete)
            parent = self._hashes[-1] if self._hashes else self._root
            tokens = self.token_ids[first * self.page_size : end * self.page_size].tobytes()
            hash_pages = _remembered_hashes if end - first == PAGES_AT_ONCE else _hash_pages
            self._hashes += hash_pages(parent, tokens, page_bytes)
        return self._hashes[start:stop]

    def page_hash(self, index: int) -> bytes:
        if index >= len(self._hashes):
            self.page_hashes(index, index + 1)
        return self._hashes[index]

    def window_key(self, index: int) -> tuple[bytes, int | None]:
        """The key of a window page that this request may read.

        Entries after the cut, DSpark's included, exist only from their writer's replay start on,
        and depend on it. So from its replay start on, a request needs a writer with the same one.
        """
        has_replay_rows = (index + 1) * self.page_size > self.replay_start
        return self.page_hash(index), self.replay_start if has_replay_rows else None

    def offered_window_keys(self, index: int) -> list[PageKey]:
        """Of a window page that this request wrote. Any reader can use it up to the cut."""
        page_hash, replay_start = self.window_key(index)
        if replay_start is None:
            return [(page_hash, None)]
        return [(page_hash, None), (page_hash, replay_start)]

    def num_common_pages(self, other: "PrefixHasher") -> int:
        """How many first pages have equal tokens. Comparing is far quicker than hashing."""
        length = min(len(self.token_ids), len(other.token_ids))
        differs = np.asarray(self.token_ids[:length]) != np.asarray(other.token_ids[:length])
        num_common_tokens = int(differs.argmax()) if differs.any() else length
        return num_common_tokens // self.page_size
