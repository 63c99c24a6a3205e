"""A driver that serves requests on a schedule, and makes cache faults loud."""

import itertools
from dataclasses import dataclass, field

import pytest
import torch

from helpers.engines import NAN, assert_partitioned, fill
from minidsv4.configs.sampling import SamplingParams


class Job:
    """A request that arrives, and is perhaps aborted, before the steps with those numbers."""

    def __init__(self, prompt, max_tokens=4, *, arrives=0, aborts=None, caller=None, **params):
        self.prompt = prompt
        self.caller = caller
        self.arrives = arrives
        self.aborts = aborts
        defaults = dict(max_tokens=max_tokens, temperature=0, logprobs=3, ignore_eos=True)
        self.params = SamplingParams(**defaults | params)


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    runs: list = field(default_factory=list)  # how many tokens each step gave
    finish_reason: str | None = None
    cached_tokens: int | None = None

    def add(self, output):
        assert self.finish_reason is None
        self.tokens += output.tokens
        self.logprobs += output.logprobs
        self.prompt_logprobs += output.prompt_logprobs
        if output.tokens:
            self.runs.append(len(output.tokens))
        self.finish_reason = output.finish_reason
        self.cached_tokens = output.cached_tokens


def run(engine, *jobs, after_step=lambda step: None, junk=NAN):
    """Serve the jobs with `junk` in the sink and the free pages, checking the pages' accounts."""
    results = [Result() for _ in jobs]
    cache = engine.cache
    for step in itertools.count():
        for index, job in enumerate(jobs):
            if job.arrives == step:
                engine.add(index, job.prompt, job.params, caller=job.caller)
            if job.aborts == step:
                engine.abort(index)
        if not engine.busy and all(job.arrives <= step for job in jobs):
            break
        assert step < 1000, "the engine makes no progress"
        for space, allocator in cache.allocators.items():
            fill(engine, space, junk, [0, *allocator.free])
        for output in engine.step():
            results[output.request_id].add(output)
        assert_partitioned(cache, engine.scheduler.running.values(), engine.pool.layout.num_pages)
        after_step(step)
    assert cache.pages_in_use == 0
    return results


def count_tokens_without_synchronising(engine, jobs, num_steps):
    """Of so many decode steps, in which any wait for the GPU is an error.

    The host waits only on the event of the step before, which does not count as one.
    """
    run(engine, *jobs)  # FlashInfer plans each new size on the host, once
    for request_id, job in enumerate(jobs):
        engine.add(request_id, job.prompt, job.params)
    for _ in range(4):
        engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        num_tokens = sum(len(output.tokens) for _ in range(num_steps) for output in engine.step())
        with pytest.raises(RuntimeError, match="synchroniz"):  # the mode does notice one
            torch.ones(1, device="cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return num_tokens
