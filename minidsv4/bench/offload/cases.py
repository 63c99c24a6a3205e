"""The cases that time an engine or a server whose experts lie in host memory."""

import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from prometheus_client.parser import text_string_to_metric_families

from minidsv4.bench import floors
from minidsv4.bench.cases import Bench
from minidsv4.bench.client import Client
from minidsv4.bench.driver import Driver
from minidsv4.bench.offload.memory import benchmark_plan
from minidsv4.bench.offload.phases import CacheCounts, Phase, PhasedDecode, PhaseResult
from minidsv4.bench.offload.routing import (
    ConstantRouting,
    ExpertIds,
    RoutingShape,
    SyntheticRouting,
    UniformRouting,
)
from minidsv4.bench.results import CaseError
from minidsv4.bench.serving.server import running_server
from minidsv4.bench.sizes import OffloadDecode, Steps
from minidsv4.bench.timing import Timer
from minidsv4.engine.engine import Engine
from minidsv4.model.deepseek_v41 import DeepseekV41

STEPS_DURING_A_SCRAPE = 8  # at most, that a server runs until it has answered for its metrics


class OffloadBench:
    """Each case is the method of its name. Those in this process share one engine."""

    def __init__(self, bench: Bench, folder: Path) -> None:
        self.bench = bench
        self.results = bench.results
        self.sizes = bench.sizes.offload
        layers = benchmark_plan(bench.model).expert_layers
        router = layers[0].router
        self.shape = RoutingShape(len(layers), len(router.gate), router.topk)

        # The trace outside the phases. Their prompts are not timed, so they need not miss.
        constant = ConstantRouting(self.shape, self.sizes.batched.batch_size)
        self.background = constant.take(self.sizes.trace_positions)
        self.trace_path = folder / "routing.npy"

        self.link_speed: float | None = None  # bytes a second
        if torch.cuda.is_available():
            self.link_speed = floors.measure_link_speed()
            self.results.link_bytes_per_second = self.link_speed
            print(f"pinned host memory to the GPU: {self.link_speed / 1e9:.1f} GB/s", flush=True)

    def offload(self) -> None:
        self._decode("offload", self.sizes.single)

    def offload_batch(self) -> None:
        self._decode("offload_batch", self.sizes.batched)

    def offload_prefill(self) -> None:
        """A decode is broken off for the prefills, and its routing then goes on where it was."""
        decode_routing = SyntheticRouting(self.shape, num_requests=1)
        (before,) = self._run([Phase(decode_routing, self.sizes.steps_before_prefills)])

        # The uniform prefills come last. If they flush the cache, they leave nothing of use in it.
        for routing_class in (SyntheticRouting, UniformRouting):
            routing = routing_class(self.shape, num_requests=1)
            self._set_trace(routing.take(self.sizes.trace_positions))
            for num_tokens in self.sizes.prefills:
                self._prefill(num_tokens, routing.label)

        steps = Steps(warm_up=0, timed=self.sizes.steps_after_prefills)
        (after,) = self._run([Phase(decode_routing, steps)])
        self.results.add(
            "offload_prefill",
            f"decode after the prefills, {after.routing.label}",
            after.seconds,
            note=f"{after.hit_rate:.1%} hits in its first {steps.timed} steps, "
            f"{before.hit_rate:.1%} before",
            hit_rate=after.hit_rate,
            hit_rate_before=before.hit_rate,
        )

    def offload_http(self) -> None:
        """One streamed answer, timed by its client. The counts are the server's metrics."""
        bench = self.bench
        bench.close()
        phases = self._phases(self.sizes.single)
        decode = PhasedDecode(bench.sizes.short_context, phases, STEPS_DURING_A_SCRAPE)
        np.save(self.trace_path, decode.trace(self.background))
        options = bench.base_options | dict(routing_trace=self.trace_path)
        prompt = [0] * decode.prompt_length  # The trace routes it, whatever its tokens.

        start_time = time.perf_counter()
        with running_server(bench.model, options) as client:
            self.results.add("startup", "start-up of the server", time.perf_counter() - start_time)
            output_lengths = client.count_tokens(prompt, decode.num_output_tokens)
            measured = decode.measure(output_lengths, lambda: _server_counts(client))
            self._report_decodes("offload_http", "decode over HTTP", measured)

    def _start(self) -> tuple[Engine, Timer]:
        is_new = "routing_trace" not in self.bench.llm_options or self.bench.llm is None
        if is_new:
            np.save(self.trace_path, self.background)
        llm, timer = self.bench.start(routing_trace=self.trace_path)
        cache = llm.engine.expert_cache
        if cache is None:
            raise CaseError("every expert is resident: pass --expert-cache-share or --gpu-memory")
        if is_new:
            layout = cache.layout
            print(
                f"{layout.num_slots:,} of {self.shape.total_experts:,} experts are cached "
                f"({layout.num_slots / self.shape.total_experts:.1%}), "
                f"of {layout.expert_bytes / 1e6:.1f} MB each; "
                f"the host holds {'the others' if layout.swaps else 'all'}; "
                f"chunks have up to {llm.engine.scheduler.max_rows:,} rows",
                flush=True,
            )
        return llm.engine, timer

    def _set_trace(self, topk_ids: ExpertIds) -> None:
        """In place, since the graphs hold its address."""
        engine, _ = self._start()
        engine.model.layers[0].ffn.routing_trace.topk_ids.copy_(torch.from_numpy(topk_ids))

    def _phases(self, sizes: OffloadDecode) -> list[Phase]:
        return [
            Phase(ConstantRouting(self.shape, sizes.batch_size), sizes.constant),
            Phase(SyntheticRouting(self.shape, sizes.batch_size), sizes.synthetic),
            Phase(UniformRouting(self.shape, sizes.batch_size), sizes.uniform),
        ]

    def _decode(self, case: str, sizes: OffloadDecode) -> None:
        measured = self._run(self._phases(sizes))
        self._report_decodes(case, f"decode, batch {sizes.batch_size}", measured)

    def _run(self, phases: list[Phase]) -> list[PhaseResult]:
        engine, timer = self._start()
        decode = PhasedDecode(self.bench.sizes.short_context, phases)
        self._set_trace(decode.trace(self.background))
        batch_size = phases[0].routing.num_requests
        with Driver(engine) as driver:
            prompts = [timer.prompt(decode.prompt_length) for _ in range(batch_size)]
            timelines = [driver.add(prompt, decode.num_output_tokens) for prompt in prompts]
            driver.step()
            allocations = engine.scheduler.running.values()
            if len({item.request_index % batch_size for item in allocations}) < batch_size:
                raise CaseError("the requests did not start together, each with its own routing")

            def output_lengths() -> Iterator[int]:
                while True:
                    yield min(len(timeline.token_ids) for timeline in timelines)
                    driver.step()

            return list(decode.measure(output_lengths(), lambda: _engine_counts(engine)))

    def _report_decodes(self, case: str, name: str, measured: Iterable[PhaseResult]) -> None:
        """The constant routing comes first, and its step stands for the resident model's."""
        resident_seconds = 0.0
        for result in measured:
            routing = result.routing
            floor = None
            copy_seconds = None
            tokens_per_second = routing.num_requests / result.seconds
            note = f"{tokens_per_second:.1f} tokens/s, {result.hit_rate:.1%} hits, "
            note += f"{result.bytes_moved / 1e6:,.0f} MB a step"
            if self.link_speed:
                copy_seconds = result.bytes_moved / self.link_speed
                note += f" ({copy_seconds * 1e3:.2f} ms)"
                if isinstance(routing, ConstantRouting):  # A tiny cache misses even so.
                    resident_seconds = result.seconds - copy_seconds
                else:
                    floor = resident_seconds + copy_seconds
            self.results.add(
                case,
                f"{name}, {routing.label}",
                result.seconds,
                floor,
                note,
                tokens_per_second=tokens_per_second,
                hit_rate=result.hit_rate,
                bytes_moved=result.bytes_moved,
                copy_seconds=copy_seconds,
            )

    def _prefill(self, num_tokens: int, routing_label: str) -> None:
        """Without a warm-up: start-up has run the largest step, and a run takes seconds."""
        engine, timer = self._start()
        repeats = self.bench.repeats
        bytes_before = _engine_counts(engine).bytes_moved
        seconds = statistics.median(timer.once(1, num_tokens, 1) for _ in range(repeats))
        bytes_moved = (_engine_counts(engine).bytes_moved - bytes_before) / repeats

        floor = None
        note = f"{num_tokens / seconds:,.0f} tokens/s, {bytes_moved / 1e9:.1f} GB moved"
        if self.link_speed and self.bench.ceilings:
            assert engine.expert_cache
            layout = engine.expert_cache.layout
            # Moving an expert again for a later chunk is the engine's choice, and not in a floor.
            uncached_bytes = (self.shape.total_experts - layout.num_slots) * layout.expert_bytes
            floor = min(bytes_moved, uncached_bytes) / self.link_speed
            note += f" ({bytes_moved / self.link_speed * 1e3:,.0f} ms)"
            if isinstance(engine.model, DeepseekV41):
                work = floors.prefill_work(engine.model, num_tokens)
                compute_seconds = self.bench.ceilings.floor(work)
                floor = max(floor, compute_seconds)
                note += f", {compute_seconds * 1e3:,.0f} ms of computing"
        self.results.add(
            "offload_prefill",
            f"prefill of {num_tokens:,}, {routing_label}",
            seconds,
            floor,
            note,
            rows=num_tokens,
            bytes_moved=bytes_moved,
        )


def _engine_counts(engine: Engine) -> CacheCounts:
    stats = engine.expert_stats
    return CacheCounts(engine.counters.steps, stats.hits, stats.misses, stats.bytes_moved)


def _server_counts(client: Client) -> CacheCounts:
    families = text_string_to_metric_families(client.metrics())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return CacheCounts(
        steps=values["minidsv4_steps_total"],
        hits=values["minidsv4_expert_cache_hits_total"],
        misses=values["minidsv4_expert_cache_misses_total"],
        bytes_moved=values["minidsv4_expert_cache_moved_bytes_total"],
    )
