"""What researchers can ask for besides tokens: logits, hidden states, and the routed experts."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

ByPosition = dict[int, Tensor]


@dataclass
class Trace:
    """One request's values, on the CPU. A position that runs again replaces its value.

    So the rows of rejected proposals leave nothing behind, except beyond the request's end.
    """

    logits: ByPosition = field(default_factory=dict)
    hidden_states: dict[int, ByPosition] = field(default_factory=lambda: defaultdict(dict))
    topk_ids: dict[int, ByPosition] = field(default_factory=lambda: defaultdict(dict))  # by layer

    def stacked_logits(self, positions: range) -> Tensor:
        return _stack(self.logits, positions, torch.nan)

    def stacked_hidden_states(self, positions: range) -> dict[int, Tensor]:
        """By layer. A position that replay skipped is NaN."""
        layers = self.hidden_states.items()
        return {layer_id: _stack(rows, positions, torch.nan) for layer_id, rows in layers}

    def stacked_experts(self, positions: range) -> Tensor:
        """[positions, layers, topk]. A position that replay skipped has -1."""
        layers = sorted(self.topk_ids)
        return torch.stack([_stack(self.topk_ids[i], positions, -1) for i in layers], 1)


def _stack(rows: ByPosition, positions: range, missing: float) -> Tensor:
    filler = torch.full_like(next(iter(rows.values())), missing)
    if not positions:
        return filler.new_empty(0, *filler.shape)
    return torch.stack([rows.get(position, filler) for position in positions])
