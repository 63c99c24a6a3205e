"""CUDA graphs. Each stage is captured for a few sizes, and a step is padded to the next one."""

import bisect
import gc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from minidsv4.batch import BatchShape
from minidsv4.engine.sampling.sampler import FinalRows
from minidsv4.engine.stages import Stages
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import map_tensors
from minidsv4.model.base import CutState

T = TypeVar("T")
Recorder = Callable[[Callable[[], Any]], Callable[[], Any]]  # from a function to its graph's launch

GRAPH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512)


def graph_sizes(largest: int) -> list[int]:
    """The sizes that cover steps of up to `largest` rows, as far as graphs are used at all."""
    largest = min(largest, GRAPH_SIZES[-1])
    return [size for size in GRAPH_SIZES if size < largest] + [largest]


class CudaGraphRecorder:
    """Its graphs share their temporary memory, so a result is valid only until the next launch."""

    def __init__(self) -> None:
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            function()  # whatever compiles or allocates on first use cannot do so under capture
            self.stream.synchronize()
            gc.disable()  # collecting another engine's graph would spoil the capture
            graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                gc.enable()
                graph.capture_end()

        def launch() -> T:
            graph.replay()
            return result

        return launch


class Buckets(Generic[T]):
    """One stage's graphs, by size."""

    def __init__(self) -> None:
        self.sizes: list[int] = []  # ascending
        self.launches: dict[int, Callable[[], T]] = {}

    def add(self, size: int, launch: Callable[[], T]) -> None:
        self.launches[size] = launch
        self.sizes = sorted(self.launches)

    def covers(self, size: int) -> bool:
        return bool(self.sizes) and size <= self.sizes[-1]

    def launch(self, size: int) -> T:
        padded_size = self.sizes[bisect.bisect_left(self.sizes, size)]
        return self.launches[padded_size]()


class StepGraphs:
    """Without a replay batch, a step is one graph. With one, it is a front and a back graph.

    Those two are padded independently, and joined by one static `CutState`.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.draft = Buckets[Tensor]()  # by requests; the others by rows
        self.whole = Buckets[FinalRows]()
        self.front = Buckets[None]()
        self.back = Buckets[FinalRows]()
        self._cut_state: CutState | None = None

    def covers(self, step: Step) -> bool:
        first_stage = self.front if step.uses_replay_batch else self.whole
        return first_stage.covers(step.num_rows)

    def launch(self, step: Step) -> FinalRows | None:
        if not step.uses_replay_batch:
            return self.whole.launch(step.num_rows)
        self.front.launch(step.num_rows)
        return self.back.launch(step.num_replay_rows) if step.num_replay_rows else None

    def capture(self, step: Step, record: Recorder) -> None:
        """Capture the model for steps like this dummy one. The largest must come first."""
        stages = self.stages
        stages.state.load(step)
        size = step.num_rows
        shape = BatchShape(size, stages.state.max_seq_len)  # a graph must serve any context
        uses_replay_batch = step.uses_replay_batch

        def front() -> None:
            self._keep_cut_state(stages.front(shape, uses_replay_batch))

        def back() -> FinalRows:
            assert self._cut_state
            return stages.back(self._cut_state, shape, uses_replay_batch)

        if uses_replay_batch:
            self.front.add(size, record(front))
            self.back.add(size, record(back))
        else:
            self.whole.add(size, record(lambda: stages.whole(shape, uses_replay_batch)))

    def capture_draft(self, step: Step, record: Recorder) -> None:
        """Capture the drafter for as many requests as this dummy step has rows."""
        self.stages.state.load(step)
        self.draft.add(step.num_rows, record(lambda: self.stages.draft(step.num_rows)))

    def _keep_cut_state(self, cut_state: CutState) -> None:
        if self._cut_state is None:
            # This is the recorder's run before the capture, so the memory is not the graphs'.
            self._cut_state = map_tensors(torch.zeros_like, cut_state)
        map_tensors(lambda static, x: static[: len(x)].copy_(x), self._cut_state, cut_state)
