"""Timings at start-up, by which the engine later decides without reading a clock."""

import time
from collections.abc import Callable

import torch

from minidsv4.engine.runner import ModelRunner
from minidsv4.engine.step import Step


def time_on_device(runner: ModelRunner, run: Callable[[], object]) -> float:
    """Seconds: the better of two runs on rank 0, since all ranks must decide alike."""
    synchronize = torch.get_device_module(runner.stages.state.device).synchronize
    seconds = []
    for _ in range(2):
        synchronize()
        start = time.perf_counter()
        run()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return runner.stages.tp.broadcast_message(min(seconds), float)


def time_step(runner: ModelRunner, run: Callable[[Step], object], step: Step) -> float:
    runner.stages.state.load(step)
    return time_on_device(runner, lambda: run(step))
