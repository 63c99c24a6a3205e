"""The one place that turns rows into slots."""

from enum import IntEnum

import torch
from torch import Tensor

from minidsv4.batch import Batch, Groups
from minidsv4.kernels.paging import PageMap, lookup

SINK = 0  # the slot, the page and the request that belong to nobody


class Space(IntEnum):
    FULL = 0  # kept for the whole context
    WINDOW = 1  # released as it slides out


class KVIndexTranslator:
    """Page tables on the device, one for each id space. An entry that was never set names the sink.

    So whatever has no page (padding, warm-up, a row past the length limit) writes to slot 0 and reads nothing.
    """

    def __init__(self, page_size: int, requests: int, positions: int, device: torch.device) -> None:
        self.page_size = page_size
        pages = positions // page_size + 2  # the last column stays the sink's
        self.tables = torch.zeros(len(Space), requests + 1, pages, dtype=torch.int32, device=device)

    def pages(self, space: Space, request: Tensor, ratio: int = 1) -> PageMap:
        """The map of positions, or of entries that each cover `ratio` positions."""
        return PageMap(self.tables[space], request, self.page_size // ratio)

    def write_slots(self, space: Space, request: Tensor, position: Tensor) -> Tensor:
        return lookup(position[:, None], self.pages(space, request)).clamp_(min=SINK)[:, 0]

    def window_reads(
        self, request: Tensor, last: Tensor, width: int, first: Tensor | None = None
    ) -> Tensor:
        """The window slots of the `width` positions that end at `last`, but of none before `first`."""
        positions = last[:, None] + torch.arange(1 - width, 1, device=last.device)
        if first is not None:
            positions.masked_fill_(positions < first[:, None], -1)
        return lookup(positions, self.pages(Space.WINDOW, request))

    def states(self, request: Tensor, ring: int) -> PageMap:
        """The map of the latest `ring` positions in each window page."""
        return PageMap(self.tables[Space.WINDOW], request, self.page_size, ring)

    def groups(
        self,
        request: Tensor,
        position: Tensor,
        behind: Tensor,
        full_slot: Tensor,
        ratios: set[int],
        ring: int,
    ) -> dict[int, Groups]:
        """Of a step's rows that would keep their state in one slot, only the last does."""
        kept = lookup(position[:, None], self.states(request, ring)).clamp_(min=SINK)[:, 0]
        if len(kept) > ring:
            kept[:-ring].masked_fill_(kept[:-ring] == kept[ring:], SINK)
        after, groups = position + 1, {}
        for r in ratios:
            slot = full_slot if r == 1 else (full_slot // r).masked_fill_(after % r > 0, SINK)
            groups[r] = Groups(after - r, slot, after // r, behind, kept)
        return groups

    def entry_reads(self, batch: Batch, entries: Tensor, ratio: int) -> Tensor:
        return lookup(entries, self.pages(Space.FULL, batch.request, ratio))
