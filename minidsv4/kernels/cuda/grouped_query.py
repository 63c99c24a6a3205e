"""Launches grouped_query.cu: paged attention over the whole context, for heads of 64 channels."""

import torch
from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.attention import PagedKV
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.work_list import MAX_SPLITS, SPLIT_KEYS, arrival_counters, plan_work

BLOCK_QUERIES = 192
HEAD_DIM = 64
QUERIES_PER_WARP = 16
PARTIAL_FLOATS = HEAD_DIM + 8  # of a query: its channels, and a maximum and a sum from four lanes


def supports(q: Tensor, kv: PagedKV) -> bool:
    _, num_heads, head_dim = q.shape
    return (
        not kv.window
        and head_dim == HEAD_DIM
        and num_heads // kv.cache.shape[2] <= BLOCK_QUERIES
        and q.dtype == kv.cache.dtype == torch.bfloat16
        and current_gpu().is_hopper
    )


def run(q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
    assert attn_sink is None or attn_sink.dtype == torch.float32
    num_rows, num_heads, _ = q.shape
    num_kv_heads = kv.cache.shape[2]
    group_size = num_heads // num_kv_heads
    kernel = runtime.load_kernel(
        "grouped_query",
        BLOCK_QUERIES=BLOCK_QUERIES,
        HEAD_DIM=HEAD_DIM,
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        PAGE_SIZE=kv.page_table.page_size,
        MAX_SPLITS=MAX_SPLITS.value,
        SPLIT_KEYS=SPLIT_KEYS,
        BATCH_INVARIANT=is_batch_invariant(),
    )

    # A work list only costs time if each split of each row can have an SM to itself.
    work = None
    max_partials = num_rows * MAX_SPLITS.value
    num_ctas = max_partials * num_kv_heads
    if num_ctas > current_gpu().num_sms:
        work = plan_work(kv, tile_rows=BLOCK_QUERIES // group_size, programs_per_sm=1)
        max_partials = work.max_partials
        num_ctas = current_gpu().num_sms

    max_split_queries = max_partials * num_kv_heads * BLOCK_QUERIES
    partials = q.new_empty(max_split_queries, PARTIAL_FLOATS, dtype=torch.float32)
    counters = arrival_counters(
        q.device, 1 + next_power_of_2(max_split_queries // QUERIES_PER_WARP)
    )
    out = q.new_empty(q.shape)
    pages = kv.page_table.pages
    args = (
        q,
        q.stride(0),
        attn_sink,
        out,
        kv.cache,
        pages,
        pages.shape[1],
        work.items if work else None,
        work.num_items if work else None,
        kv.page_table.request_indices,
        kv.positions,
        partials,
        counters,
    )
    kernel.launch((num_ctas, 1), args)
    return out
