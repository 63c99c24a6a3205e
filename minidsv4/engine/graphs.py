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
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.model.base import CutState

T = TypeVar("T")
Recorder = Callable[[Callable[[], Any]], Callable[[], Any]]  # from a function to its graph's launch

# Few rows wait for the weights, so their padding is nearly free. Many pay for each row, so their
# sizes lie closer together. Beyond the last, the GPU takes longer than the host needs to launch.
GRAPH_SIZES = (
    *(1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448),
    *range(512, 1024, 64),
    *range(1024, 2048, 128),
    *range(2048, 4096, 256),
    *range(4096, 8192 + 1, 512),
)
# Selection's launches in a graph grow with its rows times the longest context that it serves.
# Beyond this product, scoring alone keeps the GPU busy while the host launches an eager step.
# It lets 1,024 rows have a context of 2^20, with an eighth more for the tables' overshoot.
MAX_ROWS_TIMES_CONTEXT = 1024 * (2**20 + 2**17)


def graph_sizes(largest: int) -> list[int]:
    """The sizes that cover steps of up to `largest` rows, as far as graphs are used at all."""
    largest = min(largest, GRAPH_SIZES[-1])
    return [size for size in GRAPH_SIZES if size < largest] + [largest]


def graph_shape(num_rows: int, max_seq_len: int) -> BatchShape:
    """Of a graph for so many rows. Its context follows only the power of two above them."""
    return BatchShape(
        num_rows, min(max_seq_len, MAX_ROWS_TIMES_CONTEXT // next_power_of_2(num_rows))
    )


class CudaGraphRecorder:
    """Its graphs share their temporary memory, so a result is valid only until the next launch.

    Nothing runs during a capture. Whatever waits for the device on first use must be warmed up.
    """

    def __init__(self) -> None:
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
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


class StaticBuffer(Generic[T]):
    """One place for the result of a stage's graphs, which would otherwise each hold their own."""

    def __init__(self) -> None:
        self.tensors: T | None = None

    def keep(self, result: T) -> T:
        """Copy the result's tensors [rows, ...] to the first rows. The largest must come first."""
        if self.tensors is None:
            self.tensors = map_tensors(torch.empty_like, result)
        return map_tensors(lambda static, x: static[: len(x)].copy_(x), self.tensors, result)


class StepGraphs:
    """Without a replay batch, a step is one graph. With one, it is a front and a back graph.

    Those two are padded independently, and joined by one static `CutState`.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.draft = Buckets[Tensor]()  # by requests; the others by rows
        self.whole = Buckets[FinalRows]()
        self.front = Buckets[CutState]()
        self.back = Buckets[FinalRows]()
        self._cut_state = StaticBuffer[CutState]()
        self._final_rows = StaticBuffer[FinalRows]()

    def covers(self, step: Step) -> bool:
        first_stage = self.front if step.uses_replay_batch else self.whole
        shape = graph_shape(step.num_rows, step.max_seq_len)
        return first_stage.covers(step.num_rows) and step.max_seq_len <= shape.max_seq_len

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
        shape = graph_shape(size, stages.state.max_seq_len)
        uses_replay_batch = step.uses_replay_batch

        def whole() -> FinalRows:
            return self._final_rows.keep(stages.whole(shape, uses_replay_batch))

        def front() -> CutState:
            return self._cut_state.keep(stages.front(shape, uses_replay_batch))

        def back() -> FinalRows:
            cut_state = self._cut_state.tensors
            assert cut_state
            return self._final_rows.keep(stages.back(cut_state, shape, uses_replay_batch))

        if uses_replay_batch:
            self.front.add(size, record(front))
            self.back.add(size, record(back))
        else:
            self.whole.add(size, record(whole))

    def capture_draft(self, step: Step, record: Recorder) -> None:
        """Capture the drafter for as many requests as this dummy step has rows."""
        self.stages.state.load(step)
        self.draft.add(step.num_rows, record(lambda: self.stages.draft(step.num_rows)))
