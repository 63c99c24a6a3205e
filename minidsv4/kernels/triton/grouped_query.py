# mypy: allow-untyped-defs, allow-incomplete-defs
"""Paged grouped-query attention, causal and with an optional sliding window."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.attention import MAX_SPLITS, empty_splits, merge_splits
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, launch, pdl_wait
from minidsv4.kernels.triton.online_softmax import NO_SCORE, attend_tile, initial_row_sum, load_sink
from minidsv4.kernels.triton.paging import find_slots

PREFILL_ROWS = 512  # more rows than this are mostly a prefill's
PREFILL_QUERIES = 64  # in a prefill's tile
MIN_DOT_SIZE = 16  # of each axis of a tile product
SCRATCH_BYTES = 1024  # of shared memory, for slots and reductions


@triton.jit(
    do_not_specialize=["num_rows", "max_pages"], do_not_specialize_on_alignment=["pages_ptr"]
)
def grouped_query_kernel(
    q_ptr,
    stride_q,
    num_rows,
    attn_sink_ptr,
    out_ptr,
    lse_ptr,
    cache_ptr,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    positions_ptr,
    WINDOW: tl.constexpr,  # 0 for none
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each KV head
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (row tiles, KV heads, splits). A program owns one KV head's queries in BLOCK_M rows.

    Those of one request share each tile of BLOCK_N keys, so it is read once for all of them. The
    splits take the tiles in turn. The first also takes the attention sink.
    """
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    offs_q = tl.arange(0, BLOCK_M * BLOCK_H)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM
    heads = kv_head * GROUP_SIZE + offs_q % BLOCK_H
    mask_h = offs_q % BLOCK_H < GROUP_SIZE
    sink = tl.full(offs_q.shape, NO_SCORE, tl.float32)
    if attn_sink_ptr is not None:
        sink = load_sink(attn_sink_ptr, heads, mask_h & (split == 0))

    pdl_wait()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + offs_q // BLOCK_H
    mask_q = mask_h & (rows < num_rows)
    split_indices = (rows * NUM_KV_HEADS * GROUP_SIZE + heads) * num_splits + split
    q_ptrs = q_ptr + (rows * stride_q + heads * HEAD_DIM)[:, None] + offs_d
    q = tl.load(q_ptrs, mask_q[:, None] & mask_d, 0)
    pending_requests = tl.load(request_indices_ptr + rows, mask_q, -1)
    seq_lens = tl.load(positions_ptr + rows, mask_q, 0).to(tl.int32) + 1

    # One pass for each request that has rows in the tile.
    while tl.max(pending_requests) >= 0:
        request = tl.max(pending_requests)
        in_request = pending_requests == request
        end = tl.max(tl.where(in_request, seq_lens, 0))
        first = 0
        if WINDOW:
            first = tl.maximum(tl.min(tl.where(in_request, seq_lens, end)) - WINDOW, 0)

        row_max = sink
        row_sum = initial_row_sum(sink)
        acc = tl.zeros(q.shape, tl.float32)
        for start in range(first + split * BLOCK_N, end, num_splits * BLOCK_N):
            offs_n = start + tl.arange(0, BLOCK_N)
            slots = find_slots(
                offs_n, offs_n < end, pages_ptr, max_pages, request, PAGE_SIZE, PAGE_SIZE
            )
            key_indices = slots.to(tl.int64)[:, None] * 2 * NUM_KV_HEADS + kv_head
            key_ptrs = cache_ptr + key_indices * HEAD_DIM + offs_d
            mask_kv = (slots[:, None] >= 0) & mask_d
            distance = seq_lens[:, None] - offs_n[None, :]  # 1 for the query's own position
            keys = tl.load(key_ptrs, mask_kv, 0).to(q.dtype)
            values = tl.load(key_ptrs + NUM_KV_HEADS * HEAD_DIM, mask_kv, 0).to(q.dtype)
            visible = (slots[None, :] >= 0) & (distance > 0)
            if WINDOW:
                visible &= distance <= WINDOW
            row_max, row_sum, acc = attend_tile(
                q, keys, values, visible, HEAD_DIM**-0.5, row_max, row_sum, acc
            )

        out_ptrs = out_ptr + split_indices[:, None] * HEAD_DIM + offs_d
        tl.store(out_ptrs, acc / row_sum[:, None], in_request[:, None] & mask_d)
        if lse_ptr is not None:
            tl.store(lse_ptr + split_indices, row_max + tl.log(row_sum), in_request)
        pending_requests = tl.where(in_request, -1, pending_requests)


