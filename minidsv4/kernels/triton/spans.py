# mypy: allow-untyped-defs, allow-incomplete-defs
"""From a step's spans to its rows, and back. The table is small, so each program reads it whole."""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.spans import Rows, SpanTable
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait


@triton.jit(do_not_specialize=["size", "only_replay"])
def expand_spans_kernel(
    span_requests_ptr,
    num_rows_ptr,
    num_skipped_ptr,
    num_rebuilding_ptr,
    num_computed_ptr,
    request_indices_ptr,
    positions_ptr,
    full_write_positions_ptr,
    row_indices_ptr,
    span_offsets_ptr,
    size,
    only_replay,  # 0 or 1
    MAX_SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid (spans). A program writes its span's rows, and the last program the padding."""
    pdl_wait()
    span = tl.program_id(0)
    num_rows = tl.load(num_rows_ptr + span)
    is_real = span < MAX_SPANS - 1
    if is_real & (num_rows == 0):
        return
    spans = tl.arange(0, triton.next_power_of_2(MAX_SPANS))
    earlier_rows = tl.sum(tl.load(num_rows_ptr + spans, spans < span, 0))
    earlier_dropped = only_replay * tl.sum(tl.load(num_skipped_ptr + spans, spans < span, 0))
    num_dropped = only_replay * tl.load(num_skipped_ptr + span)
    num_rebuilding = tl.load(num_rebuilding_ptr + span)
    request = tl.load(span_requests_ptr + span)
    first_position = tl.load(num_computed_ptr + request)

    first = earlier_rows - earlier_dropped
    end = tl.minimum(tl.where(is_real, first + num_rows - num_dropped, size), size)
    for start in range(first, end, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        mask = rows < end
        offsets = rows - first + num_dropped  # within the span
        positions = tl.where(is_real, first_position + offsets, 0)
        full_write_positions = tl.where(offsets < num_rebuilding, -1, positions)
        tl.store(request_indices_ptr + rows, request, mask)
        tl.store(positions_ptr + rows, positions, mask)
        tl.store(full_write_positions_ptr + rows, full_write_positions, mask)
        tl.store(row_indices_ptr + rows, tl.where(is_real, earlier_rows + offsets, 0), mask)
        tl.store(span_offsets_ptr + rows, tl.where(is_real, offsets, 0), mask)


def expand_spans(spans: SpanTable, num_computed: Tensor, size: int, only_replay: bool) -> Rows:
    # Allocated apart, so that each is aligned to 16 bytes, as the kernels were compiled to expect.
    rows = Rows(
        request_indices=num_computed.new_empty(size),
        positions=num_computed.new_empty(size),
        full_write_positions=num_computed.new_empty(size),
        row_indices=num_computed.new_empty(size),
        span_offsets=num_computed.new_empty(size),
    )
    max_spans = spans.num_rows.shape[0]
    launch(
        expand_spans_kernel,
        (max_spans,),
        span_requests_ptr=spans.request_indices,
        num_rows_ptr=spans.num_rows,
        num_skipped_ptr=spans.num_skipped,
        num_rebuilding_ptr=spans.num_rebuilding,
        num_computed_ptr=num_computed,
        request_indices_ptr=rows.request_indices,
        positions_ptr=rows.positions,
        full_write_positions_ptr=rows.full_write_positions,
        row_indices_ptr=rows.row_indices,
        span_offsets_ptr=rows.span_offsets,
        size=size,
        only_replay=int(only_replay),
        MAX_SPANS=max_spans,
        BLOCK=512,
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
