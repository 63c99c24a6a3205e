"""One decode that passes through several routings, and what the expert cache did under each.

The routing goes by position, so a server needs no restart and no other request to change it.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from minidsv4.bench.offload.routing import ExpertIds, Routing
from minidsv4.bench.results import CaseError
from minidsv4.bench.sizes import Steps


@dataclass(frozen=True)
class Phase:
    routing: Routing
    steps: Steps


@dataclass(frozen=True)
class CacheCounts:
    """Totals since the engine's start."""

    steps: float
    hits: float
    misses: float
    bytes_moved: float


@dataclass(frozen=True)
class PhaseResult:
    """Of the timed steps. Seconds and bytes are those of one step."""

    routing: Routing
    seconds: float
    hit_rate: float
    bytes_moved: float


@dataclass(frozen=True)
class PhasedDecode:
    prompt_length: int
    phases: list[Phase]
    # A server runs on while it is asked for its counts. So each routing goes on for this many steps
    # after its timed ones, and the counts hold none of the next phase's.
    num_extra_steps: int = 0

    @property
    def num_output_tokens(self) -> int:
        """The prefill gives the first."""
        return 1 + sum(map(self._num_steps, self.phases))

    def trace(self, background: ExpertIds) -> ExpertIds:
        """A copy of a trace [requests, positions, layers, topk], with the phases written in."""
        topk_ids = background.copy()
        start = self.prompt_length
        for phase in self.phases:
            num_steps = self._num_steps(phase)
            assert start + num_steps <= topk_ids.shape[1]
            # Any index may fall to a request, so those that the batch leaves over repeat it.
            requests = np.arange(len(topk_ids)) % phase.routing.num_requests
            topk_ids[:, start : start + num_steps] = phase.routing.take(num_steps)[requests]
            start += num_steps
        return topk_ids

    def measure(
        self, output_lengths: Iterator[int], read_counts: Callable[[], CacheCounts]
    ) -> Iterator[PhaseResult]:
        """Each phase's result as soon as it ends. `output_lengths` yields as tokens arrive."""
        first_token = 1
        for phase in self.phases:
            start_token = first_token + phase.steps.warm_up
            start_length = _wait_for(output_lengths, start_token)
            start_time = time.perf_counter()
            before = read_counts()
            end_length = _wait_for(output_lengths, start_token + phase.steps.timed)
            seconds = time.perf_counter() - start_time
            after = read_counts()

            hits = after.hits - before.hits
            num_lookups = hits + after.misses - before.misses
            if not num_lookups:
                raise CaseError(f"the cache counted no lookup under {phase.routing.label}")
            yield PhaseResult(
                routing=phase.routing,
                seconds=seconds / (end_length - start_length),
                hit_rate=hits / num_lookups,
                bytes_moved=(after.bytes_moved - before.bytes_moved) / (after.steps - before.steps),
            )
            first_token += self._num_steps(phase)

    def _num_steps(self, phase: Phase) -> int:
        return phase.steps.warm_up + phase.steps.timed + self.num_extra_steps


def _wait_for(output_lengths: Iterator[int], num_tokens: int) -> int:
    for length in output_lengths:
        if length >= num_tokens:
            return length
    raise CaseError(f"the answer ended before its token {num_tokens}")
