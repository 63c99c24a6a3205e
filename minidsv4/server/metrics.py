"""Prometheus metrics, and the periodic log line about the load."""

import asyncio
import logging
import time
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from minidsv4.server.engine_client import EngineClient
from minidsv4.server.ipc import EngineStats

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 5
LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)


@dataclass
class RequestCounts:
    """The front end's totals. They are plain integers, since a library counter takes a lock."""

    requests_finished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0


class Metrics(Collector):
    """The server's metrics. Counts and the engine's statistics are read when they are scraped."""

    def __init__(self, client: EngineClient) -> None:
        self.client = client
        self.counts = RequestCounts()
        self.registry = CollectorRegistry()
        self.time_to_first_token = self._add_histogram("time_to_first_token", "From arrival")
        self.request_duration = self._add_histogram("request_duration", "Of finished answers")
        self.registry.register(self)
        # Memory, CPU time and open files, of the front end and of rank 0.
        ProcessCollector(registry=self.registry)
        engine_pid = client.processes.by_rank[0].pid
        ProcessCollector("minidsv4_engine", pid=lambda: engine_pid, registry=self.registry)

    def _add_histogram(self, name: str, help_text: str) -> Histogram:
        return Histogram(
            f"minidsv4_{name}_seconds", help_text, buckets=LATENCY_BUCKETS, registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        stats = self.client.stats
        counts = self.counts
        yield _gauge("requests_running", "Requests that hold pages", stats.num_running)
        yield _gauge("requests_waiting", "Requests in the engine's queue", stats.num_waiting)
        yield _gauge("kv_pages_in_use", "Pages held by requests", stats.pages_in_use)
        yield _counter(
            "requests_finished", "Answers that reached their end", counts.requests_finished
        )
        yield _counter("prompt_tokens", "Prompt tokens, cached or not", counts.prompt_tokens)
        yield _counter(
            "cached_tokens", "Prompt tokens found in the prefix cache", counts.cached_tokens
        )
        yield _counter("generation_tokens", "Tokens generated", counts.generation_tokens)
        yield _counter("steps", "Engine steps", stats.steps)
        yield _counter(
            "preemptions", "Requests sent back to the queue for want of pages", stats.preemptions
        )
        yield _counter(
            "replay_skipped_rows",
            "Rows that skipped the layers after the cut",
            stats.rows_skipped_by_replay,
        )
        yield _counter("spec_drafts", "Drafts, one for each request and step", stats.drafts)
        yield _counter("spec_accepted_tokens", "Proposals accepted", stats.accepted_tokens)

    async def log_load_forever(self) -> None:
        """Log one line for each interval in which the engine ran a step."""
        while True:
            start_time = time.monotonic()
            old_stats = self.client.stats
            old_counts = copy(self.counts)
            await asyncio.sleep(LOG_INTERVAL_SECONDS)
            if self.client.stats.steps > old_stats.steps:
                log.info(self._describe_load(old_stats, old_counts, time.monotonic() - start_time))

    def _describe_load(
        self, old_stats: EngineStats, old_counts: RequestCounts, seconds: float
    ) -> str:
        stats = self.client.stats
        preemptions = stats.preemptions - old_stats.preemptions
        prompt_tokens = self.counts.prompt_tokens - old_counts.prompt_tokens
        cached_tokens = self.counts.cached_tokens - old_counts.cached_tokens
        generation_tokens = self.counts.generation_tokens - old_counts.generation_tokens
        hit_rate = cached_tokens / max(prompt_tokens, 1)
        description = (
            f"{stats.num_running} running, {stats.num_waiting} waiting, {preemptions} preempted, "
            f"{stats.pages_in_use} pages in use; "
            f"prompt {prompt_tokens / seconds:.0f} tokens/s ({hit_rate:.0%} cached), "
            f"generation {generation_tokens / seconds:.1f} tokens/s"
        )
        drafts = stats.drafts - old_stats.drafts
        if drafts:
            accepted_tokens = stats.accepted_tokens - old_stats.accepted_tokens
            description += f", acceptance length {1 + accepted_tokens / drafts:.2f}"
        return description


def _gauge(name: str, help_text: str, value: int) -> Metric:
    return GaugeMetricFamily(f"minidsv4_{name}", help_text, value)


def _counter(name: str, help_text: str, value: int) -> Metric:
    return CounterMetricFamily(f"minidsv4_{name}", help_text, value)
