"""Runs a step's rows through the drafter and the model: in graphs if the step is small, else eagerly."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from minidsv4.batch import Batch
from minidsv4.engine.graphs import Graphs, Recorder, sizes_up_to
from minidsv4.engine.sampler import Final, Sampler
from minidsv4.engine.state import DeviceState
from minidsv4.engine.step import Step
from minidsv4.mem_cache.pools import BaseSWAKVPool
from minidsv4.mem_cache.translator import SINK
from minidsv4.model.base import Hidden, Model
from minidsv4.speculative.budget import allot
from minidsv4.speculative.dspark import DSpark


class Forward(NamedTuple):
    final: Final | None  # None if no row reached the end of the stack
    worth: Tensor | None  # [decodes, block] each proposal's chance to be accepted


class Runner:
    def __init__(
        self,
        model: Model[Any],
        drafter: DSpark | None,
        pool: BaseSWAKVPool,
        state: DeviceState,
        sampler: Sampler,
    ) -> None:
        self.model, self.drafter, self.state, self.sampler = model, drafter, state, sampler
        self.pool: Any = pool  # of the kind that the model made
        self.longest = state.tokens.shape[1]  # all that a graph can know of a context
        self.quiet = state.ranks.rank > 0
        self.joint: Hidden = ()  # from a front graph to a back graph
        self.drafts = Graphs(self._draft)
        self.wholes = Graphs(lambda rows: self._whole(rows, self.longest))
        self.fronts = Graphs(self._front_into_joint)
        self.backs = Graphs(lambda rows: self._replay(self.joint, rows, self.longest))

    def forward(self, step: Step) -> Forward:
        self.state.load(step)
        self.sampler.load(step)
        worth = self.draft(len(step.decodes)) if step.proposals else None
        if not step.uses_replay_batch:
            return Forward(self.whole(step.rows, step.longest), worth)
        if self.fronts.covers(step.rows):
            self.fronts(step.rows)
            return Forward(self.backs(step.replay_rows) if step.replay_rows else None, worth)
        hidden = self._front(step.rows, step.longest)
        return Forward(
            self._replay(hidden, step.replay_rows, step.longest) if step.replay_rows else None,
            worth,
        )

    def draft(self, requests: int) -> Tensor:
        return (self.drafts if self.drafts.covers(requests) else self._draft)(requests)[
            :requests
        ].clone()

    def whole(self, rows: int, longest: int) -> Final:
        return self.wholes(rows) if self.wholes.covers(rows) else self._whole(rows, longest)

    def _draft(self, requests: int) -> Tensor:
        assert self.drafter
        batch = self.state.draft_batch(requests, self.drafter.block, self.pool)
        line = batch.request[:: self.drafter.block]
        draft = self.drafter(
            batch, self.pool, self.sampler.temperature[line], self.sampler.key[line]
        )
        worth = (
            draft.confidence.sigmoid()
            .nan_to_num_(0)
            .cumprod(1)
            .masked_fill_(line[:, None] == SINK, -1)
        )
        tokens, worth = map(self.state.ranks.broadcast, (draft.tokens, worth))
        self.state.propose(line, tokens, allot(worth, self.state.proposals))
        return worth

    def _whole(self, rows: int, longest: int) -> Final:
        batch = self.state.batch(rows, self.pool, longest, False)
        return self._back(self.model.front(batch, self.pool), batch)

    def _front(self, rows: int, longest: int) -> Hidden:
        return self.model.front(self.state.batch(rows, self.pool, longest, True), self.pool)

    def _front_into_joint(self, rows: int) -> None:
        hidden = self._front(rows, self.longest)
        self.joint = self.joint or tuple(
            torch.zeros_like(x) for x in hidden
        )  # the largest is recorded first
        for buffer, x in zip(self.joint, hidden, strict=True):
            buffer[:rows] = x

    def _replay(self, hidden: Hidden, rows: int, longest: int) -> Final:
        batch = self.state.batch(rows, self.pool, longest, True, replay=True)
        return self._back(tuple(x[batch.source] for x in hidden), batch)

    def _back(self, hidden: Hidden, batch: Batch) -> Final:
        x, *taps = self.model.back(hidden, batch, self.pool)
        if self.drafter:
            self.drafter.write_context(tuple(taps), batch, self.pool)
        return Final(x, batch.request, batch.position)

    def rehearse(self, rows: int) -> None:
        """Make the step `rows` rows of the sink's request, which has no page to write to."""
        self.state.load_spans([(SINK, rows, 0, 0)])

    def capture(
        self, recorder: Recorder[Any], max_rows: int, max_requests: int, replays: bool
    ) -> None:
        stages: list[Graphs[Any]] = (
            [self.wholes, self.fronts, self.backs] if replays else [self.wholes]
        )
        jobs = [(size, stage) for size in reversed(sizes_up_to(max_rows)) for stage in stages]
        if self.drafter:
            jobs += [(size, self.drafts) for size in reversed(sizes_up_to(max_requests))]
        for size, stage in tqdm(jobs, desc="Capturing graphs", delay=1, disable=self.quiet):
            self.rehearse(size)
            stage.record(size, recorder)

    @contextlib.contextmanager
    def without_graphs(self) -> Iterator[None]:
        """For measurements that look into a step from Python."""
        stages: list[Graphs[Any]] = [self.drafts, self.wholes, self.fronts, self.backs]
        for stage in stages:
            stage.sizes = []
        try:
            yield
        finally:
            for stage in stages:
                stage.sizes = sorted(stage.replays)

    def seconds(self, stage: Callable[[int], object], size: int) -> float:
        self.rehearse(size)
        times = []
        for _ in range(2):
            self._wait()
            start = time.perf_counter()
            stage(size)
            self._wait()
            times.append(time.perf_counter() - start)
        return min(times)

    def _wait(self) -> None:
        if self.state.device.type == "cuda":
            torch.cuda.synchronize()
