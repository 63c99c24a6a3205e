"""Runs a step on the device: the drafter, the model, and the sampler."""

from dataclasses import dataclass

from torch import Tensor

from minidsv4.engine.graphs import StepGraphs
from minidsv4.engine.sampling.sampler import FinalRows, SamplerOutput
from minidsv4.engine.stages import Stages
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import Download
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.engram import DiskEngram


@dataclass(frozen=True)
class ForwardOutput:
    final_rows: FinalRows | None  # None if no row went past the cut
    survival: Tensor | None  # [decodes, block] of the proposals; None without a draft


@dataclass(frozen=True)
class StepOutput:
    sampled: SamplerOutput
    survival: Tensor | None
    expert_totals: Tensor | None  # int64 [2] the expert cache's hits and misses, over all ranks


class ModelRunner:
    """A step runs in graphs unless it is traced, or so large that the host keeps ahead of the GPU.

    The few replay rows of an eager step run eagerly too, while the GPU is busy with its front.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.graphs = StepGraphs(stages)
        self.use_graphs = True  # a measurement that looks into a step turns this off
        self.disk_engrams = find_all(stages.model, DiskEngram)

    def forward(self, step: Step) -> ForwardOutput:
        self.stages.state.load(step)
        self.stages.sampler.load(step)
        if self.stages.expert_cache:
            self.stages.expert_cache.begin_step(len(step.decodes) + step.num_proposals)
        survival = self.run_drafter(len(step.decodes)) if step.num_proposals else None
        return ForwardOutput(self.run_model(step), survival)

    def sample(self, step: Step, forward: ForwardOutput) -> Download[StepOutput]:
        sampled = self.stages.sampler(step, forward.final_rows)
        cache = self.stages.expert_cache
        expert_totals = self.stages.tp.all_reduce(cache.tables.totals.clone()) if cache else None
        output = StepOutput(sampled, forward.survival, expert_totals)
        return Download(output, self.stages.state.device)

    def run_drafter(self, num_requests: int) -> Tensor:
        if self.use_graphs and self.graphs.draft.covers(num_requests):
            # The model's graph will reuse this memory.
            return self.graphs.draft.launch(num_requests)[:num_requests].clone()
        return self.stages.draft(num_requests)

    def run_model(self, step: Step) -> FinalRows | None:
        if self.disk_engrams:
            self._read_engram_rows(step)
        if self.use_graphs and self.graphs.covers(step) and not step.is_traced:
            return self.graphs.launch(step)
        if not step.uses_replay_batch:
            return self.stages.whole(step.shape, step.uses_replay_batch)
        cut_state = self.stages.front(step.shape, step.uses_replay_batch)
        if not step.num_replay_rows:
            return None
        return self.stages.back(cut_state, step.replay_shape, step.uses_replay_batch)

    def _read_engram_rows(self, step: Step) -> None:
        """Only the device knows the step's tokens, so this waits for it."""
        state = self.stages.state
        pool = self.stages.pool
        all_rows = state.batch(step.shape, pool)
        for engram in self.disk_engrams:
            if not (engram.is_after_cut and step.uses_replay_batch):
                engram.read_ahead(all_rows.token_history)
            elif step.num_replay_rows:
                engram.read_ahead(state.replay_batch(step.replay_shape, pool).token_history)
