# mypy: allow-untyped-defs, allow-incomplete-defs
"""From a step's spans to its rows, and back. The table is small, so each program reads it whole."""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.spans import Rows, SpanTable
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait


@triton.jit(do_not_specialize=["only_replay"])
def expand_spans_kernel(
    span_requests_ptr,
    num_rows_ptr,
    num_skipped_ptr,
    num_computed_ptr,
    request_indices_ptr,
    positions_ptr,
    row_indices_ptr,
    only_replay,  # 0 or 1
    MAX_SPANS: tl.constexpr,
):
    """Grid (rows). One warp finds the span of its row by a prefix sum over all spans."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    spans = tl.arange(0, triton.next_power_of_2(MAX_SPANS))
    mask = spans < MAX_SPANS
    requests = tl.load(span_requests_ptr + spans, mask, 0)
    num_rows = tl.load(num_rows_ptr + spans, mask, 0)
    num_taken = num_rows - only_replay * tl.load(num_skipped_ptr + spans, mask, 0)

    # A span's taken rows are its last, so count back from its end.
    from_end = tl.cumsum(num_taken) - row
    # At most one span has the row, so a masked sum picks its value, and gives 0 for padding.
    has_row = (from_end > 0) & (from_end <= num_taken)
    tl.store(request_indices_ptr + row, tl.sum(tl.where(has_row, requests, 0)))
    positions = tl.load(num_computed_ptr + requests, has_row, 0) + num_rows - from_end
    tl.store(positions_ptr + row, tl.sum(tl.where(has_row, positions, 0)))
    row_indices = tl.cumsum(num_rows) - from_end
    tl.store(row_indices_ptr + row, tl.sum(tl.where(has_row, row_indices, 0)))


def expand_spans(spans: SpanTable, num_computed: Tensor, size: int, only_replay: bool) -> Rows:
    # Allocated apart, so that each is aligned to 16 bytes, as the kernels were compiled to expect.
    rows = Rows(
        request_indices=num_computed.new_empty(size),
        positions=num_computed.new_empty(size),
        row_indices=num_computed.new_empty(size),
    )
    launch(
        expand_spans_kernel,
        (size,),
        span_requests_ptr=spans.request_indices,
        num_rows_ptr=spans.num_rows,
        num_skipped_ptr=spans.num_skipped,
        num_computed_ptr=num_computed,
        request_indices_ptr=rows.request_indices,
        positions_ptr=rows.positions,
        row_indices_ptr=rows.row_indices,
        only_replay=int(only_replay),
        MAX_SPANS=spans.num_rows.shape[0],
        num_warps=1,
    )
    return rows


@triton.jit(do_not_specialize=["stride_tokens", "num_elements"])
def token_history_kernel(
    token_ids_ptr,
    stride_tokens,
    request_indices_ptr,
    positions_ptr,
    out_ptr,
    num_elements,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid (tiles of the flattened result). Each thread gathers one token."""
    pdl_wait()
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offs < num_elements
    rows = offs // LENGTH
    positions = tl.load(positions_ptr + rows, mask, -1) - offs % LENGTH
    requests = tl.load(request_indices_ptr + rows, mask, 0)
    tokens = tl.load(token_ids_ptr + requests * stride_tokens + positions, positions >= 0, -1)
    tl.store(out_ptr + offs, tokens, mask)


def token_history(
    token_ids: Tensor, request_indices: Tensor, positions: Tensor, length: int
) -> Tensor:
    out = token_ids.new_empty(positions.shape[0], length)
    block = 128
    launch(
        token_history_kernel,
        (cdiv(out.numel(), block),),
        token_ids_ptr=token_ids,
        stride_tokens=token_ids.stride(0),
        request_indices_ptr=request_indices,
        positions_ptr=positions,
        out_ptr=out,
        num_elements=out.numel(),
        LENGTH=length,
        BLOCK=block,
    )
    return out


@triton.jit(do_not_specialize=["stride_tokens"])
def accept_tokens_kernel(
    sampled_ptr,
    span_requests_ptr,
    num_rows_ptr,
    num_unsampled_ptr,
    token_ids_ptr,
    stride_tokens,
    num_computed_ptr,
    out_ptr,
    MAX_SPANS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """Grid (spans). One warp compares all of a span's sampled tokens with its proposals at once."""
    pdl_wait()
    span = tl.program_id(0).to(tl.int64)
    spans = tl.arange(0, triton.next_power_of_2(MAX_SPANS))
    earlier_rows = tl.load(num_rows_ptr + spans, spans < span, 0)
    earlier_unsampled = tl.load(num_unsampled_ptr + spans, spans < span, 0)
    first_index = tl.sum(earlier_rows - earlier_unsampled)

    request = tl.load(span_requests_ptr + span)
    num_unsampled = tl.load(num_unsampled_ptr + span)
    num_sampled = tl.load(num_rows_ptr + span) - num_unsampled
    first_position = tl.load(num_computed_ptr + request) + num_unsampled

    offs = tl.arange(0, BLOCK_TOKENS)
    mask = offs < num_sampled
    next_token_ptrs = token_ids_ptr + request * stride_tokens + first_position + offs + 1
    chosen = tl.load(sampled_ptr + first_index + offs, mask, -1)
    proposed = tl.load(next_token_ptrs, mask, 0)
    num_kept = tl.min(tl.where(mask & (chosen != proposed), offs + 1, num_sampled))

    tl.store(next_token_ptrs, chosen, offs < num_kept)
    tl.store(num_computed_ptr + request, first_position + num_kept)
    tl.store(out_ptr + 2 * span, first_index)
    tl.store(out_ptr + 2 * span + 1, num_kept)


def accept_tokens(
    sampled: Tensor,
    spans: SpanTable,
    num_spans: int,
    token_ids: Tensor,
    num_computed: Tensor,
    max_sampled: int,
) -> Tensor:
    out = num_computed.new_empty(num_spans, 2)
    launch(
        accept_tokens_kernel,
        (num_spans,),
        sampled_ptr=sampled,
        span_requests_ptr=spans.request_indices,
        num_rows_ptr=spans.num_rows,
        num_unsampled_ptr=spans.num_unsampled,
        token_ids_ptr=token_ids,
        stride_tokens=token_ids.stride(0),
        num_computed_ptr=num_computed,
        out_ptr=out,
        MAX_SPANS=spans.num_rows.shape[0],
        # At least a warp's width, so that one compiled kernel serves every usual `max_sampled`.
        BLOCK_TOKENS=max(32, next_power_of_2(max_sampled)),
        num_warps=1,
    )
    return out
