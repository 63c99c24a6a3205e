# mypy: allow-untyped-defs, allow-incomplete-defs
"""The lightning indexer. Kernels read `counts` on the device, so their work follows the context."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.cuda import index_scores as cuda_scores
from minidsv4.kernels.cuda import topk_entries as cuda_topk
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.indexer import Candidates
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.dot import dot
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, launch, pdl_wait
from minidsv4.kernels.triton.paging import find_slots
from minidsv4.kernels.triton.quantization import load_dequantized
from minidsv4.kernels.triton.radix_select import (
    count_at_least,
    find_threshold,
    load_keys,
    write_shortlist,
)


def _candidate_arguments(candidates: Candidates | None) -> dict[str, Any]:
    """The kernel arguments that `_entries_at` takes."""
    if candidates is None:
        return dict(block_ids_ptr=None, MAX_BLOCKS=0, BLOCK_SIZE=0)
    block_ids = candidates.block_ids
    return dict(
        block_ids_ptr=block_ids, MAX_BLOCKS=block_ids.shape[1], BLOCK_SIZE=candidates.block_size
    )


@triton.jit
def _entries_at(
    columns, mask, row, block_ids_ptr, MAX_BLOCKS: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """The entries that columns of a row's scores stand for. Without candidates, the same."""
    entries = columns
    if block_ids_ptr is not None:
        block_ids = tl.load(block_ids_ptr + row * MAX_BLOCKS + columns // BLOCK_SIZE, mask, 0)
        entries = block_ids * BLOCK_SIZE + columns % BLOCK_SIZE
    return entries


@triton.jit(
    do_not_specialize=["num_rows", "max_pages", "min_count"],
    do_not_specialize_on_alignment=["pages_ptr"],
)
def index_scores_kernel(
    head_weights_ptr,
    q_data_ptr,
    q_scale_ptr,
    key_data_ptr,
    key_scale_ptr,
    pages_ptr,
    max_pages,
    request_indices_ptr,
    counts_ptr,
    min_count,
    scores_ptr,
    stride_scores,
    num_rows,
    block_ids_ptr,
    MAX_BLOCKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
    DOT_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (row tiles, splits). A program owns all heads of BLOCK_M rows.

    The splits take the tiles of BLOCK_N keys in turn. Rows of one request share a tile of keys,
    whose dequantisation would otherwise be most of the work. With candidates, BLOCK_M is 1.
    """
    pdl_wait()
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_m = first_row + tl.arange(0, BLOCK_M)
    offs_q = first_row * NUM_HEADS + tl.arange(0, BLOCK_M * NUM_HEADS)
    mask_q = offs_q < num_rows * NUM_HEADS
    q = load_dequantized(q_data_ptr, q_scale_ptr, offs_q, mask_q, HEAD_DIM, 0, HEAD_DIM, FORMAT)
    q = q.to(DOT_DTYPE)
    head_weights = tl.load(head_weights_ptr + offs_q, mask_q, 0)
    pending_requests = tl.load(request_indices_ptr + offs_m, offs_m < num_rows, -1)
    counts = tl.load(counts_ptr + offs_m, offs_m < num_rows, 0).to(tl.int32)
    counts = tl.where(counts >= min_count, counts, 0)

    # One pass for each request that has rows in the tile.
    while tl.max(pending_requests) >= 0:
        request = tl.max(pending_requests)
        request_counts = tl.where(pending_requests == request, counts, 0)
        end = tl.max(request_counts)
        for start in range(tl.program_id(1) * BLOCK_N, end, tl.num_programs(1) * BLOCK_N):
            offs_n = start + tl.arange(0, BLOCK_N)
            mask_n = offs_n < end
            entries = _entries_at(offs_n, mask_n, first_row, block_ids_ptr, MAX_BLOCKS, BLOCK_SIZE)
            slots = find_slots(entries, mask_n, pages_ptr, max_pages, request, PAGE_SIZE, PAGE_SIZE)
            keys = load_dequantized(
                key_data_ptr, key_scale_ptr, slots, slots >= 0, HEAD_DIM, 0, HEAD_DIM, FORMAT
            )
            logits = dot(keys.to(DOT_DTYPE), q.T)  # [keys, rows · heads]
            weighted = tl.maximum(logits, 0) * head_weights[None, :]
            scores = tl.sum(weighted.reshape(BLOCK_N, BLOCK_M, NUM_HEADS), 2)
            scores_ptrs = scores_ptr + offs_m[None, :] * stride_scores + offs_n[:, None]
            tl.store(scores_ptrs, scores, offs_n[:, None] < request_counts[None, :])
        pending_requests = tl.where(pending_requests == request, -1, pending_requests)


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
    if cuda_scores.supports(q, keys):
        cuda_scores.run(
            q, head_weights, keys, page_table, counts, min_count, candidates, scores, is_prefill
        )
        return

    num_rows, num_heads = head_weights.shape
    # The tile's shape decides the order of the sum over heads.
    rows_share_keys = (is_prefill or is_batch_invariant()) and not candidates
    block_m = min(4, cdiv(128, num_heads)) if rows_share_keys else 1  # up to 128 query vectors
    block_n = 64
    num_row_tiles = cdiv(num_rows, block_m)
    num_key_tiles = cdiv(scores.shape[1], block_n)
    num_splits = max(1, min(num_key_tiles, 4 * PROGRAMS_TO_FILL_GPU // num_row_tiles))
    # Quantised keys and queries are exact in bfloat16, which Triton's interpreter cannot multiply.
    needs_float32 = head_weights.is_cpu or keys.data.dtype == torch.float32
    launch(
        index_scores_kernel,
        (num_row_tiles, num_splits),
        head_weights_ptr=head_weights,
        q_data_ptr=q.data,
        q_scale_ptr=q.scale,
        key_data_ptr=keys.data,
        key_scale_ptr=keys.scale,
        pages_ptr=page_table.pages,
        max_pages=page_table.pages.shape[1],
        request_indices_ptr=page_table.request_indices,
        counts_ptr=counts,
        min_count=min_count,
        scores_ptr=scores,
        stride_scores=scores.stride(0),
        num_rows=num_rows,
        **_candidate_arguments(candidates),
        PAGE_SIZE=page_table.page_size,
        NUM_HEADS=num_heads,
        HEAD_DIM=keys.width,
        FORMAT=keys.format,
        DOT_DTYPE=tl.float32 if needs_float32 else tl.bfloat16,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )


@triton.jit
def block_scores_kernel(
    scores_ptr,
    stride_scores,
    counts_ptr,
    out_ptr,
    stride_out,
    BLOCK_SIZE: tl.constexpr,
    BLOCKS_PER_TILE: tl.constexpr,
):
    """Grid (rows, splits). The splits take a row's tiles in turn, so few rows fill the GPU too."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(counts_ptr + row).to(tl.int32)
    offs_in_block = tl.arange(0, triton.next_power_of_2(BLOCK_SIZE))[None, :]
    first_block = tl.program_id(1) * BLOCKS_PER_TILE
    num_blocks = tl.cdiv(count, BLOCK_SIZE)
    for start in range(first_block, num_blocks, tl.num_programs(1) * BLOCKS_PER_TILE):
        blocks = start + tl.arange(0, BLOCKS_PER_TILE)
        columns = blocks[:, None] * BLOCK_SIZE + offs_in_block
        mask = (columns < count) & (offs_in_block < BLOCK_SIZE)
        scores = tl.load(scores_ptr + row * stride_scores + columns, mask, -float("inf"))
        is_newest = blocks == (count - 1) // BLOCK_SIZE
        best = tl.where(is_newest, float("inf"), tl.max(scores, 1))
        tl.store(out_ptr + row * stride_out + blocks, best, blocks * BLOCK_SIZE < count)


def block_scores(scores: Tensor, counts: Tensor, block_size: int) -> Tensor:
    num_rows, num_columns = scores.shape
    # Triton compiles a kernel anew for a stride that is no multiple of 16.
    out = scores.new_empty(num_rows, cdiv(num_columns, 16 * block_size) * 16)
    launch(
        block_scores_kernel,
        (num_rows, cdiv(PROGRAMS_TO_FILL_GPU, num_rows)),
        scores_ptr=scores,
        stride_scores=scores.stride(0),
        counts_ptr=counts,
        out_ptr=out,
        stride_out=out.stride(0),
        BLOCK_SIZE=block_size,
        BLOCKS_PER_TILE=256,
    )
    return out


@triton.jit
def topk_entries_kernel(
    scores_ptr,
    shortlist_ptr,  # scratch, shaped like the scores
    stride_scores,
    counts_ptr,
    out_ptr,
    block_ids_ptr,
    MAX_BLOCKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows). A program finds its row's K-th score by radix select, and lists what reaches it.

    It goes through the columns in order, so the result is ascending and ties go to the earlier.
    """
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    scores_ptr += row * stride_scores
    shortlist_ptr += row * stride_scores
    out_ptr += row * K
    count = tl.load(counts_ptr + row).to(tl.int32)
    if count <= K:
        offs_k = tl.arange(0, triton.next_power_of_2(K))
        visible = _entries_at(offs_k, offs_k < count, row, block_ids_ptr, MAX_BLOCKS, BLOCK_SIZE)
        tl.store(out_ptr + offs_k, tl.where(offs_k < count, visible, -1), offs_k < K)
        return

    use_shortlist = count > BLOCK_N
    if use_shortlist:
        count = write_shortlist(scores_ptr, shortlist_ptr, count, K, BLOCK_N)
    first_keys = load_keys(scores_ptr, shortlist_ptr, use_shortlist, 0, count, BLOCK_N)[1]
    threshold = find_threshold(first_keys, scores_ptr, shortlist_ptr, use_shortlist, count, K)
    next_key = tl.maximum(threshold + 1, threshold)  # saturating
    num_above = count_at_least(
        next_key, first_keys, scores_ptr, shortlist_ptr, use_shortlist, count
    )

    ties_left = tl.maximum(K - num_above, 0)
    num_selected = 0
    for start in range(0, count, BLOCK_N):
        columns, keys = load_keys(scores_ptr, shortlist_ptr, use_shortlist, start, count, BLOCK_N)
        is_tie = keys == threshold
        is_early_tie = is_tie & (tl.cumsum(is_tie.to(tl.int32)) <= ties_left)
        is_selected = (keys > threshold) | is_early_tie
        offs_out = num_selected + tl.cumsum(is_selected.to(tl.int32)) - 1
        entries = _entries_at(columns, is_selected, row, block_ids_ptr, MAX_BLOCKS, BLOCK_SIZE)
        tl.store(out_ptr + offs_out, entries, is_selected & (offs_out < K))
        num_selected += tl.sum(is_selected.to(tl.int32))
        ties_left -= tl.sum(is_tie.to(tl.int32))


def topk_entries(
    scores: Tensor, counts: Tensor, candidates: Candidates | None, out: Tensor
) -> None:
    if cuda_topk.supports(scores):
        cuda_topk.run(scores, counts, candidates, out)
        return

    num_rows, k = out.shape
    # The more maxima for each of the k, the shorter the shortlist. But they must fit in registers.
    padded_k = next_power_of_2(k)
    block_n = max(2 * padded_k, min(8 * padded_k, 4096))
    launch(
        topk_entries_kernel,
        (num_rows,),
        scores_ptr=scores,
        shortlist_ptr=torch.empty_like(scores, dtype=torch.int32),
        stride_scores=scores.stride(0),
        counts_ptr=counts,
        out_ptr=out,
        **_candidate_arguments(candidates),
        K=k,
        BLOCK_N=block_n,
        num_warps=8,
    )
