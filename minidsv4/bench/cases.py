"""The benchmark's cases. Each prints its lines as it goes."""

import gc
from typing import Any

import torch

from minidsv4.bench import floors
from minidsv4.bench.timing import SHORT_CONTEXT, Timer, local
from minidsv4.llm import LLM
from minidsv4.mem_cache.translator import Space
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.footprint import experts_of

BATCHES = 1, 16, 64
PREFILL = 8192


def report(case: str, seconds: float, floor: float | None = None, note: str = "") -> None:
    against = f"{floor * 1e3:8.2f} ms floor {seconds / floor:5.2f}×" if floor else ""
    print(f"{case:<40}{seconds * 1e3:10.2f} ms  {against:<25} {note}".rstrip(), flush=True)


def served(timer: Timer, suffix: str = "") -> None:
    """The four main cases, without floors."""
    for batch in BATCHES:
        report(f"decode, batch {batch}{suffix}", timer.decode(batch))
    report(f"prefill of {PREFILL:,}{suffix}", timer.prefill(PREFILL))


class Bench:
    def __init__(self, model: str, repeats: int, backend: str) -> None:
        self.model, self.repeats, self.backend = model, repeats, backend
        self.bandwidth, self.flops = floors.measure_ceilings()
        self.current: tuple[dict[str, Any], LLM] | None = None
        self.seconds: dict[str, float] = {}
        print(
            f"{torch.cuda.get_device_name()}: {self.bandwidth / 1e12:.2f} TB/s, {self.flops / 1e12:.0f} TFLOP/s"
        )

    def start(self, **options: Any) -> tuple[LLM, Timer]:
        """Only one engine fits, so it is kept until other options are asked for."""
        if not self.current or self.current[0] != options:
            self.current = None
            gc.collect()
            torch.cuda.empty_cache()
            usual = dict(
                load_format="dummy",
                enable_prefix_caching=False,
                speculative="off",
                max_num_seqs=max(BATCHES),
            )
            self.current = (
                options,
                LLM(self.model, **usual | {"attention_backend": self.backend} | options),
            )
        return self.current[1], local(self.current[1], self.repeats)

    def _decode(self, case: str, batch: int, **options: Any) -> None:
        llm, timer = self.start(**options)
        self.seconds[case] = timer.decode(batch)
        distinct = floors.distinct_experts(
            llm.engine.runner, lambda: timer.once(batch, SHORT_CONTEXT, 20), steps=15
        )
        size = floors.decode_bytes(llm.engine.runner, distinct)
        main = [distinct[layer] for layer in experts_of(llm.engine.runner.model)]
        note = f"{size / 1e9:.1f} GB, {sum(main) / max(1, len(main)):.1f} distinct experts a layer"
        report(case, self.seconds[case], size / self.bandwidth, note)

    def decode(self) -> None:
        for batch in BATCHES:
            self._decode(f"decode, batch {batch}", batch)

    def prefill(self) -> None:
        llm, timer = self.start()
        self.seconds["prefill"] = timer.prefill(PREFILL)
        if not isinstance(model := llm.engine.runner.model, DeepseekV41):
            return report(f"prefill of {PREFILL:,}", self.seconds["prefill"])
        operations, size = floors.prefill_work(model, PREFILL)
        floor = operations / self.flops + size / self.bandwidth
        note = f"{operations / 1e12:.0f} TFLOP, {size / 1e9:.1f} GB"
        report(f"prefill of {PREFILL:,}, bounded replay", self.seconds["prefill"], floor, note)

    def _long_prefill(self, length: int) -> None:
        timer = self.start()[1]
        torch.cuda.reset_peak_memory_stats()
        seconds = timer.once(1, length, 1)
        temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        note = f"{seconds / length * 1e6:.1f} µs a token, {temporary / 1e9:.2f} GB temporary"
        report(f"prefill of {length:,}, one run", seconds, note=note)

    def long(self) -> None:
        llm, timer = self.start()
        short, long = timer.decode(1), timer.decode(1, 65536)
        report("decode, batch 1, context 65,536", long, note=f"{long / short:.2f}× the short step")
        self._long_prefill(PREFILL)
        self._long_prefill(262144)
        pool = llm.engine.runner.pool
        print(
            f"full-context cache: {pool.page_bytes(Space.FULL) / pool.page_size:.0f} bytes a token"
        )

    def million(self) -> None:
        self._long_prefill(1_000_000)

    def curve(self) -> None:
        timer = self.start()[1]
        for batch in (1, 2, 4, 8, 16, 32, 64):
            seconds = timer.decode(batch)
            report(
                f"decode, batch {batch}",
                seconds,
                note=f"{1 / seconds:.0f} tokens/s each, {batch / seconds:.0f} in all",
            )

    def off(self) -> None:
        seconds = self.start(decoder_replay="off")[1].prefill(PREFILL)
        note = (
            f"{seconds / self.seconds['prefill']:.2f}× bounded replay"
            if "prefill" in self.seconds
            else ""
        )
        report(f"prefill of {PREFILL:,}, replay off", seconds, note=note)

    def dspark(self) -> None:
        """Random weights accept next to nothing, so a token is a step."""
        self._decode(
            "DSpark step, batch 1, 6 rows", 1, speculative="dspark", num_speculative_tokens=5
        )

    def eager(self) -> None:
        served(
            self.start(attention_backend="torch", enforce_eager=True)[1], ", torch backend, eager"
        )
