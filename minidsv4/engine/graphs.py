"""CUDA graphs: a stage of the step is recorded once for each of a few sizes, and padded up to the next."""

import bisect
import gc
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")
Recorder = Callable[[Callable[[], T]], Callable[[], T]]

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512)


def sizes_up_to(largest: int) -> list[int]:
    return [size for size in SIZES if size < largest] + ([largest] if largest <= SIZES[-1] else [])


class CudaRecorder:
    """Its graphs share their temporary memory, so a result is valid only until the next replay."""

    def __init__(self) -> None:
        self.memory, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            function()  # whatever compiles or allocates on first use cannot do so under capture
            self.stream.synchronize()
            gc.disable()  # collecting another engine's graph would spoil the capture
            graph.capture_begin(self.memory, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                gc.enable()
                graph.capture_end()

        def replay() -> T:
            graph.replay()
            return result

        return replay


class Graphs(Generic[T]):
    """`stage` takes a padded size, and reads everything else from buffers that stay in place."""

    def __init__(self, stage: Callable[[int], T]) -> None:
        self.stage = stage
        self.replays: dict[int, Callable[[], T]] = {}
        self.sizes: list[int] = []

    def record(self, size: int, recorder: Recorder[T]) -> None:
        self.replays[size] = recorder(lambda: self.stage(size))
        self.sizes = sorted(self.replays)

    def covers(self, size: int) -> bool:
        return bool(self.sizes) and size <= self.sizes[-1]

    def __call__(self, size: int) -> T:
        return self.replays[self.sizes[bisect.bisect_left(self.sizes, size)]]()
