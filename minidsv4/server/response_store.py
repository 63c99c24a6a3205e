"""Recent answers of `/v1/responses`, for `previous_response_id` and `item_reference`."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Literal

from minidsv4.errors import RequestError
from minidsv4.server.bounded_json import parse_json
from minidsv4.server.protocol import JsonObject, ResponsesRequest
from minidsv4.server.serialization import dump_json

MAX_BYTES = 256 << 20
ENTRY_OVERHEAD_BYTES = 512  # for the key and the table, so that tiny entries are bounded too

# An item's entry is its JSON. A response's entry is the JSON of all items of its conversation,
# joined by commas. So every entry stands alone, and they can be evicted in any order.
Key = tuple[Literal["previous_response_id", "item_reference"], str]


@dataclass
class _Entries:
    by_key: OrderedDict[Key, bytes] = field(default_factory=OrderedDict)  # least recent first
    num_bytes: int = 0


class ResponseStore:
    """An LRU cache for each API key, within one budget. Any thread may use it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self._by_api_key: dict[bytes | None, _Entries] = {}
        self._lock = threading.Lock()

    @property
    def num_bytes(self) -> int:
        return sum(entries.num_bytes for entries in self._by_api_key.values())

    def get(self, api_key: bytes | None, key: Key) -> bytes | None:
        with self._lock:
            entries = self._by_api_key.get(api_key)
            if entries is None or key not in entries.by_key:
                return None
            entries.by_key.move_to_end(key)
            return entries.by_key[key]

    def put(self, api_key: bytes | None, key: Key, content: bytes) -> None:
        with self._lock:
            entries = self._by_api_key.setdefault(api_key, _Entries())
            assert key not in entries.by_key, "ids are unique"
            entries.by_key[key] = content
            entries.num_bytes += len(content) + ENTRY_OVERHEAD_BYTES
            while self.num_bytes > self.max_bytes:
                # The largest user pays, so that one API key cannot flush the others' entries.
                largest = max(self._by_api_key.values(), key=lambda other: other.num_bytes)
                _, evicted = largest.by_key.popitem(last=False)
                largest.num_bytes -= len(evicted) + ENTRY_OVERHEAD_BYTES


class NotStoredError(RequestError):
    """A request refers to something that the store does not hold for its API key."""

    def __init__(self, key: Key) -> None:
        field_name, stored_id = key
        super().__init__(
            f"{field_name}: {stored_id[:100]!r} was not found. It was never stored or has been "
            "evicted; send the whole conversation"
        )
        is_response = field_name == "previous_response_id"
        self.code = "previous_response_not_found" if is_response else "item_not_found"


class StoredConversation:
    """A request's input with what it refers to, and the place where its answer will be kept.

    Making one only looks the references up, so that their size is known before any work is done.
    """

    def __init__(
        self, store: ResponseStore, api_key: bytes | None, request: ResponsesRequest
    ) -> None:
        self._store = store
        self._api_key = api_key
        self.num_referenced_bytes = 0
        self._parts: list[bytes | JsonObject] = []
        if request.previous_response_id:
            self._add_reference(("previous_response_id", request.previous_response_id))
        if isinstance(request.input, str):
            self._parts.append({"role": "user", "content": request.input})
            return
        for item in request.input:
            # A reference may leave out its type.
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                self._add_reference(("item_reference", str(item.get("id"))))
            else:
                self._parts.append(item)

    def _add_reference(self, key: Key) -> None:
        content = self._store.get(self._api_key, key)
        if content is None:
            raise NotStoredError(key)
        self._parts.append(content)
        self.num_referenced_bytes += len(content)

    def load_items(self) -> list[JsonObject]:
        """The whole input, which must keep to the limits of a body. Call this before `save`."""
        parts = [part if isinstance(part, bytes) else dump_json(part) for part in self._parts]
        self._input_json = b",".join(parts)
        self._parts = []
        return parse_json(b"[" + self._input_json + b"]", ResponsesRequest.max_values)

    def save(self, response: dict[str, Any]) -> None:
        items = {item["id"]: dump_json(item) for item in response["output"]}
        conversation = b",".join(filter(None, [self._input_json, *items.values()]))
        self._store.put(self._api_key, ("previous_response_id", response["id"]), conversation)
        for item_id, item in items.items():
            self._store.put(self._api_key, ("item_reference", item_id), item)
