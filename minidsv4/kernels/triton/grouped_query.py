# mypy: allow-untyped-defs, allow-incomplete-defs
"""Paged grouped-query attention, causal and with an optional sliding window.

A step of many rows follows a work list, in which a request's rows share their keys. In a step of
few rows, making that list would take longer than it saves, so each row is a tile by itself. On
Hopper, heads of 64 channels have a CUDA kernel for each of the two cases.

For batch invariance every step takes the tiles and the splits of many rows. There a row's keys fall
into the same ones in any step, and the splits are merged in their order.
"""

import functools
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.cuda import grouped_query as cuda_listed
from minidsv4.kernels.cuda import grouped_query_decode as cuda_decode
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, launch, pdl_wait
from minidsv4.kernels.triton.online_softmax import (
    NO_SCORE,
    attend_tile,
    initial_row_sum,
    load_sink,
    merge_attention,
)
from minidsv4.kernels.triton.paging import find_slots
from minidsv4.kernels.triton.work_list import (
    MAX_SPLITS,
    SPLIT_KEYS,
    Item,
    arrival_counters,
    count_splits,
    load_item,
    plan_work,
)

MAX_UNLISTED_ROWS = 64
MAX_LISTED_ROWS = 8192  # one program makes a list, and a longer one takes a minute to compile
PROGRAMS_PER_SM = 2  # that run at once, at least
SPARE_PROGRAMS_PER_SM = 8  # for the items beyond a prefill's: decodes and splits

MIN_DOT_SIZE = 16  # of each axis of a tile product
MAX_ACCUMULATOR_SIZE = 64 * 256  # with more floats, the registers would not do
SCRATCH_BYTES = 4096  # of shared memory, for slots and reductions


@dataclass(frozen=True)
class Tiling:
    block_q: int  # queries, each a (row, head of the group)
    block_n: int  # keys
    num_stages: int = 3  # Triton shares them between the pages and the keys that depend on them


ROW_TILING = Tiling(block_q=MIN_DOT_SIZE, block_n=128)
LISTED_TILING = Tiling(block_q=64, block_n=64)
LISTED_WINDOW_TILING = Tiling(block_q=64, block_n=32, num_stages=5)  # fewer keys are masked


@triton.jit
def _no_attention(BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr):
    row_max = tl.full((BLOCK_Q,), NO_SCORE, tl.float32)
    return row_max, initial_row_sum(row_max), tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)


@triton.jit
def _store_split(partials_ptr, stats_ptr, indices, row_max, row_sum, acc, mask):
    BLOCK_D: tl.constexpr = acc.shape[1]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    tl.store(partials_ptr + indices[:, None] * BLOCK_D + offs_d, acc, mask[:, None])
    tl.store(stats_ptr + 2 * indices, row_max, mask)
    tl.store(stats_ptr + 2 * indices + 1, row_sum, mask)


@triton.jit
def _arrives_last(counter_ptr, num_splits):
    """If so, the other splits' stores are visible, and the counter is zero again."""
    tl.debug_barrier()  # one thread announces the stores of all
    is_last = tl.atomic_add(counter_ptr, 1) == num_splits - 1
    tl.store(counter_ptr, 0, is_last)
    return is_last


