"""The benchmark's cases. Each prints its lines as it goes."""

import gc
import statistics
from typing import Any

import torch

from minidsv4.bench import floors
from minidsv4.bench.timing import SHORT_CONTEXT, Timer, local_timer
from minidsv4.kernels.gpu import describe_gpu
from minidsv4.llm import LLM
from minidsv4.mem_cache.translator import Space
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.moe import MoE

BATCH_SIZES = (1, 16, 64)
PREFILL_TOKENS = 8192


def report(case: str, seconds: float, floor: float | None = None, note: str = "") -> None:
    ratio = f"{floor * 1e3:8.2f} ms floor {seconds / floor:5.2f}×" if floor else ""
    print(f"{case:<40}{seconds * 1e3:10.2f} ms  {ratio:<25} {note}".rstrip(), flush=True)


def report_main_cases(timer: Timer, suffix: str = "") -> None:
    """Without floors, so that it works for any server."""
    for batch_size in BATCH_SIZES:
        report(f"decode, batch {batch_size}{suffix}", timer.decode(batch_size))
    report(f"prefill of {PREFILL_TOKENS:,}{suffix}", timer.prefill(PREFILL_TOKENS))


class Bench:
    """Each public method is a case of `--cases`."""

    def __init__(self, model: str, repeats: int, backend: str) -> None:
        self.model = model
        self.repeats = repeats
        self.backend = backend
        self.llm: LLM | None = None
        self.llm_options: dict[str, Any] = {}
        self.prefill_seconds: float | None = None
        self.ceilings = floors.measure_ceilings()
        print(
            f"{describe_gpu()}: {self.ceilings.bytes_per_second / 1e12:.2f} TB/s, "
            f"{self.ceilings.flops_per_second / 1e12:.0f} TFLOP/s"
        )

    def decode(self) -> None:
        for batch_size in BATCH_SIZES:
            self._decode_with_floor(f"decode, batch {batch_size}", batch_size)

    def prefill(self) -> None:
        llm, timer = self._start()
        case = f"prefill of {PREFILL_TOKENS:,}"
        self.prefill_seconds = timer.prefill(PREFILL_TOKENS)
        if not isinstance(llm.engine.model, DeepseekV41):
            report(case, self.prefill_seconds)
            return
        work = floors.prefill_work(llm.engine.model, PREFILL_TOKENS)
        note = f"{work.flops / 1e12:.0f} TFLOP, {work.num_bytes / 1e9:.1f} GB"
        report(f"{case}, bounded replay", self.prefill_seconds, self.ceilings.floor(work), note)

    def long(self) -> None:
        llm, timer = self._start()
        short_step = timer.decode(1)
        long_step = timer.decode(1, 65536)
        note = f"{long_step / short_step:.2f}× the short step"
        report("decode, batch 1, context 65,536", long_step, note=note)
        self._long_prefill(PREFILL_TOKENS)
        self._long_prefill(262144)
        pool = llm.engine.pool
        bytes_per_token = pool.page_bytes(Space.FULL) / pool.page_size
        print(f"full-context cache: {bytes_per_token:.0f} bytes a token")

    def million(self) -> None:
        self._long_prefill(1_000_000)

    def curve(self) -> None:
        _, timer = self._start()
        for batch_size in (1, 2, 4, 8, 16, 32, 64):
            seconds = timer.decode(batch_size)
            note = f"{1 / seconds:.0f} tokens/s each, {batch_size / seconds:.0f} in all"
            report(f"decode, batch {batch_size}", seconds, note=note)

    def off(self) -> None:
        _, timer = self._start(decoder_replay="off")
        seconds = timer.prefill(PREFILL_TOKENS)
        note = ""
        if self.prefill_seconds:
            note = f"{seconds / self.prefill_seconds:.2f}× bounded replay"
        report(f"prefill of {PREFILL_TOKENS:,}, replay off", seconds, note=note)

    def dspark(self) -> None:
        """Random weights accept next to nothing, so a token is a step."""
        case = "DSpark step, batch 1, 6 rows"
        self._decode_with_floor(case, 1, speculative="dspark", num_speculative_tokens=5)

    def eager(self) -> None:
        _, timer = self._start(attention_backend="torch", enforce_eager=True)
        report_main_cases(timer, ", torch backend, eager")

    def _start(self, **options: Any) -> tuple[LLM, Timer]:
        """Only one engine fits, so it is kept until other options are asked for."""
        if self.llm is None or self.llm_options != options:
            self.llm = None
            gc.collect()
            torch.cuda.empty_cache()
            defaults = dict(
                load_format="dummy",
                enable_prefix_caching=False,
                speculative="off",
                max_num_seqs=max(BATCH_SIZES),
                attention_backend=self.backend,
            )
            self.llm = LLM(self.model, **defaults | options)
            self.llm_options = options
        return self.llm, local_timer(self.llm, self.repeats)

    def _decode_with_floor(self, case: str, batch_size: int, **options: Any) -> None:
        llm, timer = self._start(**options)
        seconds = timer.decode(batch_size)
        runner = llm.engine.runner
        distinct = floors.distinct_experts(
            runner, lambda: timer.once(batch_size, SHORT_CONTEXT, 20), num_steps=15
        )
        work = floors.decode_work(runner, distinct)
        per_layer = [distinct[layer] for layer in find_all(llm.engine.model, MoE)]
        mean_distinct = statistics.fmean(per_layer or [0])
        note = f"{work.num_bytes / 1e9:.1f} GB, {mean_distinct:.1f} distinct experts a layer"
        report(case, seconds, self.ceilings.floor(work), note)

    def _long_prefill(self, num_tokens: int) -> None:
        _, timer = self._start()
        torch.cuda.reset_peak_memory_stats()
        seconds = timer.once(1, num_tokens, 1)
        temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        note = f"{seconds / num_tokens * 1e6:.1f} µs a token, {temporary / 1e9:.2f} GB temporary"
        report(f"prefill of {num_tokens:,}, one run", seconds, note=note)
