"""Prometheus metrics, and the periodic log line about the load."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from minidsv4.engine.outputs import Output
from minidsv4.server.engine_client import EngineClient
from minidsv4.server.ipc import EngineStats
from minidsv4.text.output_processor import OutputProcessor

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 5
LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)
TOKEN_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1, 10)
LENGTH_BUCKETS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))

# Each metric on the left is exported again under the names by which vLLM's users know it.
VLLM_NAMES = {
    "requests_running": ["num_requests_running"],
    "requests_waiting": ["num_requests_waiting"],
    "kv_cache_usage": ["kv_cache_usage_perc", "gpu_cache_usage_perc"],
    "cache_config_info": ["cache_config_info"],
    "finish_reasons": ["request_success"],
    "prompt_tokens": ["prompt_tokens", "prefix_cache_queries"],
    "cached_tokens": ["prefix_cache_hits"],
    "generation_tokens": ["generation_tokens"],
    "preemptions": ["num_preemptions"],
    "spec_drafts": ["spec_decode_num_drafts"],
    "spec_proposed_tokens": ["spec_decode_num_draft_tokens"],
    "spec_accepted_tokens": ["spec_decode_num_accepted_tokens"],
    "time_to_first_token_seconds": ["time_to_first_token_seconds"],
    "inter_token_latency_seconds": ["inter_token_latency_seconds"],
    "time_per_output_token_seconds": ["request_time_per_output_token_seconds"],
    "queue_time_seconds": ["request_queue_time_seconds"],
    "prefill_time_seconds": ["request_prefill_time_seconds"],
    "decode_time_seconds": ["request_decode_time_seconds"],
    "request_duration_seconds": ["e2e_request_latency_seconds"],
    "request_prompt_tokens": ["request_prompt_tokens"],
    "request_generation_tokens": ["request_generation_tokens"],
}


@dataclass
class RequestCounts:
    """The front end's totals. They are plain integers, since a library counter takes a lock."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0


class Metrics(Collector):
    """The server's metrics. Counts and the engine's statistics are read when they are scraped."""

    def __init__(self, client: EngineClient, model_name: str) -> None:
        self.client = client
        self.model_name = model_name
        self.counts = RequestCounts()
        self.finish_reasons = Counter[str](stop=0, length=0)
        self._histograms: list[Histogram] = []
        self.time_to_first_token = self._add_histogram(
            "time_to_first_token_seconds", "From arrival"
        )
        self.inter_token_latency = self._add_histogram(
            "inter_token_latency_seconds", "Between an answer's steps", TOKEN_LATENCY_BUCKETS
        )
        self.time_per_output_token = self._add_histogram(
            "time_per_output_token_seconds",
            "An answer's mean, after its first",
            TOKEN_LATENCY_BUCKETS,
        )
        self.queue_time = self._add_histogram("queue_time_seconds", "In the engine's queue")
        self.prefill_time = self._add_histogram(
            "prefill_time_seconds", "To the first token, without the queue"
        )
        self.decode_time = self._add_histogram("decode_time_seconds", "From first token to last")
        self.request_duration = self._add_histogram(
            "request_duration_seconds", "Of finished answers"
        )
        self.prompt_length = self._add_histogram(
            "request_prompt_tokens", "Of finished answers", LENGTH_BUCKETS
        )
        self.output_length = self._add_histogram(
            "request_generation_tokens", "Of finished answers", LENGTH_BUCKETS
        )
        self.registry = CollectorRegistry()
        self.registry.register(self)
        # Memory, CPU time and open files, of the front end and of rank 0.
        ProcessCollector(registry=self.registry)
        engine_pid = client.processes.by_rank[0].pid
        ProcessCollector("minidsv4_engine", pid=lambda: engine_pid, registry=self.registry)

    def _add_histogram(
        self, name: str, help_text: str, buckets: Sequence[float] = LATENCY_BUCKETS
    ) -> Histogram:
        histogram = Histogram(f"minidsv4_{name}", help_text, buckets=buckets, registry=None)
        self._histograms.append(histogram)
        return histogram

    def collect(self) -> Iterator[Metric]:
        for metric in self._collect_once():
            yield metric
            for name in VLLM_NAMES.get(metric.name.removeprefix("minidsv4_"), []):
                yield _renamed(metric, f"vllm:{name}", {"model_name": self.model_name})

    def _collect_once(self) -> Iterator[Metric]:
        stats = self.client.stats
        counts = self.counts
        yield _gauge("requests_running", "Requests that hold pages", stats.num_running)
        yield _gauge("requests_waiting", "Requests in the engine's queue", stats.num_waiting)
        yield _gauge("kv_pages_in_use", "Pages held by requests", stats.pages_in_use)
        yield _gauge("kv_cache_usage", "The share of pages held by requests", stats.cache_usage)
        yield _counter(
            "requests_finished", "Answers that reached their end", self.finish_reasons.total()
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
        yield _counter("spec_proposed_tokens", "Proposals verified", stats.proposed_tokens)
        yield _counter("spec_accepted_tokens", "Proposals accepted", stats.accepted_tokens)
        yield _counter("expert_cache_hits", "Experts found on the GPU", stats.expert_hits)
        yield _counter("expert_cache_misses", "Experts copied to the GPU", stats.expert_misses)
        yield _counter("expert_cache_moved_bytes", "Bytes of those", stats.expert_bytes_moved)

        by_reason = CounterMetricFamily(
            "minidsv4_finish_reasons", "Finished answers", labels=["finished_reason"]
        )
        for reason, count in self.finish_reasons.items():
            by_reason.add_metric([reason], count)
        yield by_reason
        if stats.num_pages:  # The engine's first report brings it.
            cache_config = GaugeMetricFamily(
                "minidsv4_cache_config_info",
                "The cache's size",
                labels=["block_size", "num_gpu_blocks"],
            )
            cache_config.add_metric([str(stats.page_size), str(stats.num_pages)], 1)
            yield cache_config
        for histogram in self._histograms:
            yield from histogram.collect()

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
            f"{stats.pages_in_use} pages in use ({stats.cache_usage:.0%} of the cache); "
            f"prompt {prompt_tokens / seconds:.0f} tokens/s ({hit_rate:.0%} cached), "
            f"generation {generation_tokens / seconds:.1f} tokens/s"
        )
        drafts = stats.drafts - old_stats.drafts
        if drafts:
            accepted_tokens = stats.accepted_tokens - old_stats.accepted_tokens
            description += f", acceptance length {1 + accepted_tokens / drafts:.2f}"
        expert_hits = stats.expert_hits - old_stats.expert_hits
        expert_lookups = expert_hits + stats.expert_misses - old_stats.expert_misses
        if expert_lookups:
            description += f", {expert_hits / expert_lookups:.0%} expert cache hits"
        if stats.prefill_tokens:
            description += (
                f"; prefilled {stats.prefilled_tokens:,} of {stats.prefill_tokens:,} tokens"
            )
        return description


