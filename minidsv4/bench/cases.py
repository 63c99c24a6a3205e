"""The cases that time an engine in this process. Each reports its lines as it goes."""

import gc
import statistics
import time
from typing import Any

import torch

from minidsv4.bench import floors
from minidsv4.bench.driver import run_requests
from minidsv4.bench.geometry import BENCH_OPTIONS
from minidsv4.bench.results import CaseError, Results, describe_options
from minidsv4.bench.scenarios import evict_window_pages, measure_interference
from minidsv4.bench.sizes import Sizes
from minidsv4.bench.timing import Timer, local_timer
from minidsv4.configs.sampling import SamplingParams
from minidsv4.kernels.gpu import describe_gpu
from minidsv4.llm import LLM
from minidsv4.mem_cache.translator import Space
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.moe import MoE

TOP_P = 0.9
RESUMED_ANSWER_TOKENS = 16


def report_main_cases(timer: Timer, sizes: Sizes, results: Results, suffix: str = "") -> None:
    """Without floors, so that it works for any server."""
    for batch_size in sizes.batch_sizes:
        seconds = timer.decode(batch_size, sizes.short_context, sizes.timed_steps)
        results.add("decode", f"decode, batch {batch_size}{suffix}", seconds)
    results.add("prefill", f"prefill of {sizes.prefill:,}{suffix}", timer.prefill(sizes.prefill))