def _shared_bytes(
    num_queries: int, num_keys: int, block_d: int, q_bytes: int, kv_bytes: int
) -> int:
    """A bound on the kernel's shared memory, from the bytes of an element of q and of the cache."""
    # Async MMA needs 64 queries of 16 bits, and reads one tile while the next one arrives.
    uses_async_mma = current_gpu().has_async_mma and num_queries >= 64 and q_bytes == 2
    bytes_per_element = 2 * kv_bytes if uses_async_mma else kv_bytes
    if kv_bytes != q_bytes:
        bytes_per_element += q_bytes  # the converted copy
    keys_and_values = 2 * num_keys * block_d * bytes_per_element
    queries_and_probs = num_queries * (block_d + num_keys) * q_bytes
    return keys_and_values + queries_and_probs + SCRATCH_BYTES


@functools.cache
def _fit_tile(
    block_m: int, block_n: int, padded_group: int, block_d: int, q_bytes: int, kv_bytes: int
) -> tuple[int, int]:
    """(block_m, block_n), with the longer side halved until the tile fits in shared memory."""
    while True:
        num_queries = max(MIN_DOT_SIZE, block_m * padded_group)
        needed = _shared_bytes(num_queries, block_n, block_d, q_bytes, kv_bytes)
        if needed <= current_gpu().shared_bytes:
            return block_m, block_n
        if block_m > 1 and num_queries > block_n:
            block_m //= 2
        elif block_n > MIN_DOT_SIZE:
            block_n //= 2
        else:  # there is no smaller tile, and Triton will say so if this one is too large
            return block_m, block_n


def grouped_query(q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
    num_rows, num_heads, head_dim = q.shape
    num_kv_heads = kv.cache.shape[2]
    group_size = num_heads // num_kv_heads
    padded_group = next_power_of_2(group_size)
    block_m = max(1, PREFILL_QUERIES // padded_group) if num_rows > PREFILL_ROWS else 1
    # If heads are small, a decode row takes a window of 128 in one tile, and needs no merge.
    has_small_heads = head_dim * q.element_size() <= 128
    block_n = 128 if kv.window and block_m == 1 and has_small_heads else 64
    block_d = max(MIN_DOT_SIZE, next_power_of_2(head_dim))
    block_m, block_n = _fit_tile(
        block_m, block_n, padded_group, block_d, q.element_size(), kv.cache.element_size()
    )

    programs_per_split = next_power_of_2(num_rows) * num_kv_heads
    num_key_tiles = cdiv(kv.window, block_n) if kv.window else MAX_SPLITS
    splits = empty_splits(q, 2 * PROGRAMS_TO_FILL_GPU // programs_per_split, num_key_tiles)
    num_splits = splits.out.shape[2]
    launch(
        grouped_query_kernel,
        (cdiv(num_rows, block_m), num_kv_heads, num_splits),
        q_ptr=q,
        stride_q=q.stride(0),
        num_rows=num_rows,
        attn_sink_ptr=attn_sink,
        out_ptr=splits.out,
        lse_ptr=splits.lse,
        cache_ptr=kv.cache,
        pages_ptr=kv.page_table.pages,
        max_pages=kv.page_table.pages.shape[1],
        request_indices_ptr=kv.page_table.request_indices,
        positions_ptr=kv.positions,
        WINDOW=kv.window or 0,
        PAGE_SIZE=kv.page_table.page_size,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_H=max(MIN_DOT_SIZE // block_m, padded_group),
        BLOCK_D=block_d,
        BLOCK_N=block_n,
        num_stages=2,
    )
    return merge_splits(splits)
