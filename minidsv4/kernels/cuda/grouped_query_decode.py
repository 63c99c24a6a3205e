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
WARP_COUNTS = (4, 8, 16)  # of a CTA; the last takes all of an SM's registers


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

    # All warps should be on the GPU at once, or the later ones cannot load early. Those of one CTA
    # merge faster than splits do. Powers of two keep the variants to those of the warm-up.
    max_heads = next_power_of_2(num_rows) * num_kv_heads
    warps_per_head = WARP_COUNTS[-1] * current_gpu().num_sms // max_heads
    if kv.window:
        warps_per_head = min(warps_per_head, cdiv(kv.window, TILE_KEYS))
    num_warps = max(
        (size for size in WARP_COUNTS if size <= warps_per_head), default=WARP_COUNTS[0]
    )
    num_splits = max(1, min(warps_per_head // num_warps, MAX_SPLITS.value))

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
    partials = q.new_empty(max_heads, num_splits, BLOCK_HEADS, PARTIAL_FLOATS, dtype=torch.float32)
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
        arrival_counters(q.device, max_heads),
    )
    kernel.launch((num_rows * num_kv_heads, num_splits), args)
    return out
