"""From a step's spans to its rows, and from the rows' sampled tokens back to each request.

`token_ids` is int32 [requests, max positions]: each request's tokens. `num_computed` is int64
[requests]: how many of its positions have been computed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op


@dataclass(frozen=True)
class SpanTable:
    """A step on the device. A span is consecutive rows of one request, from its `num_computed` on.

    Each tensor is int64 [max spans]. Unused spans are zeros, and the last is always unused.
    """

    request_indices: Tensor
    num_rows: Tensor
    num_skipped: Tensor  # so many of the first rows lie before the replay start
    num_rebuilding: Tensor  # so many of the first rows only rebuild window entries
    num_unsampled: Tensor  # so many of the first rows yield no token

    @property
    def is_cuda(self) -> bool:
        return self.num_rows.is_cuda


@dataclass(frozen=True)
class Rows:
    """Each tensor is int64 [rows], and zero for padding."""

    request_indices: Tensor
    positions: Tensor
    full_write_positions: Tensor  # the same, but -1 for a row that only rebuilds window entries
    row_indices: Tensor  # among all rows of the step
    span_offsets: Tensor  # among all rows of its span


@custom_op
def expand_spans(spans: SpanTable, num_computed: Tensor, size: int, only_replay: bool) -> Rows:
    """All rows of the spans, or only those from the replay start on; padded to `size` rows."""
    num_taken = spans.num_rows - spans.num_skipped if only_replay else spans.num_rows
    taken_ends = num_taken.cumsum(0)
    row = torch.arange(size, device=num_computed.device)
    span = torch.searchsorted(taken_ends, row, right=True).clamp_(max=len(taken_ends) - 1)
    # A span's taken rows are its last, so count back from its end.
    from_end = taken_ends[span] - row
    is_real = from_end > 0
    end_positions = num_computed[spans.request_indices] + spans.num_rows
    positions = (end_positions[span] - from_end) * is_real
    span_offsets = (spans.num_rows[span] - from_end) * is_real
    is_rebuilding = is_real & (span_offsets < spans.num_rebuilding[span])
    return Rows(
        request_indices=spans.request_indices[span] * is_real,
        positions=positions,
        full_write_positions=positions.masked_fill(is_rebuilding, -1),
        row_indices=(spans.num_rows.cumsum(0)[span] - from_end) * is_real,
        span_offsets=span_offsets,
    )


@custom_op
def token_history(
    token_ids: Tensor, request_indices: Tensor, positions: Tensor, length: int
) -> Tensor:
    """int32 [rows, length]: each row's token, then those before it; -1 before the start."""
    earlier = positions[:, None] - torch.arange(length, device=token_ids.device)
    return token_ids[request_indices[:, None], earlier].masked_fill_(earlier < 0, -1)


@custom_op
def accept_tokens(
    sampled: Tensor,
    spans: SpanTable,
    num_spans: int,
    token_ids: Tensor,
    num_computed: Tensor,
    max_sampled: int,
) -> Tensor:
    """Verify proposals, and advance each request's `token_ids` and `num_computed`.

    `sampled`, int64 [sampled rows], has at most `max_sampled` tokens for each span. A span keeps
    them up to and including the first that differs from the proposal that its next row ran.
    Rejecting the rest only moves its `num_computed` less far.

    Returns int64 [num_spans, 2]: the span's first index in `sampled`, and how many it keeps.
    """
    request_indices = spans.request_indices[:num_spans]
    num_unsampled = spans.num_unsampled[:num_spans]
    num_sampled = spans.num_rows[:num_spans] - num_unsampled
    first_index = num_sampled.cumsum(0) - num_sampled
    first_position = num_computed[request_indices] + num_unsampled

    offsets = torch.arange(max_sampled, device=sampled.device)
    chosen = sampled[(first_index[:, None] + offsets).clamp_(max=len(sampled) - 1)].int()
    next_places = request_indices[:, None], first_position[:, None] + offsets + 1
    proposed = token_ids[next_places]
    num_accepted = (chosen == proposed).cumprod(1).sum(1)
    num_kept = torch.minimum(num_accepted + 1, num_sampled)

    token_ids[next_places] = torch.where(offsets < num_kept[:, None], chosen, proposed)
    num_computed[request_indices] = first_position + num_kept
    return torch.stack([first_index, num_kept], 1)
