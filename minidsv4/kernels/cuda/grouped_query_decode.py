"""Launches grouped_query_decode.cu: paged attention for few rows, with heads of 64 channels."""

import torch
from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.work_list import MAX_SPLITS, arrival_counters

HEAD_DIM = 64
BLOCK_HEADS = 8
PARTIAL_FLOATS = HEAD_DIM + 4  # of a head: its channels, a maximum and a sum, and padding
TILE_KEYS = 32  # of a warp
MIN_WARPS = 4
MAX_WARPS = 16  # they take all of an SM's registers
FILL_WARPS = 16
SPLIT_WARPS = 32


def supports(q: Tensor, kv: PagedKV) -> bool:
    _, num_heads, head_dim = q.shape
    return (
        head_dim == HEAD_DIM
        and num_heads // kv.cache.shape[2] <= BLOCK_HEADS
        and q.dtype == kv.cache.dtype == torch.bfloat16
        and current_gpu().is_hopper
    )


def run(q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
    assert attn_sink is None or attn_sink.dtype == torch.float32
    num_rows, num_heads, _ = q.shape
    num_kv_heads = kv.cache.shape[2]

    # Warps merge faster than splits do, so a row gets as many as there is room for.
    max_ctas = next_power_of_2(num_rows * num_kv_heads)
    num_sms = next_power_of_2(current_gpu().num_sms + 1) // 2
    num_warps = max(MIN_WARPS, min(FILL_WARPS * num_sms // max_ctas, MAX_WARPS))
    num_splits = max(1, min(SPLIT_WARPS * num_sms // (max_ctas * num_warps), MAX_SPLITS.value))
    if kv.window:
        window_tiles = cdiv(kv.window, TILE_KEYS)
        num_warps = max(MIN_WARPS, min(num_warps, next_power_of_2(window_tiles)))
        num_splits = min(num_splits, cdiv(window_tiles, num_warps))

    kernel = runtime.load_kernel(
        "grouped_query_decode",
        NUM_WARPS=num_warps,
        MAX_SPLITS=MAX_SPLITS.value,
        HEAD_DIM=HEAD_DIM,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=num_heads // num_kv_heads,
        PAGE_SIZE=kv.page_table.page_size,
        WINDOW=kv.window or 0,
    )
    out = q.new_empty(q.shape)
    partials = q.new_empty(max_ctas, num_splits, BLOCK_HEADS, PARTIAL_FLOATS, dtype=torch.float32)
    pages = kv.page_table.pages
    args = (
        q,
        q.stride(0),
        attn_sink,
        out,
        kv.cache,
        pages,
        pages.shape[1],
        kv.page_table.request_indices,
        kv.positions,
        partials,
        arrival_counters(q.device, max_ctas),
    )
    kernel.launch((num_rows * num_kv_heads, num_splits), args)
    return out
