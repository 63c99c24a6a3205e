"""What Engram's tables cost on a disk, warm and cold, against host memory."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from minidsv4.bench.cases import Bench
from minidsv4.bench.driver import Driver
from minidsv4.bench.offload.page_cache import file_system_of, make_cold
from minidsv4.bench.results import CaseError
from minidsv4.bench.scenarios import SETTLING_TOKENS
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.llm import LLM
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.engram import DiskEngram

PROMPT_LENGTH = 16  # of a decode. A long one would take many cold reads before the clock starts.


class EngramBench:
    """Each case is the method of its name, and has an engine of its own."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.sizes = bench.sizes.offload
        self.seconds: dict[tuple[str, str], float] = {}  # by case and name

    def engram_host(self) -> None:
        self._start("host")
        self._measure("engram_host", "in host memory")

    def engram_disk(self) -> None:
        engrams = find_all(self._start("disk").engine.model, DiskEngram)
        tables = [engram.disk_table for engram in engrams]
        arrays = [array for table in tables for array in (table.data, table.scale)]
        file_system = file_system_of(Path(tempfile.gettempdir()))
        gib = sum(array.nbytes for array in arrays) / 2**30
        print(f"Engram's tables: {gib:.1f} GiB, on {file_system}", flush=True)

        def make_tables_cold() -> None:
            for array in arrays:
                make_cold(array)

        # The engine has just written the files, so they start warm.
        self._measure("engram_disk", "on disk, warm")
        self._measure("engram_disk", "on disk, cold", prepare=make_tables_cold)

    def _start(self, memory: Literal["host", "disk"]) -> LLM:
        """It captures no graph for larger steps than these cases have."""
        if not checked_config(EngineOptions(model=self.bench.model)).engram_table_bytes:
            raise CaseError("the model has no Engram tables")
        max_rows = self.sizes.engram_prefill
        llm, _ = self.bench.start(engram_memory=memory, max_num_batched_tokens=max_rows)
        return llm

    def _measure(self, case: str, place: str, prepare: Callable[[], None] = lambda: None) -> None:
        """On the running engine. `prepare` is called before each timed run."""
        runs = {
            f"decode, batch {size}": functools.partial(self._decode_step, size, prepare)
            for size in self.sizes.engram_batch_sizes
        }
        prefill_name = f"prefill of {self.sizes.engram_prefill:,}"
        runs[prefill_name] = functools.partial(self._prefill, prepare)
        for name, run in runs.items():
            seconds = statistics.median(run() for _ in range(self.bench.repeats))
            host_seconds = self.seconds.get(("engram_host", name))
            self.seconds[case, name] = seconds
            extra = None if host_seconds is None else seconds - host_seconds
            note = "" if extra is None else f"{extra * 1e3:+.2f} ms against host memory"
            line = f"{name}, Engram {place}"
            self.bench.results.add(case, line, seconds, note=note, extra_seconds=extra)

    def _decode_step(self, batch_size: int, prepare: Callable[[], None]) -> float:
        """The requests sample, since a greedy one may loop and read the same rows again."""
        llm, timer = self.bench.start(**self.bench.llm_options)
        num_steps = self.sizes.engram_steps
        with Driver(llm.engine) as driver:
            timelines = [
                driver.add(timer.prompt(PROMPT_LENGTH), max_tokens=None, temperature=1)
                for _ in range(batch_size)
            ]
            last = timelines[-1]
            driver.wait_for_tokens(last, SETTLING_TOKENS)
            prepare()
            driver.step()  # The step in flight may have ended meanwhile.
            start_time = time.perf_counter()
            driver.wait_for_tokens(last, len(last.token_ids) + num_steps)
            return (time.perf_counter() - start_time) / num_steps

    def _prefill(self, prepare: Callable[[], None]) -> float:
        _, timer = self.bench.start(**self.bench.llm_options)
        prepare()
        return timer.once(1, self.sizes.engram_prefill, 1)
