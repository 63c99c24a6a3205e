"""Scores of compressed entries, and the choice of the best.

A row's scores are the first `count` of its line; what lies behind them is undefined and never read.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.paging import PageMap, lookup
from minidsv4.kernels.vectors import read

TILE = 1 << 24  # elements of the largest temporary of `score`
WORKSPACE = 5 << 24  # scores held at once, however long the context


@dataclass(frozen=True)
class Candidates:
    """The blocks of entries that each row may choose from, ascending. Place j is entry j of their sequence."""

    blocks: Tensor  # [rows, most] padded with -1
    size: int
    count: Tensor  # [rows] how many visible entries they hold

    def __getitem__(self, rows: slice) -> "Candidates":
        return Candidates(self.blocks[rows], self.size, self.count[rows])

    def entries(self, places: Tensor) -> Tensor:
        blocks = self.blocks.gather(1, places.long().clamp(min=0) // self.size)
        return torch.where(places >= 0, blocks * self.size + places % self.size, -1)


@fused
def score(
    weights: Tensor,
    queries: Packed,
    keys: Packed,
    pages: PageMap,
    count: Tensor,
    among: Candidates | None,
    out: Tensor,
    runs: bool,
) -> None:
    """out[row, j] = Σₕ weightsₕ relu(queriesₕ · key j), for the row's entries or its candidates.

    `runs` is a hint that neighbouring rows mostly belong to one request.
    """
    places = torch.arange(int(count.max()), device=out.device).expand(len(out), -1)
    entries = among.entries(places) if among else places
    requests, owner = pages.request.unique(return_inverse=True)
    every = torch.arange(int(entries.max()) + 1 if entries.numel() else 0, device=out.device)
    known = read(
        lookup(every.expand(len(requests), -1), PageMap(pages.table, requests, pages.size)),
        keys,
        out.dtype,
    )
    step = max(1, TILE // max(1, places.shape[1] * keys.width))
    for rows in (slice(start, start + step) for start in range(0, len(out), step)):
        products = queries[rows].unpack() @ known[owner[rows, None], entries[rows].clamp(min=0)].mT
        out[rows, : places.shape[1]] = (weights[rows, :, None] * products.relu()).sum(1)


def _defined(scores: Tensor, count: Tensor) -> Tensor:
    places = torch.arange(int(count.max()), device=scores.device)
    return scores[:, : len(places)].masked_fill(places >= count[:, None], -torch.inf)


@fused
def block_scores(scores: Tensor, count: Tensor, size: int) -> Tensor:
    """Each block's best score; the newest block's is infinite."""
    defined = _defined(scores, count)
    places = torch.arange(defined.shape[1], device=scores.device)
    defined = defined.masked_fill(places == count[:, None] - 1, torch.inf)
    blocks = -(-len(places) // size)
    return (
        F.pad(defined, (0, blocks * size - len(places)), value=-torch.inf)
        .view(len(count), blocks, size)
        .amax(2)
    )


@fused
def best(scores: Tensor, count: Tensor, among: Candidates | None, out: Tensor) -> None:
    """Fill `out` with the entries of the highest scores, ascending, then -1. Of equal scores the earlier wins."""
    places = (
        _defined(scores, count)
        .sort(descending=True, stable=True)
        .indices[:, : out.shape[1]]
        .sort()
        .values
    )
    places = F.pad(
        places.masked_fill(places >= count[:, None], -1),
        (0, out.shape[1] - places.shape[1]),
        value=-1,
    )
    out.copy_(among.entries(places) if among else places)


def select(
    weights: Tensor,
    queries: Packed,
    keys: Packed,
    pages: PageMap,
    visible: Tensor,
    longest: int,
    most: int,
    among: Candidates | None,
    forms: tuple[int, int] | None,
) -> tuple[Tensor, Candidates | None]:
    """Each row's `most` best entries of its `visible` ones, or `among` its candidates.

    With `forms`, a number of blocks and their size, also form candidates for later layers.
    """
    rows, count = len(weights), among.count if among else visible
    width = (
        -(-max(1, min(longest, among.blocks.shape[1] * among.size) if among else longest) // 128)
        * 128
    )
    step = max(1, WORKSPACE // width // 16) * 16  # so that every slice is aligned alike
    scores = weights.new_empty(min(rows, step), width)
    entries = weights.new_empty(rows, most, dtype=torch.int32)
    formed = None
    if forms:
        kept, size = forms
        blocks = (visible + size - 1) // size
        # The newest block is always kept, and only it can be short.
        formed = Candidates(
            entries.new_empty(rows, kept), size, visible - (blocks - kept).clamp(min=0) * size
        )
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        limits, out = among[part] if among else None, scores[: len(entries[part])]
        score(weights[part], queries[part], keys, pages[part], count[part], limits, out, rows > 512)
        best(out, count[part], limits, entries[part])
        if formed:
            best(
                block_scores(out, count[part], formed.size), blocks[part], None, formed.blocks[part]
            )
    return entries, formed
