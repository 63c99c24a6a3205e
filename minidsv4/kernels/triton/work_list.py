# mypy: allow-untyped-defs, allow-incomplete-defs
"""Plans a step's grouped-query attention on the device, as FlashInfer's `plan` does on the host.

In a CUDA graph the host knows neither which rows are one request's nor how long their contexts are.
So one small kernel cuts the rows into *tiles* of one request each, and splits the keys of the tiles
that would take too large a share of the step. An *item* is one split of one tile.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait

ITEM_SIZE = tl.constexpr(8)  # an `Item`'s fields, and padding
MAX_SPLITS = tl.constexpr(16)  # one program merges them all
MIN_SPLIT_KEYS = 1024  # with fewer, the merge costs more than the split saves
UNITS_PER_SM = 8  # items times KV heads, in a step that is split; the last leave some SMs idle


class Item(NamedTuple):
    """In a kernel. A tile's rows have consecutive positions."""

    first_row: tl.tensor
    num_rows: tl.tensor
    request: tl.tensor
    seq_len: tl.tensor  # of the last row
    split: tl.tensor
    num_splits: tl.tensor


@dataclass(frozen=True)
class WorkList:
    """Long items come first, and the splits of a tile are consecutive."""

    items: Tensor  # int32 [at most, ITEM_SIZE]
    num_items: Tensor  # int32 [1]
    max_split_items: int  # the items of tiles with several splits lie among so many first ones


@functools.cache
def arrival_counters(device: torch.device, count: int) -> Tensor:
    """int32 zeros, by which a tile's splits find the last of them. That one resets the counter."""
    return torch.zeros(count, dtype=torch.int32, device=device)


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b)


@triton.jit(do_not_specialize=["num_rows", "tile_rows", "max_keys", "max_split_items"])
def work_list_kernel(
    request_indices_ptr,
    positions_ptr,
    num_rows,
    tile_rows,
    max_keys,  # that a row reads
    max_split_items,
    items_ptr,
    num_items_ptr,
    MIN_SPLIT_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """One program. A tile's first row stands for it.

    The rows go backwards, since a prefill's later rows have more keys.
    """
    rows = num_rows - 1 - tl.arange(0, BLOCK_ROWS)
    is_row = rows >= 0
    requests = tl.load(request_indices_ptr + rows, is_row, -1).to(tl.int32)
    previous = tl.load(request_indices_ptr + rows - 1, rows > 0, -1).to(tl.int32)
    following = tl.load(request_indices_ptr + rows + 1, is_row & (rows + 1 < num_rows), -1)
    positions = tl.load(positions_ptr + rows, is_row, 0).to(tl.int32)

    # A request's tiles are counted from its end, so only the first can be short.
    ends_request = requests != following.to(tl.int32)
    request_ends = tl.associative_scan(tl.where(ends_request, rows + 1, num_rows), 0, _minimum)
    row_counts = (request_ends - rows - 1) % tile_rows + 1
    starts_tile = is_row & ((requests != previous) | (row_counts == tile_rows))
    seq_lens = positions + row_counts

    num_keys = tl.where(starts_tile, tl.minimum(seq_lens, max_keys), 0)
    even_share = tl.cdiv(tl.sum(num_keys.to(tl.int64)), max_split_items).to(tl.int32)
    num_shares = num_keys // tl.maximum(even_share, MIN_SPLIT_KEYS)
    num_splits = tl.where(starts_tile, tl.minimum(tl.maximum(num_shares, 1), MAX_SPLITS), 0)

    split_counts = tl.where(num_splits > 1, num_splits, 0)
    split_ends = tl.cumsum(split_counts)
    whole_ends = tl.sum(split_counts) + tl.cumsum((num_splits == 1).to(tl.int32))
    first_items = tl.where(num_splits > 1, split_ends, whole_ends) - num_splits
    num_items = tl.sum(num_splits)
    most_splits = tl.max(num_splits)

    pdl_wait()  # the rows were ready before it: see `grouped_query`
    tl.store(num_items_ptr, num_items)
    for split in range(most_splits):
        item_ptrs = items_ptr + (first_items + split) * ITEM_SIZE
        exists = split < num_splits
        tl.store(item_ptrs, rows, exists)
        tl.store(item_ptrs + 1, row_counts, exists)
        tl.store(item_ptrs + 2, requests, exists)
        tl.store(item_ptrs + 3, seq_lens, exists)
        tl.store(item_ptrs + 4, split, exists)
        tl.store(item_ptrs + 5, num_splits, exists)


@triton.jit
def load_item(items_ptr, index):
    item_ptr = items_ptr + index * ITEM_SIZE
    return Item(
        tl.load(item_ptr),
        tl.load(item_ptr + 1),
        tl.load(item_ptr + 2),
        tl.load(item_ptr + 3),
        tl.load(item_ptr + 4),
        tl.load(item_ptr + 5),
    )


def plan_work(kv: PagedKV, tile_rows: int) -> WorkList:
    num_rows = len(kv.positions)
    num_kv_heads = kv.cache.shape[2]
    max_split_items = max(1, UNITS_PER_SM * current_gpu().num_sms // num_kv_heads)
    items = kv.positions.new_empty(num_rows + max_split_items, ITEM_SIZE.value, dtype=torch.int32)
    num_items = items.new_empty(1)
    block_rows = max(128, next_power_of_2(num_rows))
    launch(
        work_list_kernel,
        (1,),
        request_indices_ptr=kv.page_table.request_indices,
        positions_ptr=kv.positions,
        num_rows=num_rows,
        tile_rows=tile_rows,
        max_keys=kv.window or 1 << 30,
        max_split_items=max_split_items,
        items_ptr=items,
        num_items_ptr=num_items,
        MIN_SPLIT_KEYS=MIN_SPLIT_KEYS,
        BLOCK_ROWS=block_rows,
        num_warps=min(max(4, block_rows // 64), 16),
    )
    return WorkList(items, num_items, max_split_items)
