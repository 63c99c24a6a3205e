# mypy: allow-untyped-defs, allow-incomplete-defs
"""Paged grouped-query attention, causal and with an optional sliding window.

A step of many rows follows a work list, in which a request's rows share their keys. In a step of
few rows, making that list would take longer than it saves, so each row is a tile by itself.
"""

import functools
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.cuda import grouped_query as cuda_grouped_query
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, USE_PDL, launch, pdl_wait
from minidsv4.kernels.triton.online_softmax import NO_SCORE, attend_tile, initial_row_sum, load_sink
from minidsv4.kernels.triton.paging import find_slots
from minidsv4.kernels.triton.work_list import (
    MAX_SPLITS,
    arrival_counters,
    count_splits,
    load_item,
    plan_work,
)

MAX_UNLISTED_ROWS = 32
MAX_UNLISTED_WINDOW_ROWS = 256  # rows that each read their own window lose little
MIN_DOT_SIZE = 16  # of each axis of a tile product
SCRATCH_BYTES = 4096  # of shared memory, for slots and reductions
SPLIT_KEYS = 256
PREFETCH = 128
MIN_LISTED_PROGRAMS = 128


@dataclass(frozen=True)
class Tiling:
    block_q: int  # queries, each a (row, head of the group)
    block_n: int  # keys
    num_warps: int = 4
    num_stages: int = 3


ROW_TILING = Tiling(block_q=MIN_DOT_SIZE, block_n=128)
LISTED_TILING = Tiling(block_q=64, block_n=64)


@triton.jit
def _key_pointers(
    head_ptr,
    pages_ptr,
    max_pages,
    request,
    positions,
    end,
    PAGE_SIZE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
):
    """Where the keys of these positions start, and which of them exist before `end`."""
    slots = find_slots(
        positions, positions < end, pages_ptr, max_pages, request, PAGE_SIZE, PAGE_SIZE
    )
    return head_ptr + slots.to(tl.int64) * SLOT_SIZE, slots >= 0


