"""The lightning indexer: scores of compressed entries, and the choice of each row's top k.

`scores` is float32 [rows, columns]. Only the first `counts[row]` columns of a row are defined, and
the rest is never read. `counts` is int64 [rows].
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.kv_cache import gather_entries
from minidsv4.kernels.ops.paging import PageTable, lookup_slots
from minidsv4.kernels.ops.quantization import QuantizedTensor

MAX_TEMPORARY = 1 << 24  # elements of the keys that the definition of `index_scores` copies at once
MAX_SCORES = 5 << 24  # scores held at once, however long the context
PREFILL_ROWS = 512  # more rows than this are mostly a prefill's


@dataclass(frozen=True)
class Candidates:
    """The blocks of entries that each row may select from.

    Where a row has candidates, column j of its scores stands for the j-th entry of these blocks.
    """

    block_ids: Tensor  # int32 [rows, max blocks], ascending, padded with -1
    block_size: int
    counts: Tensor  # int64 [rows] the visible entries in those blocks

    def __getitem__(self, rows: slice) -> "Candidates":
        return Candidates(self.block_ids[rows], self.block_size, self.counts[rows])

    @property
    def max_entries(self) -> int:
        return self.block_ids.shape[1] * self.block_size

    def entries_at(self, columns: Tensor) -> Tensor:
        """The entries that `columns` [rows, count] stand for; -1 stays -1."""
        block_ids = self.block_ids.gather(1, columns.long().clamp(min=0) // self.block_size)
        entries = block_ids * self.block_size + columns % self.block_size
        return torch.where(columns >= 0, entries, -1)


@custom_op
def index_scores(
    q: QuantizedTensor,
    head_weights: Tensor,
    keys: QuantizedTensor,
    page_table: PageTable,
    counts: Tensor,
    min_count: int,
    candidates: Candidates | None,
    scores: Tensor,
    is_prefill: bool,
) -> None:
    """Fill `scores` with Σₕ head_weightsₕ relu(qₕ · key), for each of a row's entries.

    q is [rows, heads, index_head_dim], `head_weights` float32 [rows, heads], and `keys` the cache
    [slots, index_head_dim]. A row whose count is below `min_count` may be left undefined.
    `is_prefill` hints that neighbouring rows mostly share their request.
    """
    num_rows = len(scores)
    num_columns = int(counts.max())
    columns = torch.arange(num_columns, device=scores.device).expand(num_rows, -1)
    entries = candidates.entries_at(columns) if candidates else columns

    # Each request's keys are dequantised once, however many rows it has.
    requests, request_of_row = page_table.request_indices.unique(return_inverse=True)
    num_entries = int(entries.max()) + 1 if entries.numel() else 0
    every_entry = torch.arange(num_entries, device=scores.device).expand(len(requests), -1)
    slots = lookup_slots(every_entry, replace(page_table, request_indices=requests))
    request_keys = gather_entries(slots, keys, scores.dtype)

    rows_at_once = max(1, MAX_TEMPORARY // max(1, num_columns * keys.width))
    for start in range(0, num_rows, rows_at_once):
        rows = slice(start, start + rows_at_once)
        row_keys = request_keys[request_of_row[rows, None], entries[rows].clamp(min=0)]
        logits = q[rows].dequantize() @ row_keys.mT
        scores[rows, :num_columns] = (head_weights[rows, :, None] * logits.relu()).sum(1)


def _mask_undefined(scores: Tensor, counts: Tensor) -> Tensor:
    columns = torch.arange(int(counts.max()), device=scores.device)
    return scores[:, : len(columns)].masked_fill(columns >= counts[:, None], -torch.inf)


@custom_op
def block_scores(scores: Tensor, counts: Tensor, block_size: int) -> Tensor:
    """Each block's best score. The newest block's is infinite, so that it is always chosen."""
    scores = _mask_undefined(scores, counts)
    num_rows, num_columns = scores.shape
    columns = torch.arange(num_columns, device=scores.device)
    scores = scores.masked_fill(columns == counts[:, None] - 1, torch.inf)
    num_blocks = -(-num_columns // block_size)
    scores = F.pad(scores, (0, num_blocks * block_size - num_columns), value=-torch.inf)
    return scores.view(num_rows, num_blocks, block_size).amax(2)


@custom_op
def topk_entries(
    scores: Tensor, counts: Tensor, candidates: Candidates | None, out: Tensor
) -> None:
    """Fill `out`, int32 [rows, k], with the entries of the highest scores: ascending, then -1.

    Of equal scores the earlier entry wins.
    """
    k = out.shape[1]
    ranked = _mask_undefined(scores, counts).sort(descending=True, stable=True).indices
    columns = ranked[:, :k].sort().values
    columns = columns.masked_fill(columns >= counts[:, None], -1)
    columns = F.pad(columns, (0, k - columns.shape[1]), value=-1)
    out.copy_(candidates.entries_at(columns) if candidates else columns)


def select_topk(
    q: QuantizedTensor,
    head_weights: Tensor,
    keys: QuantizedTensor,
    page_table: PageTable,
    num_visible: Tensor,
    max_visible: int,
    topk: int,
    candidates: Candidates | None = None,
    new_candidates: Candidates | None = None,
) -> Tensor:
    """Each row's best entries, int32 [rows, topk]: among its visible ones, or its `candidates`.

    `max_visible` is the host's bound on `num_visible`, int64 [rows]. The block ids of
    `new_candidates`, from `empty_candidates`, are filled from the same scores.
    """
    num_rows = len(head_weights)
    counts = num_visible
    if candidates:
        counts = candidates.counts
        max_visible = min(max_visible, candidates.max_entries)

    # A row that keeps all of its entries, and all of its blocks, needs no scores.
    min_count = topk + 1
    if new_candidates:
        min_count = min(topk, new_candidates.max_entries) + 1

    # Rows go through in chunks, so that memory does not grow with the context. Both sizes are
    # rounded so that every chunk is aligned alike, and one compiled kernel serves them all.
    num_columns = -(-max(1, max_visible) // 128) * 128
    rows_at_once = max(1, MAX_SCORES // num_columns // 16) * 16
    workspace = head_weights.new_empty(min(num_rows, rows_at_once), num_columns)
    topk_indices = head_weights.new_empty(num_rows, topk, dtype=torch.int32)
    for start in range(0, num_rows, rows_at_once):
        rows = slice(start, start + rows_at_once)
        scores = workspace[: num_rows - start]
        chunk_counts = counts[rows]
        chunk_candidates = candidates[rows] if candidates else None
        index_scores(
            q[rows],
            head_weights[rows],
            keys,
            page_table[rows],
            chunk_counts,
            min_count,
            chunk_candidates,
            scores,
            is_prefill=num_rows > PREFILL_ROWS,
        )
        topk_entries(scores, chunk_counts, chunk_candidates, topk_indices[rows])
        if new_candidates:
            _choose_blocks(scores, chunk_counts, new_candidates[rows])
    return topk_indices


def _choose_blocks(scores: Tensor, counts: Tensor, out: Candidates) -> None:
    num_blocks = (counts + (out.block_size - 1)) // out.block_size
    topk_entries(block_scores(scores, counts, out.block_size), num_blocks, None, out.block_ids)


def empty_candidates(num_visible: Tensor, max_blocks: int, block_size: int) -> Candidates:
    """Room for each row's `max_blocks` best blocks, for `select_topk` to fill."""
    num_blocks = (num_visible + (block_size - 1)) // block_size
    # The newest block is always kept, and only it can be short. So every dropped block is whole.
    num_dropped = (num_blocks - max_blocks).clamp(min=0)
    block_ids = num_visible.new_empty(len(num_visible), max_blocks, dtype=torch.int32)
    return Candidates(block_ids, block_size, num_visible - num_dropped * block_size)