class Bench:
    """Each case of `--cases` is the method of that name.

    An engine takes longer to start than most cases to run. So they share one with the default
    options and the prefix cache on, which their random prompts hit only where a case means them to.
    """

    def __init__(
        self,
        model: str,
        sizes: Sizes,
        results: Results,
        repeats: int = 3,
        options: dict[str, Any] | None = None,
        with_floors: bool = True,
    ) -> None:
        """`options` go to every engine, unless a case sets them itself."""
        self.model = model
        self.sizes = sizes
        self.results = results
        self.repeats = repeats
        self.base_options = BENCH_OPTIONS | (options or {})
        self.with_floors = with_floors
        self.llm: LLM | None = None
        self.llm_options: dict[str, Any] = {}
        # Of the shared engine, for the cases that compare with them.
        self.prefill_seconds: float | None = None
        self.decode_seconds: dict[int, float] = {}  # by batch size

        self.ceilings: floors.Ceilings | None = None  # A CPU gets no floors.
        if torch.cuda.is_available() and with_floors:
            self.ceilings = floors.measure_ceilings()
            print(
                f"{describe_gpu()}: {self.ceilings.bytes_per_second / 1e12:.2f} TB/s, "
                f"{self.ceilings.flops_per_second / 1e12:.0f} TFLOP/s"
            )

    def start(self, **options: Any) -> tuple[LLM, Timer]:
        """Only one engine fits, so it is kept until other options are asked for."""
        if self.llm is None or self.llm_options != options:
            self.close()
            start_time = time.perf_counter()
            self.llm = LLM(self.model, **self.base_options | options)
            self.llm_options = options
            local_timer(self.llm, self.repeats).once(1, self.sizes.short_context, 1)
            seconds = time.perf_counter() - start_time
            # A trace is a temporary file, whose name would say nothing.
            shown = {name: value for name, value in options.items() if name != "routing_trace"}
            note = describe_options(shown)
            self.results.add("startup", "start-up, to the first token", seconds, note=note)
            gc.collect()  # Or start-up's garbage would bring on a full collection in a timed run.
        return self.llm, local_timer(self.llm, self.repeats)

    def close(self) -> None:
        if self.llm:
            self.llm.close()
            self.llm = None
        torch.cuda.empty_cache()

    def decode(self) -> None:
        for batch_size in self.sizes.batch_sizes:
            seconds = self._greedy_step(batch_size)
            self._report_decode("decode", f"decode, batch {batch_size}", batch_size, seconds)

    def prefill(self) -> None:
        llm, timer = self.start()
        name = f"prefill of {self.sizes.prefill:,}"
        seconds = timer.prefill(self.sizes.prefill)
        self.prefill_seconds = seconds
        if not isinstance(llm.engine.model, DeepseekV41):
            self.results.add("prefill", name, seconds)
            return
        work = floors.prefill_work(llm.engine.model, self.sizes.prefill)
        note = f"{work.flops / 1e12:.0f} TFLOP, {work.num_bytes / 1e9:.1f} GB"
        self.results.add("prefill", f"{name}, bounded replay", seconds, self._floor(work), note)

    def rows(self) -> None:
        """No size has a warm-up of its own, since the median leaves out one slow run."""
        _, timer = self.start()
        for num_rows in self.sizes.rows:
            seconds = statistics.median(timer.once(1, num_rows, 1) for _ in range(self.repeats))
            note = f"{seconds / num_rows * 1e6:,.1f} µs a row"
            self.results.add("rows", f"prefill of {num_rows:,}", seconds, note=note, rows=num_rows)

    def cached(self) -> None:
        llm, timer = self.start()
        params = SamplingParams(max_tokens=1, temperature=0, ignore_eos=True)
        history = timer.prompt(self.sizes.cached_history)
        llm.generate([history], params)
        times = []
        hits = []
        for _ in range(self.repeats):
            prompt = history + timer.prompt(self.sizes.cached_turn)
            start_time = time.perf_counter()
            (completion,) = llm.generate([prompt], params)
            times.append(time.perf_counter() - start_time)
            hits.append(completion.cached_tokens)

        name = f"{self.sizes.cached_turn:,} new tokens on {len(history):,} cached"
        hit = min(hits)
        note = f"{hit:,} cached tokens"
        self.results.add("cached", name, statistics.median(times), note=note, cached_tokens=hit)
        if hit < len(history):
            raise CaseError(f"only {hit:,} of the history's {len(history):,} tokens were hits")

    def gap(self) -> None:
        """One run of each, since a long prefill is many steps."""
        llm, timer = self.start()
        long_length = self.sizes.long_context
        short_length = self.sizes.short_context
        (alone,) = run_requests(llm.engine, [timer.prompt(long_length)], max_tokens=1)
        shared = measure_interference(
            llm.engine,
            stream_prompt=timer.prompt(short_length),
            long_prompt=timer.prompt(long_length),
            short_prompt=timer.prompt(short_length),
        )
        ratio = shared.long_first_token / alone.first_token_seconds
        name = f"prefill of {long_length:,}"
        self.results.add("gap", f"{name}, alone", alone.first_token_seconds)
        self.results.add(
            "gap",
            f"{name}, with a stream decoding",
            shared.long_first_token,
            note=f"{ratio:.2f}× alone",
            ratio=ratio,
        )
        self.results.add("gap", "longest gap between the stream's tokens", shared.max_gap)
        short_name = f"first token of {short_length:,} that arrive just after"
        self.results.add("gap", short_name, shared.short_first_token)

    def choices(self) -> None:
        llm, _ = self.start()
        length = self.sizes.choices_prompt
        num_choices = self.sizes.num_choices
        one = local_timer(llm, self.repeats, temperature=1).prefill(length)
        self.results.add("choices", f"n=1 on a prompt of {length:,}", one)
        timer = local_timer(llm, self.repeats, temperature=1, num_choices=num_choices)
        many = timer.prefill(length)
        name = f"n={num_choices} on a prompt of {length:,}"
        self.results.add("choices", name, many, note=f"{many / one:.2f}× n=1", ratio=many / one)

    def top_p(self) -> None:
        llm, _ = self.start()
        batch_size = max(self.sizes.batch_sizes)
        greedy = self._greedy_step(batch_size)
        timer = local_timer(llm, self.repeats, temperature=1, top_p=TOP_P)
        seconds = timer.decode(batch_size, self.sizes.short_context, self.sizes.timed_steps)
        ratio = seconds / greedy
        note = f"{ratio:.2f}× greedy's {greedy * 1e3:.2f} ms"
        name = f"decode, batch {batch_size}, top_p {TOP_P}"
        self.results.add("top_p", name, seconds, note=note, ratio=ratio)

    def context(self) -> None:
        self._long_decode("context")

    def long(self) -> None:
        llm, _ = self.start()
        self._long_decode("long")
        self._long_prefill("long", self.sizes.prefill)
        self._long_prefill("long", self.sizes.long_prefill)
        pool = llm.engine.pool
        bytes_per_token = pool.page_bytes(Space.FULL) / pool.page_size
        print(f"full-context cache: {bytes_per_token:.0f} bytes a token")

    def million(self) -> None:
        self._long_prefill("million", self.sizes.longest_prefill)

    def curve(self) -> None:
        for exponent in range(max(self.sizes.batch_sizes).bit_length()):
            batch_size = 1 << exponent
            seconds = self._greedy_step(batch_size)
            note = f"{1 / seconds:.0f} tokens/s each, {batch_size / seconds:.0f} in all"
            name = f"decode, batch {batch_size}"
            self.results.add("curve", name, seconds, note=note, batch_size=batch_size)

    def resume(self) -> None:
        llm, timer = self.start()
        if llm.engine.pool.unified:  # There, window pages cannot be evicted apart from the others.
            llm, timer = self.start(kv_pool="static")
        engine = llm.engine
        room = engine.limits.max_model_len - self.sizes.resume_turn - RESUMED_ANSWER_TOKENS
        history = timer.prompt(min(self.sizes.resume_history, room))
        prompt = history + timer.prompt(self.sizes.resume_turn)
        (cold,) = run_requests(engine, [prompt], RESUMED_ANSWER_TOKENS)
        (intact,) = run_requests(engine, [prompt], RESUMED_ANSWER_TOKENS)
        self.results.add(
            "resume",
            f"turn on {len(history):,}, windows intact",
            intact.first_token_seconds,
            note=f"{intact.cached_tokens:,} cached tokens",
            cached_tokens=intact.cached_tokens,
        )

        runs = []
        for _ in range(self.repeats):
            evict_window_pages(engine)
            runs += run_requests(engine, [prompt], RESUMED_ANSWER_TOKENS)
            if runs[-1].cached_tokens == 0:
                break  # A miss is a prefill of the whole history, which needs no median.
        hit = min(run.cached_tokens for run in runs)
        num_equal = min(_common_prefix_length(run.token_ids, cold.token_ids) for run in runs)
        self.results.add(
            "resume",
            f"turn on {len(history):,}, windows evicted",
            statistics.median(run.first_token_seconds for run in runs),
            note=f"{hit:,} cached tokens; "
            f"the first {num_equal} of {RESUMED_ANSWER_TOKENS} tokens are a cold run's",
            cached_tokens=hit,
            equal_tokens=num_equal,
            answer_tokens=RESUMED_ANSWER_TOKENS,
        )

    def throughput(self) -> None:
        """Requests of one length end together, so a second wave would only repeat the first."""
        llm, _ = self.start()
        default_requests = llm.engine.max_requests
        self._throughput(default_requests, ", default options")
        for num_requests in self.sizes.throughput_requests:
            if num_requests > default_requests:
                self.start(max_num_seqs=max(self.sizes.throughput_requests))
            if num_requests != default_requests:
                self._throughput(num_requests)

    def off(self) -> None:
        _, timer = self.start(decoder_replay="off")
        seconds = timer.prefill(self.sizes.prefill)
        note = ""
        if self.prefill_seconds:
            note = f"{seconds / self.prefill_seconds:.2f}× bounded replay"
        name = f"prefill of {self.sizes.prefill:,}, replay off"
        self.results.add("off", name, seconds, note=note)

    def dspark(self) -> None:
        """Random weights accept next to nothing, so a token is a step."""
        _, timer = self.start(speculative="dspark", num_speculative_tokens=5)
        seconds = timer.decode(1, self.sizes.short_context, self.sizes.timed_steps)
        self._report_decode("dspark", "DSpark step, batch 1, 6 rows", 1, seconds)

    def eager(self) -> None:
        _, timer = self.start(attention_backend="torch", enforce_eager=True)
        report_main_cases(timer, self.sizes, self.results, ", torch backend, eager")

    def _floor(self, work: floors.Work) -> float | None:
        return self.ceilings.floor(work) if self.ceilings else None

    def _greedy_step(self, batch_size: int) -> float:
        """On the shared engine. Several cases need it, and it is measured once."""
        _, timer = self.start()
        if batch_size not in self.decode_seconds:
            seconds = timer.decode(batch_size, self.sizes.short_context, self.sizes.timed_steps)
            self.decode_seconds[batch_size] = seconds
        return self.decode_seconds[batch_size]

    def _report_decode(self, case: str, name: str, batch_size: int, seconds: float) -> None:
        """With its floor, from the experts that the running engine chooses."""
        if not self.with_floors:
            self.results.add(case, name, seconds)
            return
        llm, timer = self.start(**self.llm_options)
        runner = llm.engine.runner
        distinct = floors.distinct_experts(
            runner, lambda: timer.once(batch_size, self.sizes.short_context, 20), num_steps=15
        )
        work = floors.decode_work(runner, distinct)
        per_layer = [distinct[layer] for layer in find_all(llm.engine.model, MoE)]
        mean_distinct = statistics.fmean(per_layer or [0])
        note = f"{work.num_bytes / 1e9:.1f} GB, {mean_distinct:.1f} distinct experts a layer"
        self.results.add(case, name, seconds, self._floor(work), note)

    def _long_decode(self, case: str) -> None:
        _, timer = self.start()
        short_step = self._greedy_step(1)
        # Finding a long prompt in the cache takes a time that varies, so more steps are timed.
        num_steps = 2 * self.sizes.timed_steps
        long_step = timer.cached_decode(self.sizes.long_context, num_steps)
        name = f"decode, batch 1, context {self.sizes.long_context:,}"
        note = f"{long_step / short_step:.2f}× the short step"
        self.results.add(case, name, long_step, note=note)

    def _long_prefill(self, case: str, num_tokens: int) -> None:
        _, timer = self.start()
        on_gpu = torch.cuda.is_available()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = timer.once(1, num_tokens, 1)
        note = f"{seconds / num_tokens * 1e6:.1f} µs a token"
        if on_gpu:
            temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            note += f", {temporary / 1e9:.2f} GB temporary"
        self.results.add(case, f"prefill of {num_tokens:,}, one run", seconds, note=note)

    def _throughput(self, num_requests: int, suffix: str = "") -> None:
        """One run on the running engine."""
        _, timer = self.start(**self.llm_options)
        length = self.sizes.throughput_length
        seconds = timer.once(num_requests, length, length)
        tokens_per_second = num_requests * length / seconds
        self.results.add(
            "throughput",
            f"{num_requests:,} × {length:,} in and out{suffix}",
            seconds,
            note=f"{tokens_per_second:,.0f} output tokens/s",
            requests=num_requests,
            output_tokens_per_second=tokens_per_second,
        )


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=True))
    return next((index for index, (left, right) in pairs if left != right), len(first))
