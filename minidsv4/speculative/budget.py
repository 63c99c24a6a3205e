"""How many proposals a step verifies, and which. Neither changes what is sampled.

A proposal's *survival* is the chance that it is accepted: the product of the drafter's confidences
up to it. The host chooses the number of rows, and the device gives them to the likeliest proposals.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

PROBE_INTERVAL = 64  # steps without a draft, after which one is made to see whether it pays again
HISTORY_LENGTH = 64  # drafts from which the next ones' survival is estimated
CALIBRATION_DECAY = 0.95
MISS_DECAY = 0.9


def allot_proposals(survival: Tensor, budget: Tensor) -> Tensor:
    """How many of each request's proposals [requests, block] are among the `budget` likeliest.

    Survival never rises along a block, so these are always its first ones.
    """
    order = survival.flatten().sort(descending=True, stable=True).indices
    is_in_budget = torch.arange(len(order), device=order.device) < budget
    is_chosen = torch.empty_like(is_in_budget).scatter_(0, order, is_in_budget)
    return is_chosen.view(survival.shape).sum(1)


@dataclass(frozen=True)
class StepTimes:
    """Seconds, as measured at start-up."""

    verify: dict[int, float] = field(default_factory=dict)  # by rows
    draft: dict[int, float] = field(default_factory=dict)  # by requests
    miss: float = 0.0  # what an expert adds that the expert cache lacks


@dataclass
class RowBudget:
    """Maximises expected tokens a second. It sees only earlier steps, so the host never waits.

    Its times are rough: they are those of short contexts, without the sampler or any prefill that
    shares the step, and are interpolated between the measured sizes.
    """

    block_size: int
    fixed: int | None = None  # proposals for each request, if the user chose that
    times: StepTimes = field(default_factory=StepTimes)
    history: deque[list[float]] = field(default_factory=lambda: deque(maxlen=HISTORY_LENGTH))
    # Moving sums of acceptances, whose ratio corrects a confidence head that is too sure.
    predicted: float = 1.0
    observed: float = 1.0
    steps_without_draft: int = 0
    misses_per_row: float = 0.0  # a moving average, over steps without a prefill

    def choose(self, num_requests: int) -> int:
        """The number of proposals for so many decoding requests together."""
        max_proposals = num_requests * self.block_size
        if self.fixed:
            return min(num_requests * self.fixed, max_proposals)
        if not self.history:
            return max_proposals
        budget = self._best_budget(num_requests, max_proposals)
        if budget:
            self.steps_without_draft = 0
            return budget
        self.steps_without_draft = (self.steps_without_draft + 1) % PROBE_INTERVAL
        is_probe = self.steps_without_draft == 0
        return num_requests if is_probe else 0

    def observe(self, survival: list[list[float]], budget: int, num_accepted: int) -> None:
        self.history.extend(survival)
        num_predicted = float(np.sort(np.ravel(survival))[-budget:].sum())
        prior = 1 - CALIBRATION_DECAY  # keeps both sums at 1 or more
        self.predicted = CALIBRATION_DECAY * self.predicted + num_predicted + prior
        self.observed = CALIBRATION_DECAY * self.observed + num_accepted + prior

    def observe_misses(self, num_misses: int, num_rows: int) -> None:
        """Rows share the experts that are cached anyway, but each brings misses of its own."""
        self.misses_per_row += (1 - MISS_DECAY) * (num_misses / num_rows - self.misses_per_row)

    def _best_budget(self, num_requests: int, max_proposals: int) -> int:
        # Try no proposals, all of them, and each number that fills a graph exactly.
        fillers = (num_rows - num_requests for num_rows in self.times.verify)
        budgets = np.array([0, *(b for b in fillers if 0 < b < max_proposals), max_proposals])

        # Say that a budget covers 40% of the proposals. Then expect as many acceptances for each
        # request as the likeliest 40% of the recent proposals promised.
        calibration = min(1.0, self.observed / self.predicted)
        survival = np.sort(np.ravel(self.history))[::-1] * calibration
        accepted_of_best = np.append(0, survival.cumsum())
        num_verified = budgets / max_proposals * len(survival)
        accepted = np.interp(num_verified, range(len(accepted_of_best)), accepted_of_best)
        tokens_per_request = 1 + accepted / len(self.history)

        num_rows = num_requests + budgets
        miss_seconds = num_rows * self.misses_per_row * self.times.miss
        verify_seconds = _interpolate(self.times.verify, num_rows) + miss_seconds
        draft_seconds = np.where(budgets > 0, _interpolate(self.times.draft, num_requests), 0)
        return int(budgets[np.argmax(tokens_per_request / (verify_seconds + draft_seconds))])


def _interpolate(seconds: dict[int, float], size: np.ndarray | int) -> np.ndarray:
    """Beyond the table, time is taken to grow in proportion to size."""
    within_table = np.interp(size, list(seconds), list(seconds.values()))
    return within_table * np.maximum(1, size / max(seconds))
