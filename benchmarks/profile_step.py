"""Where a step's time goes on the GPU.

    python benchmarks/profile_step.py [BATCH [GEOMETRY]] [--prefill N ... [--cached M]] [--one-rank]

`profile_decode` and `profile_prefill` take an idle engine and leave it idle, so a script can call
them many times on one.
"""

import argparse
import contextlib
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from one_rank import lone_rank_engine

from minidsv4 import LLM
from minidsv4.bench.driver import Driver, run_requests
from minidsv4.bench.geometry import GEOMETRIES, write_config
from minidsv4.bench.scenarios import SETTLING_TOKENS
from minidsv4.bench.timing import SHORT_CONTEXT, engine_timer
from minidsv4.engine.engine import Engine

NUM_STEPS = 8
NUM_LINES = 40
IDLE = "(idle)"


@dataclass(frozen=True)
class Kernel:
    start: float  # in microseconds
    end: float
    name: str

    @property
    def label(self) -> str:
        if "at::" in self.name:
            return "(PyTorch's small kernels)"
        name = self.name.removeprefix("void ").replace("(anonymous namespace)::", "")
        return re.split(r"[<(]", name)[0][:60]


def kernels_of(profile: torch.profiler.profile) -> list[Kernel]:
    """In the order of their ends."""
    kernels = [
        Kernel(event.time_range.start, event.time_range.end, event.name)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    return sorted(kernels, key=lambda kernel: kernel.end)


def time_by_kernel(kernels: list[Kernel]) -> Counter[str]:
    """Kernels overlap, so each is charged the time from the previous one's end to its own."""
    microseconds: Counter[str] = Counter()
    # The GPU is busy from the earliest start among the kernels that have not ended yet.
    starts_backwards = (kernel.start for kernel in reversed(kernels))
    earliest_starts = list(itertools.accumulate(starts_backwards, min))[::-1]
    now = earliest_starts[0]
    for busy_from, kernel in zip(earliest_starts, kernels, strict=True):
        microseconds[IDLE] += max(0, busy_from - now)
        microseconds[kernel.label] += kernel.end - max(busy_from, now)
        now = kernel.end
    return microseconds


@contextlib.contextmanager
def recording() -> Iterator[list[Kernel]]:
    """The list is filled with the block's kernels when it ends."""
    kernels: list[Kernel] = []
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield kernels
        torch.cuda.synchronize()
    kernels += kernels_of(profile)


def print_profile(kernels: list[Kernel], num_steps: int = 1) -> None:
    """For one step: from its first kernel's start to its last one's end."""
    milliseconds = Counter(
        {label: spent / num_steps / 1e3 for label, spent in time_by_kernel(kernels).items()}
    )
    launches = Counter(kernel.label for kernel in kernels)
    print(
        f"{milliseconds.total():8.3f} ms in {len(kernels) / num_steps:.0f} kernels, "
        f"{milliseconds[IDLE]:.3f} ms of it idle"
    )
    for label, spent in milliseconds.most_common(NUM_LINES):
        print(f"{spent:8.3f} ms {launches[label] / num_steps:7.1f} ×  {label}", flush=True)


def profile_decode(engine: Engine, batch_size: int, context: int = SHORT_CONTEXT) -> list[Kernel]:
    """Print the mean of `NUM_STEPS` steps, and return all their kernels."""
    timer = engine_timer(engine, repeats=1)
    with Driver(engine) as driver:
        streams = [driver.add(timer.prompt(context), max_tokens=None) for _ in range(batch_size)]
        for stream in streams:
            driver.wait_for_tokens(stream, SETTLING_TOKENS)
        with recording():  # The profiler's first use stalls the host.
            driver.step()
        with recording() as kernels:
            for _ in range(NUM_STEPS):
                driver.step()
    print(f"decode, batch {batch_size}, context {context:,}")
    print_profile(kernels, NUM_STEPS)
    return kernels


def profile_prefill(engine: Engine, num_new: int, num_cached: int = 0) -> list[Kernel]:
    """Print one prefill of `num_new` tokens after `num_cached` hits, and return its kernels."""
    timer = engine_timer(engine, repeats=1)
    history = timer.prompt(num_cached)
    if history:
        run_requests(engine, [history], max_tokens=1)
    warm_up_prompt, timed_prompt, profiled_prompt = (
        history + timer.prompt(num_new) for _ in range(3)
    )
    with recording():  # This warms up the profiler too, whose first use stalls the host.
        run_requests(engine, [warm_up_prompt], max_tokens=1)
    # The profiler slows launches down, so it can show idle time that is not there without it.
    (timed,) = run_requests(engine, [timed_prompt], max_tokens=1)
    with recording() as kernels:
        (profiled,) = run_requests(engine, [profiled_prompt], max_tokens=1)
    print(
        f"prefill of {len(profiled_prompt) - profiled.cached_tokens:,} "
        f"on {profiled.cached_tokens:,} cached: "
        f"first token after {profiled.first_token_seconds * 1e3:.2f} ms, "
        f"and after {timed.first_token_seconds * 1e3:.2f} ms without the profiler"
    )
    print_profile(kernels)
    return kernels


@contextlib.contextmanager
def geometry_engine(geometry: str) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(geometry, Path(folder))
        with LLM(model, load_format="dummy", speculative="off") as llm:
            yield llm.engine


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("batch", nargs="?", type=int, default=1, help="0 profiles no decode step")
    parser.add_argument("geometry", nargs="?", default="flash", choices=GEOMETRIES)
    parser.add_argument("--prefill", nargs="+", type=int, default=[], metavar="N")
    parser.add_argument("--cached", type=int, default=0, metavar="M")
    parser.add_argument("--one-rank", action="store_true", help="the engine of one_rank.py")
    args = parser.parse_args()
    if args.one_rank and args.geometry != "flash":
        parser.error("--one-rank is a rank of flash")
    with lone_rank_engine() if args.one_rank else geometry_engine(args.geometry) as engine:
        if args.batch:
            profile_decode(engine, args.batch)
        for num_new in args.prefill:
            profile_prefill(engine, num_new, args.cached)


if __name__ == "__main__":
    main()