@triton.jit
def _merge_splits(
    partials_ptr, stats_ptr, indices, stride, num_splits, mask, BLOCK_D: tl.constexpr
):
    """Attention over all keys, from the splits' at `indices`, `indices + stride` and so on."""
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    row_max, row_sum, acc = _no_attention(indices.shape[0], BLOCK_D)
    # Small tiles leave registers to load several splits at once.
    AT_ONCE: tl.constexpr = 4 if indices.shape[0] * BLOCK_D <= 2048 else 1
    for first_split in range(0, num_splits, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            split = first_split + offset
            split_indices = indices + split * stride
            exists = mask & (split < num_splits)
            stats_ptrs = stats_ptr + 2 * split_indices
            split_max = tl.load(stats_ptrs, exists, NO_SCORE, cache_modifier=".cg")
            split_sum = tl.load(stats_ptrs + 1, exists, 0, cache_modifier=".cg")
            partial_ptrs = partials_ptr + split_indices[:, None] * BLOCK_D + offs_d
            split_acc = tl.load(partial_ptrs, exists[:, None], 0, cache_modifier=".cg")
            row_max, row_sum, acc = merge_attention(
                row_max, row_sum, acc, split_max, split_sum, split_acc
            )
    return acc / row_sum[:, None]


@triton.jit
def _count_tiles(num_tiles, split, num_splits, TURN_TILES: tl.constexpr):
    """How many of the tiles a split gets, if the splits take TURN_TILES at a time in turn."""
    round_tiles = num_splits * TURN_TILES
    in_last_round = tl.maximum(num_tiles % round_tiles - split * TURN_TILES, 0)
    return num_tiles // round_tiles * TURN_TILES + tl.minimum(in_last_round, TURN_TILES)


@triton.jit
def _item_of_row(
    index,
    request_indices_ptr,
    positions_ptr,
    num_rows,
    max_splits,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Without a work list, each row has `max_splits` items. It uses only those that get keys."""
    row = index % num_rows
    request = tl.load(request_indices_ptr + row)
    seq_len = tl.load(positions_ptr + row).to(tl.int32) + 1
    num_keys = tl.minimum(seq_len, WINDOW) if WINDOW else seq_len
    num_splits = tl.minimum(tl.cdiv(num_keys, BLOCK_N), max_splits)
    split = index // num_rows
    return Item(
        row, tl.full((), 1, tl.int32), request, seq_len, split, num_splits, row * max_splits
    )


@triton.jit(
    do_not_specialize=["max_pages", "num_rows", "max_splits"],
    do_not_specialize_on_alignment=["pages_ptr"],
)
def grouped_query_kernel(
    q_ptr,
    stride_q,
    attn_sink_ptr,
    out_ptr,
    cache_ptr,
    pages_ptr,
    max_pages,
    partials_ptr,  # with the next two; None if no item is split
    stats_ptr,
    counters_ptr,
    items_ptr,  # with the next, a work list; or None
    num_items_ptr,
    request_indices_ptr,  # these four stand in for one
    positions_ptr,
    num_rows,
    max_splits,
    BATCH_INVARIANT: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,  # that a split takes in its turn
    WINDOW: tl.constexpr,  # 0 for none
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (KV heads, programs that take the items in turn).

    An item's queries of one KV head share each tile of BLOCK_N keys, so it is read once for all of
    them. The first split also takes the attention sink, and the last to end merges them all.
    """
    TURN_TILES: tl.constexpr = SPLIT_KEYS // BLOCK_N
    # Then an item with all of its keys goes through their splits, as separate items would.
    ALWAYS_SPLITS: tl.constexpr = BATCH_INVARIANT and not WINDOW
    kv_head = tl.program_id(0)
    offs_q = tl.arange(0, BLOCK_Q)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM
    heads = kv_head * GROUP_SIZE + offs_q % GROUP_SIZE

    pdl_wait()
    num_items = tl.num_programs(1) if items_ptr is None else tl.load(num_items_ptr)
    # Hoisting out of this loop would cost registers, and most programs take one item.
    for index in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        if items_ptr is None:
            item = _item_of_row(
                index, request_indices_ptr, positions_ptr, num_rows, max_splits, WINDOW, BLOCK_N
            )
        else:
            item = load_item(items_ptr, index)

        if item.split < item.num_splits:
            mask_q = offs_q < item.num_rows * GROUP_SIZE
            rows = item.first_row.to(tl.int64) + offs_q // GROUP_SIZE
            first_seq_len = item.seq_len - item.num_rows + 1
            seq_lens = first_seq_len + offs_q // GROUP_SIZE
            q_ptrs = q_ptr + (rows * stride_q + heads * HEAD_DIM)[:, None] + offs_d
            q = tl.load(q_ptrs, mask_q[:, None] & mask_d, 0)

            first_key = tl.maximum(first_seq_len - WINDOW, 0) if WINDOW else 0
            origin = first_key // BLOCK_N * BLOCK_N
            if not BATCH_INVARIANT:  # a row by itself saves a tile by starting at its window
                origin = first_key if item.num_rows == 1 else origin
            num_tiles = tl.cdiv(item.seq_len - origin, BLOCK_N)
            num_splits = item.num_splits
            if ALWAYS_SPLITS:
                num_splits = count_splits(item.seq_len, SPLIT_KEYS)

            row_max, row_sum, acc = _no_attention(BLOCK_Q, BLOCK_D)
            for offset in range(num_splits // item.num_splits if ALWAYS_SPLITS else 1):
                split = item.split + offset
                split_max, split_sum, split_acc = _no_attention(BLOCK_Q, BLOCK_D)
                if attn_sink_ptr is not None:
                    split_max = load_sink(attn_sink_ptr, heads, split == 0)
                    split_sum = initial_row_sum(split_max)
                for step in range(_count_tiles(num_tiles, split, num_splits, TURN_TILES)):
                    turn = step // TURN_TILES * num_splits + split
                    tile = turn * TURN_TILES + step % TURN_TILES
                    offs_n = origin + tile * BLOCK_N + tl.arange(0, BLOCK_N)
                    is_read = (offs_n >= first_key) & (offs_n < item.seq_len)
                    slots = find_slots(
                        offs_n, is_read, pages_ptr, max_pages, item.request, PAGE_SIZE, PAGE_SIZE
                    )
                    key_indices = slots.to(tl.int64)[:, None] * 2 * NUM_KV_HEADS + kv_head
                    key_ptrs = cache_ptr + key_indices * HEAD_DIM + offs_d
                    mask_kv = (slots[:, None] >= 0) & mask_d
                    keys = tl.load(key_ptrs, mask_kv, 0).to(q.dtype)
                    values = tl.load(key_ptrs + NUM_KV_HEADS * HEAD_DIM, mask_kv, 0).to(q.dtype)
                    visible = offs_n[None, :] < seq_lens[:, None]
                    if WINDOW:
                        visible &= offs_n[None, :] >= (seq_lens - WINDOW)[:, None]
                    split_max, split_sum, split_acc = attend_tile(
                        q, keys, values, visible, HEAD_DIM**-0.5, split_max, split_sum, split_acc
                    )
                if ALWAYS_SPLITS:
                    row_max, row_sum, acc = merge_attention(
                        row_max, row_sum, acc, split_max, split_sum, split_acc
                    )
                else:
                    row_max, row_sum, acc = split_max, split_sum, split_acc

            out_heads = rows * NUM_KV_HEADS * GROUP_SIZE + heads
            out_ptrs = out_ptr + out_heads[:, None] * HEAD_DIM + offs_d
            out = acc / row_sum[:, None]  # inside the branch, Triton fails to compile it for sm_100
            if item.num_splits == 1:
                tl.store(out_ptrs, out, mask_q[:, None] & mask_d)
            elif partials_ptr is not None:
                unit = item.first_partial * NUM_KV_HEADS + kv_head
                indices = unit * BLOCK_Q + offs_q
                stride = NUM_KV_HEADS * BLOCK_Q
                split_indices = indices + item.split * stride
                _store_split(partials_ptr, stats_ptr, split_indices, row_max, row_sum, acc, mask_q)
                if _arrives_last(counters_ptr + unit, item.num_splits):
                    merged = _merge_splits(
                        partials_ptr, stats_ptr, indices, stride, item.num_splits, mask_q, BLOCK_D
                    )
                    tl.store(out_ptrs, merged, mask_q[:, None] & mask_d)


def _shared_bytes(tiling: Tiling, block_d: int, q_bytes: int, kv_bytes: int) -> int:
    """A bound on the kernel's shared memory, from the bytes of an element of q and of the cache."""
    num_buffers = tiling.num_stages // 2
    # Async MMA needs 64 queries of 16 bits, and reads one tile while the next ones arrive.
    if current_gpu().has_async_mma and tiling.block_q >= 64 and q_bytes == 2:
        num_buffers += 1
    bytes_per_element = num_buffers * kv_bytes
    if kv_bytes != q_bytes:
        bytes_per_element += q_bytes  # the converted copy
    keys_and_values = 2 * tiling.block_n * block_d * bytes_per_element
    queries_and_probs = tiling.block_q * (block_d + tiling.block_n) * q_bytes
    return keys_and_values + queries_and_probs + SCRATCH_BYTES


@functools.cache
def _fit_tiling(
    tiling: Tiling, group_size: int, block_d: int, q_bytes: int, kv_bytes: int
) -> Tiling:
    """With room for a row, and the longer side halved until the tile fits in shared memory."""
    min_block_q = max(MIN_DOT_SIZE, next_power_of_2(group_size))
    block_q = min(tiling.block_q, MAX_ACCUMULATOR_SIZE // block_d)
    tiling = replace(tiling, block_q=max(block_q, min_block_q))
    while _shared_bytes(tiling, block_d, q_bytes, kv_bytes) > current_gpu().shared_bytes:
        if tiling.block_q > max(min_block_q, tiling.block_n):
            tiling = replace(tiling, block_q=tiling.block_q // 2)
        elif tiling.block_n > MIN_DOT_SIZE:
            tiling = replace(tiling, block_n=tiling.block_n // 2)
        elif tiling.num_stages > 3:
            tiling = replace(tiling, num_stages=3)
        else:  # there is no smaller tile, and Triton will say so if this one is too large
            break
    return tiling


def _splits_of_a_row(num_rows: int, num_kv_heads: int, window: int | None, tiling: Tiling) -> int:
    splits_to_fill_gpu = 2 * PROGRAMS_TO_FILL_GPU // (next_power_of_2(num_rows) * num_kv_heads)
    num_key_tiles = cdiv(window, tiling.block_n) if window else MAX_SPLITS.value
    return max(1, min(splits_to_fill_gpu, num_key_tiles, MAX_SPLITS.value))


def _run(q: Tensor, kv: PagedKV, attn_sink: Tensor | None, has_many_rows: bool) -> Tensor:
    num_rows, num_heads, head_dim = q.shape
    num_kv_heads = kv.cache.shape[2]
    group_size = num_heads // num_kv_heads
    block_d = max(MIN_DOT_SIZE, next_power_of_2(head_dim))
    sizes = (group_size, block_d, q.element_size(), kv.cache.element_size())

    listed_tiling = LISTED_WINDOW_TILING if kv.window else LISTED_TILING
    is_invariant = is_batch_invariant()
    tiling = _fit_tiling(listed_tiling if has_many_rows or is_invariant else ROW_TILING, *sizes)

    work = None
    max_splits = 1
    if has_many_rows or (is_invariant and not kv.window):
        tile_rows = tiling.block_q // group_size
        work = plan_work(kv, tile_rows, PROGRAMS_PER_SM)
        max_partials = work.max_partials
        spare_programs = cdiv(SPARE_PROGRAMS_PER_SM * current_gpu().num_sms, num_kv_heads)
        num_programs = min(cdiv(num_rows, tile_rows) + spare_programs, len(work.items))
    else:
        if not is_invariant:
            max_splits = _splits_of_a_row(num_rows, num_kv_heads, kv.window, tiling)
        num_programs = num_rows * max_splits
        max_partials = num_programs if max_splits > 1 else 0

    partials = stats = counters = None
    if max_partials:
        shape = (max_partials, num_kv_heads, tiling.block_q)
        partials = q.new_empty(*shape, block_d, dtype=torch.float32)
        stats = partials.new_empty(*shape, 2)  # row_max and row_sum
        counters = arrival_counters(q.device, next_power_of_2(max_partials * num_kv_heads))
    out = q.new_empty(q.shape)
    launch(
        grouped_query_kernel,
        (num_kv_heads, num_programs),
        q_ptr=q,
        stride_q=q.stride(0),
        attn_sink_ptr=attn_sink,
        out_ptr=out,
        cache_ptr=kv.cache,
        pages_ptr=kv.page_table.pages,
        max_pages=kv.page_table.pages.shape[1],
        partials_ptr=partials,
        stats_ptr=stats,
        counters_ptr=counters,
        items_ptr=work.items if work else None,
        num_items_ptr=work.num_items if work else None,
        request_indices_ptr=kv.page_table.request_indices,
        positions_ptr=kv.positions,
        num_rows=num_rows,
        max_splits=max_splits,
        BATCH_INVARIANT=is_invariant,
        SPLIT_KEYS=SPLIT_KEYS if work else tiling.block_n,
        WINDOW=kv.window or 0,
        PAGE_SIZE=kv.page_table.page_size,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        BLOCK_Q=tiling.block_q,
        BLOCK_D=block_d,
        BLOCK_N=tiling.block_n,
        num_stages=tiling.num_stages,
    )
    return out


def grouped_query(q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
    """Some kernels read the rows, the page table and earlier steps' keys before their PDL wait.

    That is safe because a GEMM makes q, and lets no kernel start until all earlier ones have ended.
    """
    if len(q) > MAX_LISTED_ROWS:
        parts = []
        for start in range(0, len(q), MAX_LISTED_ROWS):
            rows = slice(start, start + MAX_LISTED_ROWS)
            part = replace(kv, page_table=kv.page_table[rows], positions=kv.positions[rows])
            parts.append(grouped_query(q[rows], part, attn_sink))
        return torch.cat(parts)

    has_many_rows = len(q) > MAX_UNLISTED_ROWS
    cuda_kernel = cuda_listed if has_many_rows or is_batch_invariant() else cuda_decode
    if cuda_kernel.supports(q, kv):
        return cuda_kernel.run(q, kv, attn_sink)
    return _run(q, kv, attn_sink, has_many_rows)
