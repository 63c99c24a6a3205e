"""Timings of anything that continues prompts of token ids: greedy, to a fixed length, medians after a warm-up."""

import json
import os
import random
import statistics
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minidsv4.configs.sampling import SamplingParams
from minidsv4.llm import LLM

SHORT_CONTEXT = 256
OUTPUTS = 8, 72  # a decode step is the difference between these two lengths


@dataclass
class Timer:
    generate: Callable[[list[list[int]], int], object]
    vocab_size: int
    repeats: int
    rng: random.Random = field(default_factory=random.Random)

    def prompts(self, batch: int, length: int) -> list[list[int]]:
        """New ones each time, so that no prefix cache can help."""
        return [self.rng.choices(range(self.vocab_size), k=length) for _ in range(batch)]

    def once(self, batch: int, length: int, outputs: int) -> float:
        prompts = self.prompts(batch, length)
        start = time.perf_counter()
        self.generate(prompts, outputs)
        return time.perf_counter() - start

    def prefill(self, length: int) -> float:
        self.once(1, length, 1)
        return statistics.median(self.once(1, length, 1) for _ in range(self.repeats))

    def decode(self, batch: int, length: int = SHORT_CONTEXT) -> float:
        # A long prefill varies by more than a few steps take.
        few, many = OUTPUTS[0], OUTPUTS[1] + length // 16384 * 64
        self.once(batch, length, few)
        pairs = [
            (self.once(batch, length, few), self.once(batch, length, many))
            for _ in range(self.repeats)
        ]
        return statistics.median(long - short for short, long in pairs) / (many - few)


def local(llm: LLM, repeats: int) -> Timer:
    def generate(prompts: list[list[int]], outputs: int) -> object:
        return llm.generate(
            prompts, SamplingParams(max_tokens=outputs, temperature=0, ignore_eos=True)
        )

    return Timer(generate, llm.engine.limits.vocab_size, repeats)


def remote(url: str, vocab_size: int, repeats: int) -> Timer:
    """Any OpenAI-compatible server that takes token ids and `ignore_eos`. A key is read from OPENAI_API_KEY."""

    def call(route: str, body: dict[str, Any] | None = None) -> Any:
        headers = {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {os.getenv('OPENAI_API_KEY', '')}",
        }
        address = f"{url.rstrip('/').removesuffix('/v1')}/v1/{route}"
        request = urllib.request.Request(
            address, json.dumps(body).encode() if body else None, headers
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    model = call("models")["data"][0]["id"]

    def generate(prompts: list[list[int]], outputs: int) -> object:
        return call(
            "completions",
            dict(model=model, prompt=prompts, max_tokens=outputs, temperature=0, ignore_eos=True),
        )

    return Timer(generate, vocab_size, repeats)
