"""Times whatever continues prompts of token ids: to a fixed length, after a warm-up."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from minidsv4.bench.client import connect
from minidsv4.bench.driver import run_requests
from minidsv4.bench.sizes import FULL_SIZES
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.engine import Engine
from minidsv4.llm import LLM

SHORT_CONTEXT = FULL_SIZES.short_context
# A decode step is the difference between a run with few output tokens and one with more.
FEW_OUTPUT_TOKENS = 8


@dataclass
class Timer:
    generate: Callable[[list[list[int]], int], object]  # takes prompts and an output length
    vocab_size: int
    repeats: int  # runs to take the median of
    rng: random.Random = field(default_factory=random.Random)

    def prompt(self, length: int) -> list[int]:
        """A new one each time, so that no prefix cache can help."""
        return self.rng.choices(range(self.vocab_size), k=length)

    def once(self, batch_size: int, length: int, num_output_tokens: int) -> float:
        return self._seconds([self.prompt(length) for _ in range(batch_size)], num_output_tokens)

    def prefill(self, length: int) -> float:
        self.once(1, length, 1)
        return statistics.median(self.once(1, length, 1) for _ in range(self.repeats))

    def cached_decode(self, length: int, num_steps: int) -> float:
        """At batch 1. All runs have one prompt, so with a prefix cache it is prefilled once."""
        prompts = [self.prompt(length)]
        self.generate(prompts, 1)
        self.generate(prompts, FEW_OUTPUT_TOKENS)
        return self._step_seconds(functools.partial(self._seconds, prompts), num_steps)

    def decode(
        self, batch_size: int, length: int = SHORT_CONTEXT, num_steps: int = FULL_SIZES.timed_steps
    ) -> float:
        self.once(batch_size, length, FEW_OUTPUT_TOKENS)
        return self._step_seconds(functools.partial(self.once, batch_size, length), num_steps)

    def _seconds(self, prompts: list[list[int]], num_output_tokens: int) -> float:
        start = time.perf_counter()
        self.generate(prompts, num_output_tokens)
        return time.perf_counter() - start

    def _step_seconds(self, run: Callable[[int], float], num_steps: int) -> float:
        """`run` takes an output length, and returns its seconds."""
        differences = []
        for _ in range(self.repeats):
            short_run = run(FEW_OUTPUT_TOKENS)
            long_run = run(FEW_OUTPUT_TOKENS + num_steps)
            differences.append(long_run - short_run)
        return statistics.median(differences) / num_steps


def local_timer(
    llm: LLM, repeats: int, temperature: float = 0, top_p: float = 1, num_choices: int = 1
) -> Timer:
    def generate(prompts: list[list[int]], num_output_tokens: int) -> object:
        params = SamplingParams(
            max_tokens=num_output_tokens,
            temperature=temperature,
            top_p=top_p,
            n=num_choices,
            ignore_eos=True,
        )
        return llm.generate(prompts, params)

    return Timer(generate, llm.engine.limits.vocab_size, repeats)


def engine_timer(engine: Engine, repeats: int) -> Timer:
    """For an engine that has no `LLM` around it."""
    return Timer(functools.partial(run_requests, engine), engine.limits.vocab_size, repeats)


def remote_timer(url: str, vocab_size: int, repeats: int) -> Timer:
    return Timer(connect(url).complete, vocab_size, repeats)
