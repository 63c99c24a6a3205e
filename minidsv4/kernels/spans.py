"""From a step's spans to its rows, and from the rows' choices back to each request's tokens and length.

A `plan` has a column for each span: its line, its rows, how many of the first lie before the replay start, and how
many of the first yield no token. A span starts at its line's `length`. The last column is empty.
"""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import fused


@fused
def rows_of(plan: Tensor, length: Tensor, size: int, replay: bool) -> Tensor:
    """[3, size]: the line, position and index among all rows, of all rows or the `replay` rows. Padding is zeros."""
    line, rows, skipped = plan[:3]
    ends, own_ends = rows.cumsum(0), (rows - skipped * replay).cumsum(0)
    index = torch.arange(size, device=plan.device)
    span = torch.searchsorted(own_ends, index, right=True).clamp_(max=len(ends) - 1)
    from_end = own_ends[span] - index
    return torch.stack(
        [line[span], (length[line] + rows)[span] - from_end, ends[span] - from_end]
    ) * (from_end > 0)


@fused
def recent_tokens(tokens: Tensor, line: Tensor, position: Tensor, history: int) -> Tensor:
    """Each row's token, then those before it; -1 before the start."""
    earlier = position[:, None] - torch.arange(history, device=tokens.device)
    return tokens[line[:, None], earlier].masked_fill_(earlier < 0, -1)


@fused
def accept(chosen: Tensor, plan: Tensor, tokens: Tensor, length: Tensor, most: int) -> Tensor:
    """Verification: a span keeps its `chosen` tokens up to the first that differs from what its next row ran.

    Rejecting only moves the length less far. Gives each span's first index in `chosen`, and how many it keeps.
    """
    line, rows, _, unsampled = plan[:4]
    sampled, start, k = (
        rows - unsampled,
        length[line] + unsampled,
        torch.arange(most, device=plan.device),
    )
    first = sampled.cumsum(0) - sampled
    places = line[:, None], start[:, None] + k + 1
    ran, choices = tokens[places], chosen[(first[:, None] + k).clamp_(max=len(chosen) - 1)].int()
    kept = torch.minimum((choices == ran).cumprod(1).sum(1) + 1, sampled)
    tokens[places] = torch.where(k < kept[:, None], choices, ran)
    length[line] = start + kept
    return torch.stack([first, kept], 1)
