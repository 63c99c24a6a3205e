"""How many proposals a step verifies, and which. The text never depends on either."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

PROBE_EVERY = 64  # steps without a draft, after which one is made to see whether it pays again


def allot(worth: Tensor, budget: Tensor) -> Tensor:
    """How many of each request's proposals are among the `budget` worthiest. Runs on the device."""
    order = worth.flatten().sort(descending=True, stable=True).indices
    wins = torch.arange(len(order), device=order.device) < budget
    return torch.empty_like(wins).scatter_(0, order, wins).view(worth.shape).sum(1)


@dataclass
class RowBudget:
    """Maximises expected tokens over step time. It looks at earlier steps only, so the host never waits."""

    block: int
    fixed: int | None = None  # proposals per request, if the user chose
    step_seconds: dict[int, float] = field(default_factory=dict)  # by rows
    draft_seconds: dict[int, float] = field(default_factory=dict)  # by requests
    recent: deque[list[float]] = field(default_factory=lambda: deque(maxlen=64))
    promised: float = 1.0  # against `delivered`, this corrects a confidence head that is too sure
    delivered: float = 1.0
    idle: int = 0

    def choose(self, requests: int) -> int:
        most = requests * self.block
        if self.fixed:
            return min(requests * self.fixed, most)
        if not self.recent:
            return most
        worth = np.sort(np.ravel(self.recent))[::-1] * min(1.0, self.delivered / self.promised)
        budgets = np.array(
            [
                0,
                *(rows - requests for rows in self.step_seconds if 0 < rows - requests < most),
                most,
            ]
        )
        accepted = np.interp(
            budgets / most * len(worth), range(len(worth) + 1), np.append(0, worth.cumsum())
        )
        seconds = _seconds(self.step_seconds, requests + budgets) + _seconds(
            self.draft_seconds, requests
        ) * (budgets > 0)
        budget = int(budgets[np.argmax((1 + accepted / len(self.recent)) / seconds)])
        self.idle = 0 if budget else (self.idle + 1) % PROBE_EVERY
        return budget if budget or self.idle else requests

    def observe(self, worth: list[list[float]], budget: int, accepted: int) -> None:
        self.recent.extend(worth)
        self.promised = (
            0.95 * self.promised + float(np.sort(np.ravel(worth))[-budget:].sum()) + 0.05
        )
        self.delivered = 0.95 * self.delivered + accepted + 0.05


def _seconds(table: dict[int, float], size: np.ndarray | int) -> np.ndarray:
    """Beyond the table, time is taken to grow with size."""
    return np.interp(size, list(table), list(table.values())) * np.maximum(1, size / max(table))