class AnswerMeter:
    """Counts and times one answer, as the front end sees it."""

    def __init__(self, metrics: Metrics, arrival_time: float) -> None:
        self.metrics = metrics
        self.arrival_time = arrival_time
        self.first_token_time: float | None = None
        self.last_token_time = arrival_time

    def record(
        self, output: Output, processor: OutputProcessor, num_new_tokens: int, finished: bool
    ) -> None:
        """Call this once `processor` has taken `output`."""
        if not (num_new_tokens or finished):
            return  # It holds only prompt logprobs.
        metrics = self.metrics
        now = time.monotonic()
        metrics.counts.generation_tokens += num_new_tokens
        if self.first_token_time is None:
            self.first_token_time = now
            metrics.counts.prompt_tokens += len(processor.prompt_token_ids)
            metrics.counts.cached_tokens += processor.cached_tokens
            metrics.time_to_first_token.observe(now - self.arrival_time)
            metrics.queue_time.observe(output.queue_seconds)
            metrics.prefill_time.observe(now - self.arrival_time - output.queue_seconds)
        else:
            metrics.inter_token_latency.observe(now - self.last_token_time)
        self.last_token_time = now
        if finished:
            self._record_end(processor, decode_seconds=now - self.first_token_time)

    def _record_end(self, processor: OutputProcessor, decode_seconds: float) -> None:
        metrics = self.metrics
        metrics.finish_reasons[str(processor.finish_reason)] += 1
        metrics.request_duration.observe(self.last_token_time - self.arrival_time)
        metrics.decode_time.observe(decode_seconds)
        metrics.prompt_length.observe(len(processor.prompt_token_ids))
        metrics.output_length.observe(processor.num_output_tokens)
        if processor.num_output_tokens > 1:
            metrics.time_per_output_token.observe(
                decode_seconds / (processor.num_output_tokens - 1)
            )


def _renamed(metric: Metric, name: str, labels: dict[str, str]) -> Metric:
    renamed = Metric(name, metric.documentation, metric.type)
    for sample in metric.samples:
        suffix = sample.name.removeprefix(metric.name)
        renamed.add_sample(name + suffix, sample.labels | labels, sample.value)
    return renamed


def _gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"minidsv4_{name}", help_text, value)


def _counter(name: str, help_text: str, value: int) -> Metric:
    return CounterMetricFamily(f"minidsv4_{name}", help_text, value)
