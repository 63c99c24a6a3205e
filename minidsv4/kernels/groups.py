"""The compressor's average over a group of positions, under a softmax of their gates.

A position's *state* is its group's average so far, and the log of the softmax's mass. It has the shape of one more
value and gate. So a later step needs only the state at which it starts, and none of the group's raw inputs.
"""

import torch
from torch import Tensor

from minidsv4.batch import Groups
from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.paging import PageMap, lookup

NOTHING = -1e30  # the gate of what is absent


def _merged(items: Tensor) -> Tensor:
    """[rows, items, 2, channels] to [rows, 2, channels]."""
    values, gates = items.unbind(2)
    return torch.stack([(gates.softmax(1) * values).sum(1), gates.logsumexp(1)], 1)


@fused
def average(
    raw: Tensor, ratio: int, ape: Tensor | None, overlaps: bool, position: Tensor, groups: Groups, states: Tensor,
    pages: PageMap,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """From raw [rows, 2, channels], values and gates: the average of each row that ends a group, and each kept state.

    `ape` [ratio, channels] is added to the gates. If groups overlap, one takes the second half of its own channels,
    and the first half of the group before it.
    """
    row, back = (
        torch.arange(len(raw), device=raw.device),
        torch.arange(min(ratio, len(raw)), device=raw.device),
    )
    absent = NOTHING * torch.arange(2, device=raw.device)[:, None]
    if ape is not None:
        raw = torch.stack([raw[:, 0], raw[:, 1] + ape[position % ratio]], 1)

    def state(shift: int) -> Tensor:
        at, own = position - shift, groups.behind - shift
        inside = (back <= torch.minimum(at % ratio, own)[:, None])[..., None, None]
        slot = lookup(torch.minimum(at, at - own - 1).where(own < at % ratio, -1)[:, None], pages)
        items = raw[(row[:, None] - shift - back).clamp(min=0)].where(inside, absent)
        return _merged(
            torch.cat(
                [items, states[slot.clamp(min=0)].where(slot[..., None, None] >= 0, absent)], 1
            )
        )

    own = state(0)
    group = (
        _merged(torch.stack([state(ratio).chunk(2, 2)[0], own.chunk(2, 2)[1]], 1))
        if overlaps
        else own
    )
    return group[:, 0], own
