"""What Engram's tables cost on a disk, cold and warm, against host memory."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from minidsv4.bench.cases import Bench
from minidsv4.bench.driver import Driver
from minidsv4.bench.offload.page_cache import file_system_of, make_cold
from minidsv4.bench.results import CaseError
from minidsv4.bench.scenarios import SETTLING_TOKENS
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.model.footprint import find_all
from minidsv4.model.layers.engram import DiskEngram

PROMPT_LENGTH = 16  # of a decode. A long one would take many cold reads before the clock starts.


def measure_engram_disk(bench: Bench) -> None:
    table_bytes = checked_config(EngineOptions(model=bench.model)).engram_table_bytes
    if not table_bytes:
        raise CaseError("the model has no Engram tables")
    file_system = file_system_of(Path(tempfile.gettempdir()))
    print(f"Engram's tables: {table_bytes / 2**30:.1f} GiB, on {file_system}", flush=True)

    bench.start(engram_memory="host")
    host_seconds = _measure(bench, "in host memory", prepare=lambda: None, host_seconds={})

    llm, _ = bench.start(engram_memory="disk")
    tables = [engram.disk_table for engram in find_all(llm.engine.model, DiskEngram)]
    arrays = [array for table in tables for array in (table.data, table.scale)]

    def make_tables_cold() -> None:
        for array in arrays:
            make_cold(array)

    # The engine has just written the files, so they start warm.
    _measure(bench, f"on {file_system}, warm", lambda: None, host_seconds)
    _measure(bench, f"on {file_system}, cold", make_tables_cold, host_seconds)


def _measure(
    bench: Bench, place: str, prepare: Callable[[], None], host_seconds: dict[str, float]
) -> dict[str, float]:
    """Seconds by name, on the running engine. `prepare` is called before each timed run."""
    seconds_by_name = {}

    def report(name: str, run: Callable[[], float]) -> None:
        seconds = statistics.median(run() for _ in range(bench.repeats))
        seconds_by_name[name] = seconds
        extra = seconds - host_seconds[name] if host_seconds else None
        note = "" if extra is None else f"{extra * 1e3:+.2f} ms against host memory"
        bench.results.add(
            "engram_disk", f"{name}, Engram {place}", seconds, note=note, extra_seconds=extra
        )

    for batch_size in bench.sizes.offload.engram_batch_sizes:
        report(f"decode, batch {batch_size}", partial(_decode_step, bench, batch_size, prepare))
    report(f"prefill of {bench.sizes.offload.engram_prefill:,}", partial(_prefill, bench, prepare))
    return seconds_by_name


def _decode_step(bench: Bench, batch_size: int, prepare: Callable[[], None]) -> float:
    """The requests sample, since a greedy one may loop and read the same rows again."""
    llm, timer = bench.start(**bench.llm_options)
    num_steps = bench.sizes.offload.engram_steps
    with Driver(llm.engine) as driver:
        timelines = [
            driver.add(timer.prompt(PROMPT_LENGTH), max_tokens=None, temperature=1)
            for _ in range(batch_size)
        ]
        last = timelines[-1]
        driver.wait_for_tokens(last, SETTLING_TOKENS)
        prepare()
        driver.step()  # The step in flight has ended meanwhile, so the clock waits for the next.
        start_time = time.perf_counter()
        driver.wait_for_tokens(last, len(last.token_ids) + num_steps)
        return (time.perf_counter() - start_time) / num_steps


def _prefill(bench: Bench, prepare: Callable[[], None]) -> float:
    _, timer = bench.start(**bench.llm_options)
    prepare()
    return timer.once(1, bench.sizes.offload.engram_prefill, 1)
