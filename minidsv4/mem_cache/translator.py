"""The one place that turns rows into slots."""

from collections.abc import Collection
from enum import IntEnum

import msgspec
import torch
from torch import Tensor

from minidsv4.batch import CompressionGroups
from minidsv4.kernels.ops.compressor import find_groups
from minidsv4.kernels.ops.paging import PageTable, lookup_slots, lookup_window

SINK = 0  # the slot, the page and the request index that belong to no request


class Space(IntEnum):
    """The two id spaces of a hybrid pool. Each has its own pages and page tables."""

    FULL = 0  # kept for the whole context
    WINDOW = 1  # released as it slides out


class PageUpdate(msgspec.Struct, frozen=True, gc=False):
    """Puts `pages` into `page_tables[space, request_index]`, from column `first` on."""

    space: Space
    request_index: int
    first: int
    pages: tuple[int, ...]


class KVIndexTranslator:
    """Page tables on the device. An entry that was never set names the sink.

    So whatever has no page (padding, warm-up, a row past the length limit) writes to slot 0 and
    reads nothing. `request_indices` and `positions` are int64 [rows], and slots are int32.
    """

    def __init__(
        self, page_size: int, max_requests: int, max_positions: int, device: torch.device
    ) -> None:
        self.page_size = page_size
        self.device = device
        max_pages = max_positions // page_size + 2  # the last column stays the sink's
        shape = len(Space), max_requests + 1, max_pages
        self.page_tables = torch.zeros(shape, dtype=torch.int32, device=device)

    def page_table(self, space: Space, request_indices: Tensor, ratio: int = 1) -> PageTable:
        """For positions, or for compressed entries that each cover `ratio` of them."""
        assert self.page_size % ratio == 0, "a compressed entry must not straddle pages"
        return PageTable(self.page_tables[space], request_indices, self.page_size // ratio)

    def state_table(self, request_indices: Tensor, ring_size: int) -> PageTable:
        """For compressor states, of which a window page keeps the latest `ring_size`."""
        pages = self.page_tables[Space.WINDOW]
        return PageTable(pages, request_indices, self.page_size, ring_size)

    def write_slots(self, space: Space, request_indices: Tensor, positions: Tensor) -> Tensor:
        page_table = self.page_table(space, request_indices)
        return lookup_slots(positions[:, None], page_table, missing=SINK)[:, 0]

    def window_read_slots(
        self, request_indices: Tensor, last: Tensor, width: int, starts: Tensor | None = None
    ) -> Tensor:
        """[rows, width]: of the positions that end at `last`, from their request's start on."""
        return lookup_window(last, width, self.page_table(Space.WINDOW, request_indices), starts)

    def entry_read_slots(self, request_indices: Tensor, entries: Tensor, ratio: int) -> Tensor:
        """[rows, count]: of the compressed entries with the indices `entries` [rows, count]."""
        return lookup_slots(entries, self.page_table(Space.FULL, request_indices, ratio))

    def compression_groups(
        self,
        request_indices: Tensor,
        positions: Tensor,
        span_offsets: Tensor,
        full_write_slots: Tensor,
        ratios: Collection[int],
        ring_size: int,
    ) -> dict[int, CompressionGroups]:
        state_table = self.state_table(request_indices, ring_size)
        return {
            ratio: find_groups(positions, span_offsets, full_write_slots, state_table, ratio)
            for ratio in ratios
        }
