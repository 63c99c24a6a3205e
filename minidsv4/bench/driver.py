"""Steps an engine by hand, for cases in which requests arrive while others run."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Self

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.engine import Engine


@dataclass
class Timeline:
    """One request's output. Times are those of `time.perf_counter`."""

    arrival_time: float
    token_ids: list[int] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    finished: bool = False

    @property
    def first_token_seconds(self) -> float:
        return self.token_times[0] - self.arrival_time


class Driver:
    """Takes an idle engine, and leaves it idle at the end of its `with` block."""

    def __init__(self, engine: Engine) -> None:
        assert not engine.busy
        self.engine = engine
        self.timelines: dict[int, Timeline] = {}
        self._request_ids = itertools.count()

    def add(self, prompt: list[int], max_tokens: int | None, temperature: float = 0) -> Timeline:
        """Without `max_tokens`, the request decodes until the block ends."""
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, ignore_eos=True)
        request_id = next(self._request_ids)
        timeline = Timeline(time.perf_counter())
        self.engine.add(request_id, prompt, params)
        self.timelines[request_id] = timeline
        return timeline

    def step(self) -> None:
        assert self.engine.busy, "no request is left to wait for"
        outputs = self.engine.step()
        now = time.perf_counter()
        for output in outputs:
            timeline = self.timelines[output.request_id]
            timeline.token_ids += output.tokens
            timeline.token_times += [now] * len(output.tokens)
            timeline.cached_tokens = output.cached_tokens
            timeline.finished = output.finish_reason is not None

    def wait_for_tokens(self, timeline: Timeline, num_tokens: int) -> None:
        while len(timeline.token_ids) < num_tokens:
            self.step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for request_id, timeline in self.timelines.items():
            if not timeline.finished:
                self.engine.abort(request_id)
        while self.engine.busy:
            self.engine.step()


def run_requests(engine: Engine, prompts: list[list[int]], max_tokens: int) -> list[Timeline]:
    """Add all prompts at once, and run them to their end."""
    with Driver(engine) as driver:
        timelines = [driver.add(prompt, max_tokens) for prompt in prompts]
        for timeline in timelines:
            driver.wait_for_tokens(timeline, max_tokens)
    return timelines
