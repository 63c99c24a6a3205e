"""The walk through a page table."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op


@dataclass(frozen=True)
class PageTable:
    """Where each row's request keeps its items: its positions, or its compressed entries.

    Item i of a row lies in page `pages[request_indices[row], i // page_size]`. Page 0 is the sink,
    and stands for no page.
    """

    pages: Tensor  # int32 [requests, max pages]
    request_indices: Tensor  # int64 [rows]
    page_size: int  # items in a page
    ring_size: int = 0  # if set, a page has only this many slots, which its items take in turn

    @property
    def slots_per_page(self) -> int:
        return self.ring_size or self.page_size

    def __getitem__(self, rows: slice | Tensor) -> "PageTable":
        return replace(self, request_indices=self.request_indices[rows])


@custom_op
def lookup_slots(items: Tensor, page_table: PageTable, missing: int = -1) -> Tensor:
    """From integer items [rows, count] to their slots, int32 [rows, count].

    The slot is `missing` for a negative item, and for one that has no page.
    """
    last_column = page_table.pages.shape[1] - 1
    columns = (items // page_table.page_size).clamp(0, last_column)
    pages = page_table.pages[page_table.request_indices[:, None], columns]
    offsets = items % page_table.page_size % page_table.slots_per_page
    slots = pages * page_table.slots_per_page + offsets
    return torch.where((items >= 0) & (pages > 0), slots, missing).int()


@custom_op
def lookup_window(
    last: Tensor, width: int, page_table: PageTable, first_by_request: Tensor | None = None
) -> Tensor:
    """The slots, int32 [rows, width], of the `width` items that end at each row's `last`.

    An item that lies before its request's first, int64 [requests], has slot -1.
    """
    items = last[:, None] + torch.arange(1 - width, 1, device=last.device)
    if first_by_request is not None:
        items.masked_fill_(items < first_by_request[page_table.request_indices, None], -1)
    return lookup_slots(items, page_table)
