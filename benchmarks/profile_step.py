"""Where a step's time goes on the GPU: python benchmarks/profile_step.py [BATCH [GEOMETRY]]"""

import itertools
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from minidsv4 import LLM, SamplingParams
from minidsv4.bench.geometry import write_config
from minidsv4.bench.timing import SHORT_CONTEXT, local

Kernel = tuple[float, float, str]  # start and end in microseconds, and name


def kernels_of(profile: torch.profiler.profile) -> list[Kernel]:
    events = [
        event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    return sorted(
        ((e.time_range.start, e.time_range.end, e.name) for e in events),
        key=lambda kernel: kernel[1],
    )


def trace(work: Callable[[], object]) -> list[Kernel]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return kernels_of(profile)


def trace_decode(
    llm: LLM, batch: int, context: int = SHORT_CONTEXT, steps: int = 8
) -> list[Kernel]:
    engine = llm.engine
    for request, prompt in enumerate(local(llm, 1).prompts(batch, context)):
        engine.add(request, prompt, SamplingParams(max_tokens=1000, temperature=0, ignore_eos=True))
    while any(len(request.tokens) < context + 4 for request in engine.requests.values()):
        engine.step()
    kernels = trace(lambda: [engine.step() for _ in range(steps)])
    for request in range(batch):
        engine.abort(request)
    engine.step()
    return kernels


def shares(kernels: list[Kernel]) -> Counter[str]:
    """Kernels overlap, so each is charged the time from the previous one's end to its own."""
    spent: Counter[str] = Counter()
    first_starts = list(itertools.accumulate((start for start, _, _ in reversed(kernels)), min))[
        ::-1
    ]
    now = first_starts[0]
    for start, (_, end, name) in zip(first_starts, kernels, strict=True):
        label = "(PyTorch's small kernels)" if "at::" in name else re.split(r"[<(]", name)[0][:40]
        spent["(idle)"] += max(0, start - now)
        spent[label] += end - max(start, now)
        now = end
    return spent


def show(kernels: list[Kernel], steps: int) -> None:
    spent = shares(kernels)
    print(f"{spent.total() / steps / 1e3:8.3f} ms in {len(kernels) / steps:.0f} kernels")
    for name, microseconds in spent.most_common(20):
        print(f"{microseconds / steps / 1e3:8.3f} ms  {name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(
            write_config(sys.argv[2] if sys.argv[2:] else "flash", Path(folder)),
            load_format="dummy",
            speculative="off",
        )
        show(trace_decode(llm, int(sys.argv[1]) if sys.argv[1:] else 1), 8)
