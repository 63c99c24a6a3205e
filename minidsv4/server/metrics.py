"""Prometheus metrics, and the log's line about the load."""

import asyncio
import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from minidsv4.server.client import EngineClient

log = logging.getLogger(__name__)

LOG_SECONDS = 5
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)


class Metrics(Collector):
    """Counts are plain integers, read when scraped, since a library counter takes a lock for every token."""

    def __init__(self, client: EngineClient) -> None:
        self.client, self.registry = client, CollectorRegistry()
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.finished = 0
        self.first_token, self.duration = (
            Histogram(f"minidsv4_{name}_seconds", text, buckets=BUCKETS, registry=self.registry)
            for name, text in [
                ("time_to_first_token", "From arrival"),
                ("request_duration", "Of finished answers"),
            ]
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        ProcessCollector(
            "minidsv4_engine", lambda: client.processes.all[0].pid, registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        stats = self.client.stats
        yield GaugeMetricFamily(
            "minidsv4_requests_running", "Requests that hold pages", stats.running
        )
        yield GaugeMetricFamily(
            "minidsv4_requests_waiting", "Requests in the engine's queue", stats.waiting
        )
        yield GaugeMetricFamily(
            "minidsv4_kv_pages_in_use", "Pages held by requests", stats.pages_in_use
        )
        for name, text, value in [
            ("requests_finished", "Answers that reached their end", self.finished),
            ("prompt_tokens", "Prompt tokens, cached or not", self.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the prefix cache", self.cached_tokens),
            ("generation_tokens", "Tokens generated", self.generated_tokens),
            ("steps", "Engine steps", stats.steps),
            ("preemptions", "Requests sent back to the queue for want of pages", stats.preemptions),
            (
                "replay_skipped_rows",
                "Rows that skipped the layers after the cut",
                stats.rows_skipped_by_replay,
            ),
            ("spec_drafts", "Drafts, one for each request and step", stats.drafts),
            ("spec_accepted_tokens", "Proposals accepted", stats.accepted_tokens),
        ]:
            yield CounterMetricFamily(f"minidsv4_{name}", text, value)

    async def log_load(self) -> None:
        while True:
            start, old = time.monotonic(), self.client.stats
            prompt, cached, generated = (
                self.prompt_tokens,
                self.cached_tokens,
                self.generated_tokens,
            )
            await asyncio.sleep(LOG_SECONDS)
            seconds, new, prompt = (
                time.monotonic() - start,
                self.client.stats,
                self.prompt_tokens - prompt,
            )
            if new.steps > old.steps:
                accepted = (new.accepted_tokens - old.accepted_tokens) / max(
                    new.drafts - old.drafts, 1
                )
                log.info(
                    f"{new.running} running, {new.waiting} waiting, {new.preemptions - old.preemptions} preempted, "
                    f"{new.pages_in_use} pages in use; prompt {prompt / seconds:.0f} tokens/s "
                    f"({(self.cached_tokens - cached) / max(prompt, 1):.0%} cached), "
                    f"generation {(self.generated_tokens - generated) / seconds:.1f} tokens/s"
                    + (f", acceptance length {1 + accepted:.2f}" if new.drafts > old.drafts else "")
                )
