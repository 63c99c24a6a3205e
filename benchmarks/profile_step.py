"""Where a step's time goes on the GPU: python benchmarks/profile_step.py [BATCH [GEOMETRY]]"""

import argparse
import itertools
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from minidsv4 import LLM, SamplingParams
from minidsv4.bench.geometry import write_config
from minidsv4.bench.timing import SHORT_CONTEXT, local_timer

NUM_STEPS = 8


@dataclass(frozen=True)
class Kernel:
    start: float  # in microseconds
    end: float
    name: str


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
        label = re.split(r"[<(]", kernel.name)[0][:40]
        if "at::" in kernel.name:
            label = "(PyTorch's small kernels)"
        microseconds["(idle)"] += max(0, busy_from - now)
        microseconds[label] += kernel.end - max(busy_from, now)
        now = kernel.end
    return microseconds


def trace_decode(llm: LLM, batch_size: int) -> list[Kernel]:
    engine = llm.engine
    params = SamplingParams(max_tokens=1000, temperature=0, ignore_eos=True)
    for request_id, prompt in enumerate(local_timer(llm, 1).prompts(batch_size, SHORT_CONTEXT)):
        engine.add(request_id, prompt, params)
    while any(len(request.token_ids) < SHORT_CONTEXT + 4 for request in engine.requests.values()):
        engine.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(NUM_STEPS):
            engine.step()
        torch.cuda.synchronize()
    return kernels_of(profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batch", nargs="?", type=int, default=1)
    parser.add_argument("geometry", nargs="?", default="flash")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(write_config(args.geometry, Path(folder)), load_format="dummy", speculative="off")
    kernels = trace_decode(llm, args.batch)
    spent = time_by_kernel(kernels)
    print(f"{spent.total() / NUM_STEPS / 1e3:8.3f} ms in {len(kernels) / NUM_STEPS:.0f} kernels")
    for name, microseconds in spent.most_common(20):
        print(f"{microseconds / NUM_STEPS / 1e3:8.3f} ms  {name}")


if __name__ == "__main__":
    main()
