# mypy: allow-untyped-defs, allow-incomplete-defs
"""Plans a step's grouped-query attention on the device, as FlashInfer's `plan` does on the host.

In a CUDA graph the host knows neither which rows are one request's nor how long their contexts are.
So one small kernel cuts the rows into *tiles* of one request each.

A context is dealt out to MAX_SPLITS *splits* in turn, SPLIT_KEYS keys at a time. So a key's split
follows from its position alone. An *item* is a tile with all of its splits, or, if that would take
too large a share of the step, with one of them. A window is never split.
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
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait

ITEM_SIZE = tl.constexpr(8)  # an `Item`'s fields, and padding
MAX_SPLITS = tl.constexpr(16)  # one program merges them all
SPLIT_KEYS = 512  # a multiple of every kernel's tile of keys
MIN_KEYS_TO_SPLIT = 2048  # with fewer, the merge costs more than the splits save


class Item(NamedTuple):
    """In a kernel. A tile's rows have consecutive positions."""

    first_row: tl.tensor
    num_rows: tl.tensor
    request: tl.tensor
    seq_len: tl.tensor  # of the last row
    split: tl.tensor
    num_splits: tl.tensor  # 1 if the item has all of the tile's keys
    first_partial: tl.tensor  # where the tile's split 0 leaves its result; the others follow


@dataclass(frozen=True)
class WorkList:
    """Whole tiles come first. The splits are short, so they fill the gaps that those leave."""

    items: Tensor  # int32 [at most, ITEM_SIZE]
    num_items: Tensor  # int32 [1]
    max_partials: int  # at most so many items are splits


@functools.cache
def arrival_counters(device: torch.device, count: int) -> Tensor:
    """int32 zeros, by which a tile's splits find the last of them. That one resets the counter."""
    return torch.zeros(count, dtype=torch.int32, device=device)


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b)


@triton.jit
def count_splits(seq_len, SPLIT_KEYS: tl.constexpr):
    """Those that get keys."""
    return tl.minimum(tl.cdiv(seq_len, SPLIT_KEYS), MAX_SPLITS)


@triton.jit(do_not_specialize=["num_rows", "tile_rows", "max_split_tiles"])
def work_list_kernel(
    request_indices_ptr,
    positions_ptr,
    num_rows,
    tile_rows,
    max_split_tiles,  # as many as the GPU works on at once; or 0
    items_ptr,
    num_items_ptr,
    SPLIT_KEYS: tl.constexpr,
    MIN_KEYS_TO_SPLIT: tl.constexpr,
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

    # A tile with more than an SM's share of the step would end last, and too few are that long to
    # exceed the limit. What room they leave goes to tiles with more than a quarter of that share.
    num_keys = tl.where(starts_tile, seq_lens, 0).to(tl.int64)
    total_keys = tl.sum(num_keys)
    is_long = (num_keys >= MIN_KEYS_TO_SPLIT) & (4 * num_keys * max_split_tiles > total_keys)
    must_split = is_long & (num_keys * max_split_tiles > total_keys)
    room = max_split_tiles - tl.sum(must_split.to(tl.int32))
    has_room = tl.cumsum((is_long & ~must_split).to(tl.int32)) <= room
    is_split = must_split | (is_long & has_room)
    is_whole = (starts_tile & ~is_split).to(tl.int32)

    num_partials = tl.where(is_split, count_splits(seq_lens, SPLIT_KEYS), 0)
    first_partials = tl.cumsum(num_partials) - num_partials
    first_items = tl.where(is_split, tl.sum(is_whole) + first_partials, tl.cumsum(is_whole) - 1)
    num_splits = num_partials + is_whole
    num_items = tl.sum(num_splits)
    max_splits = tl.max(num_splits)

    pdl_wait()  # the rows were ready before it: see `grouped_query`
    tl.store(num_items_ptr, num_items)
    for split in range(max_splits):
        item_ptrs = items_ptr + (first_items + split) * ITEM_SIZE
        exists = split < num_splits
        tl.store(item_ptrs, rows, exists)
        tl.store(item_ptrs + 1, row_counts, exists)
        tl.store(item_ptrs + 2, requests, exists)
        tl.store(item_ptrs + 3, seq_lens, exists)
        tl.store(item_ptrs + 4, split, exists)
        tl.store(item_ptrs + 5, num_splits, exists)
        tl.store(item_ptrs + 6, first_partials, exists)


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
        tl.load(item_ptr + 6),
    )


def plan_work(kv: PagedKV, tile_rows: int, programs_per_sm: int) -> WorkList:
    """For a kernel in which a program takes one KV head of an item."""
    num_rows = len(kv.positions)
    num_kv_heads = kv.cache.shape[2]
    tiles_at_once = cdiv(programs_per_sm * current_gpu().num_sms, num_kv_heads)
    max_split_tiles = 0 if kv.window else tiles_at_once
    max_partials = min(max_split_tiles, num_rows) * MAX_SPLITS.value
    items = kv.positions.new_empty(num_rows + max_partials, ITEM_SIZE.value, dtype=torch.int32)
    num_items = items.new_empty(1)
    block_rows = max(128, next_power_of_2(num_rows))
    launch(
        work_list_kernel,
        (1,),
        request_indices_ptr=kv.page_table.request_indices,
        positions_ptr=kv.positions,
        num_rows=num_rows,
        tile_rows=tile_rows,
        max_split_tiles=max_split_tiles,
        items_ptr=items,
        num_items_ptr=num_items,
        SPLIT_KEYS=SPLIT_KEYS,
        MIN_KEYS_TO_SPLIT=MIN_KEYS_TO_SPLIT,
        BLOCK_ROWS=block_rows,
        num_warps=min(max(4, block_rows // 64), 16),
    )
    return WorkList(items, num_items, max_partials)
