"""The hashes under which a request's pages are cached."""

import hashlib
from array import array


class PrefixHasher:
    """A page's hash covers the salt and every token up to the page's end."""

    def __init__(self, token_ids: list[int], salt: str | None = None) -> None:
        self.token_ids = token_ids  # the request's own list, which grows
        self._root = hashlib.sha256(ascii(salt).encode()).digest()
        self._hashes: list[bytes] = []

    def page_hash(self, index: int, page_size: int) -> bytes:
        while len(self._hashes) <= index:
            start = len(self._hashes) * page_size
            tokens = self.token_ids[start : start + page_size]
            assert len(tokens) == page_size, "only a complete page has a hash"
            parent = self._hashes[-1] if self._hashes else self._root
            self._hashes.append(hashlib.sha256(parent + array("i", tokens).tobytes()).digest())
        return self._hashes[index]