@triton.jit
def _prefetch_to_l2(ptrs):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [ptrs], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _merge_partials(
    partials_ptr, lse_ptr, indices, stride, num_splits, mask_q, BLOCK_D: tl.constexpr
):
    """Attention over all keys, from the splits' at `indices`, `indices + stride` and so on."""
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    lse_max = tl.full(indices.shape, NO_SCORE, tl.float32)
    weight_sum = tl.zeros(indices.shape, tl.float32)
    acc = tl.zeros((indices.shape[0], BLOCK_D), tl.float32)
    # Small tiles leave registers to load several splits at once.
    AT_ONCE: tl.constexpr = 4 if indices.shape[0] * BLOCK_D <= 2048 else 1
    for first_split in tl.range(0, num_splits, AT_ONCE, num_stages=1):
        for offset in tl.static_range(AT_ONCE):
            split = first_split + offset
            split_indices = indices + split * stride
            mask = mask_q & (split < num_splits)
            lse = tl.load(lse_ptr + split_indices, mask, NO_SCORE, cache_modifier=".cg")
            partial_ptrs = partials_ptr + split_indices[:, None] * BLOCK_D + offs_d
            partial = tl.load(partial_ptrs, mask[:, None], 0, cache_modifier=".cg")
            new_max = tl.maximum(lse_max, lse)
            rescale = tl.exp(lse_max - new_max)
            weight = tl.exp(lse - new_max)
            weight_sum = weight_sum * rescale + weight
            acc = acc * rescale[:, None] + partial * weight[:, None]
            lse_max = new_max
    return acc / weight_sum[:, None]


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
    items_ptr,  # a work list, with the next; or None
    num_items_ptr,
    request_indices_ptr,  # these four are read without one
    positions_ptr,
    num_rows,
    max_splits,
    partials_ptr,  # with the next two; None if no tile is split
    lse_ptr,
    counters_ptr,
    WINDOW: tl.constexpr,  # 0 for none
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """Grid (KV heads, programs that take the items in turn).

    An item's queries of one KV head share each tile of BLOCK_N keys, so it is read once for all of
    them. The first split also takes the attention sink, and the last to end merges them all.
    """
    SLOT_SIZE: tl.constexpr = 2 * NUM_KV_HEADS * HEAD_DIM
    kv_head = tl.program_id(0)
    head_ptr = cache_ptr + kv_head * HEAD_DIM
    offs_q = tl.arange(0, BLOCK_Q)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM
    heads = kv_head * GROUP_SIZE + offs_q % GROUP_SIZE

    if items_ptr is not None:
        pdl_wait()
        num_items = tl.load(num_items_ptr)
    else:
        num_items = tl.num_programs(1)
    for item in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        if items_ptr is not None:
            first_row, tile_rows, request, seq_len, split, num_splits = load_item(items_ptr, item)
            first_partial = item - split
        else:
            first_row = item % num_rows
            tile_rows = 1
            request = tl.load(request_indices_ptr + first_row)
            seq_len = tl.load(positions_ptr + first_row).to(tl.int32) + 1
            split = item // num_rows
            num_keys = tl.minimum(seq_len, WINDOW) if WINDOW else seq_len
            num_splits = count_splits(num_keys, SPLIT_KEYS, max_splits)
            first_partial = first_row * max_splits

        if split < num_splits:
            # Of the keys from `first_key` on, this split takes those from `start` to `end`.
            first_key = tl.maximum(seq_len - tile_rows + 1 - WINDOW, 0) if WINDOW else 0
            origin = first_key
            if items_ptr is not None:
                origin = first_key // BLOCK_N * BLOCK_N
            num_tiles = tl.cdiv(seq_len - origin, BLOCK_N)
            start = origin + num_tiles * split // num_splits * BLOCK_N
            end = tl.minimum(origin + num_tiles * (split + 1) // num_splits * BLOCK_N, seq_len)

            row_max = tl.full((BLOCK_Q,), NO_SCORE, tl.float32)
            if attn_sink_ptr is not None:
                row_max = load_sink(attn_sink_ptr, heads, split == 0)
            row_sum = initial_row_sum(row_max)
            acc = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)

            if items_ptr is None:
                if USE_PDL and PREFETCH:
                    positions = start + tl.arange(0, 128 if WINDOW else 512)
                    ptrs, exists = _key_pointers(
                        head_ptr,
                        pages_ptr,
                        max_pages,
                        request,
                        positions,
                        end,
                        PAGE_SIZE,
                        SLOT_SIZE,
                    )
                    ptrs = tl.where(exists, ptrs, head_ptr)
                    for offset in tl.static_range(0, HEAD_DIM, PREFETCH // 2):
                        _prefetch_to_l2(ptrs + offset)
                        _prefetch_to_l2(ptrs + offset + SLOT_SIZE // 2)
                pdl_wait()

            rows = first_row.to(tl.int64) + offs_q // GROUP_SIZE
            mask_q = offs_q < tile_rows * GROUP_SIZE
            seq_lens = seq_len - tile_rows + 1 + offs_q // GROUP_SIZE
            q_ptrs = q_ptr + (rows * stride_q + heads * HEAD_DIM)[:, None] + offs_d
            q = tl.load(q_ptrs, mask_q[:, None] & mask_d, 0)

            for tile_start in range(start, end, BLOCK_N):
                offs_n = tile_start + tl.arange(0, BLOCK_N)
                key_ptrs, mask_n = _key_pointers(
                    head_ptr, pages_ptr, max_pages, request, offs_n, end, PAGE_SIZE, SLOT_SIZE
                )
                if WINDOW:
                    mask_n &= offs_n >= first_key
                key_ptrs = key_ptrs[:, None] + offs_d
                mask_kv = mask_n[:, None] & mask_d
                keys = tl.load(key_ptrs, mask_kv, 0).to(q.dtype)
                values = tl.load(key_ptrs + SLOT_SIZE // 2, mask_kv, 0).to(q.dtype)
                visible = offs_n[None, :] < seq_lens[:, None]
                if WINDOW:
                    visible &= offs_n[None, :] >= (seq_lens - WINDOW)[:, None]
                row_max, row_sum, acc = attend_tile(
                    q, keys, values, visible, HEAD_DIM**-0.5, row_max, row_sum, acc
                )

            out = acc / row_sum[:, None]
            out_ptrs = out_ptr + ((rows * NUM_KV_HEADS * GROUP_SIZE + heads) * HEAD_DIM)[:, None]
            out_ptrs += offs_d
            if num_splits == 1:
                tl.store(out_ptrs, out, mask_q[:, None] & mask_d)
            elif partials_ptr is not None:
                first_unit = first_partial * NUM_KV_HEADS + kv_head
                first_indices = first_unit * BLOCK_Q + offs_q
                indices = first_indices + split * NUM_KV_HEADS * BLOCK_Q
                tl.store(partials_ptr + indices[:, None] * BLOCK_D + offs_d, out, mask_q[:, None])
                tl.store(lse_ptr + indices, row_max + tl.log(row_sum), mask_q)
                tl.debug_barrier()  # one thread announces the stores of all
                if tl.atomic_add(counters_ptr + first_unit, 1) == num_splits - 1:
                    tl.store(counters_ptr + first_unit, 0)
                    merged = _merge_partials(
                        partials_ptr,
                        lse_ptr,
                        first_indices,
                        NUM_KV_HEADS * BLOCK_Q,
                        num_splits,
                        mask_q,
                        BLOCK_D,
                    )
                    tl.store(out_ptrs, merged, mask_q[:, None] & mask_d)


def _shared_bytes(tiling: Tiling, block_d: int, q_bytes: int, kv_bytes: int) -> int:
    """A bound on the kernel's shared memory, from the bytes of an element of q and of the cache."""
    # Async MMA needs 64 queries of 16 bits, and reads one tile while the next one arrives.
    uses_async_mma = current_gpu().has_async_mma and tiling.block_q >= 64 and q_bytes == 2
    bytes_per_element = 2 * kv_bytes if uses_async_mma else kv_bytes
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
    tiling = replace(tiling, block_q=max(tiling.block_q, min_block_q))
    while _shared_bytes(tiling, block_d, q_bytes, kv_bytes) > current_gpu().shared_bytes:
        if tiling.block_q > max(min_block_q, tiling.block_n):
            tiling = replace(tiling, block_q=tiling.block_q // 2)
        elif tiling.block_n > MIN_DOT_SIZE:
            tiling = replace(tiling, block_n=tiling.block_n // 2)
        else:  # there is no smaller tile, and Triton will say so if this one is too large
            break
    return tiling


def grouped_query(q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
    """Kernels here read the positions and the page table before their PDL wait.

    That is safe because a GEMM makes q, and lets no kernel start until all earlier ones have ended.
    """
    num_rows, num_heads, head_dim = q.shape
    is_listed = num_rows > (MAX_UNLISTED_WINDOW_ROWS if kv.window else MAX_UNLISTED_ROWS)
    if is_listed and cuda_grouped_query.supports(q, kv):
        return cuda_grouped_query.run(q, kv, attn_sink)

    num_kv_heads = kv.cache.shape[2]
    group_size = num_heads // num_kv_heads
    block_d = max(MIN_DOT_SIZE, next_power_of_2(head_dim))
    tiling = LISTED_TILING if is_listed else ROW_TILING
    tiling = _fit_tiling(tiling, group_size, block_d, q.element_size(), kv.cache.element_size())

    work = None
    max_splits = 1
    if is_listed:
        tile_rows = tiling.block_q // group_size
        work = plan_work(kv, tile_rows)
        max_split_items = work.max_split_items
        num_programs = cdiv(num_rows, tile_rows) + MIN_LISTED_PROGRAMS
    else:
        splits_to_fill_gpu = 2 * PROGRAMS_TO_FILL_GPU // (next_power_of_2(num_rows) * num_kv_heads)
        max_splits = min(max(1, splits_to_fill_gpu), MAX_SPLITS.value)
        num_programs = max_split_items = num_rows * max_splits

    partials = lse = counters = None
    if not kv.window or kv.window >= 2 * SPLIT_KEYS:
        num_units = next_power_of_2(max_split_items * num_kv_heads)
        partials = q.new_empty(num_units, tiling.block_q, block_d, dtype=torch.float32)
        lse = partials.new_empty(num_units, tiling.block_q)
        counters = arrival_counters(q.device, num_units)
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
        items_ptr=work.items if work else None,
        num_items_ptr=work.num_items if work else None,
        request_indices_ptr=kv.page_table.request_indices,
        positions_ptr=kv.positions,
        num_rows=num_rows,
        max_splits=max_splits,
        partials_ptr=partials,
        lse_ptr=lse,
        counters_ptr=counters,
        WINDOW=kv.window or 0,
        PAGE_SIZE=kv.page_table.page_size,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        BLOCK_Q=tiling.block_q,
        BLOCK_D=block_d,
        BLOCK_N=tiling.block_n,
        SPLIT_KEYS=SPLIT_KEYS,
        PREFETCH=PREFETCH,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return out
