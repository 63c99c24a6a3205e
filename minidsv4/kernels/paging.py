"""The walk through a page table."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import fused


@dataclass(frozen=True)
class PageMap:
    """Where the items of each row's request lie: item i is in page `table[request, i // size]`."""

    table: Tensor  # [requests, pages] int32
    request: Tensor  # [rows]
    size: int
    ring: int = 0  # if set, a page has only this many slots, which its items take in turn

    @property
    def slots(self) -> int:
        return self.ring or self.size

    def __getitem__(self, rows: slice | Tensor) -> "PageMap":
        return PageMap(self.table, self.request[rows], self.size, self.ring)


@fused
def lookup(items: Tensor, pages: PageMap) -> Tensor:
    """The slots of `items` [rows, count]: -1 for a negative item, and for one that has no page."""
    page = pages.table[
        pages.request[:, None], (items // pages.size).clamp(0, pages.table.shape[1] - 1)
    ]
    return torch.where(
        (items >= 0) & (page > 0), page * pages.slots + items % pages.size % pages.slots, -1
    ).int()
