"""The benchmark's cases on a CPU: that they send what their names say, and time the right spans."""

import contextlib
import importlib
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from minidsv4.bench import driver
from minidsv4.bench.cases import Bench
from minidsv4.bench.results import CaseError, Results
from minidsv4.bench.scenarios import evict_window_pages, measure_interference
from minidsv4.bench.sizes import SMALL_SIZES
from minidsv4.cli import main
from minidsv4.configs.hub import BUNDLED
from minidsv4.engine.engine import Engine
from minidsv4.engine.outputs import Output
from minidsv4.mem_cache.translator import Space

pytestmark = pytest.mark.usefixtures("on_cpu")

SIZES = replace(
    SMALL_SIZES,
    batch_sizes=(2,),
    short_context=4,
    timed_steps=2,
    cached_history=64,
    long_context=100,
    throughput_length=2,
    throughput_requests=(32, 33, 34),
    resume_history=64,
)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def bench(on_cpu):
    with contextlib.closing(Bench(BUNDLED, SIZES, Results(BUNDLED), repeats=1)) as started:
        started.start()
        started.results.measurements.clear()
        yield started


@pytest.fixture
def requests(bench, monkeypatch):
    """All that any engine is given from here on."""
    seen = []
    add = Engine.add

    def recording_add(engine, request_id, prompt, params, *arguments, **keywords):
        seen.append(SimpleNamespace(engine=engine, prompt=list(prompt), params=params))
        return add(engine, request_id, prompt, params, *arguments, **keywords)

    monkeypatch.setattr(Engine, "add", recording_add)
    return seen


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def lengths(requests):
    return [len(request.prompt) for request in requests]


def test_the_cases_send_what_they_name_to_one_engine(bench, requests):
    engine = bench.llm.engine
    bench.cached()
    assert lengths(requests) == [64, 104]
    assert bench.results.measurements[-1].figures == {"cached_tokens": 64}

    requests.clear()
    bench.gap()
    assert lengths(requests) == [100, 4, 100, 4]
    assert requests[0].prompt != requests[2].prompt
    assert not engine.busy

    requests.clear()
    bench.decode_seconds[1] = 1.0  # as if `decode` had run
    bench.context()
    assert [request.params.max_tokens for request in requests] == [1, 8, 8, 12]
    assert len({tuple(request.prompt) for request in requests}) == 1

    requests.clear()
    bench.choices()
    assert [request.params.n for request in requests] == [1] * 2 + [4] * 8
    assert len({tuple(request.prompt) for request in requests}) == 4
    one, many = bench.results.measurements[-2:]
    assert many.figures == {"ratio": many.seconds / one.seconds}

    requests.clear()
    bench.decode_seconds[2] = 1.0  # as if `decode` had run
    bench.top_p()
    assert {(request.params.temperature, request.params.top_p) for request in requests} == {
        (1, 0.9)
    }
    assert [request.params.max_tokens for request in requests] == [8] * 4 + [10] * 2
    assert bench.llm.engine is engine


def test_a_cached_prefill_that_misses_fails(bench):
    bench.sizes = replace(SIZES, cached_history=70)  # Its last page is never complete by itself.
    with pytest.raises(CaseError, match="only 64 of the history's 70 tokens"):
        bench.cached()


def test_throughput_starts_one_more_engine_for_all_larger_loads(bench, requests):
    bench.throughput()
    runs = [result for result in bench.results.measurements if result.case == "throughput"]
    assert [run.figures["requests"] for run in runs] == [32, 33, 34]
    assert runs[0].figures["output_tokens_per_second"] == 32 * 2 / runs[0].seconds
    limits = [request.engine.max_requests for request in requests if request.params.max_tokens == 2]
    assert limits == [32] * 32 + [34] * (33 + 34)


def test_resuming_repeats_a_turn_without_its_window_pages(bench, requests, monkeypatch):
    cached_pages = []

    def counting_evict(engine):
        allocators = [engine.cache.allocators[space] for space in (Space.FULL, Space.WINDOW)]
        cached_pages.append([len(allocator.page_of) for allocator in allocators])
        evict_window_pages(engine)
        cached_pages.append([len(allocator.page_of) for allocator in allocators])

    monkeypatch.setattr("minidsv4.bench.cases.evict_window_pages", counting_evict)
    bench.resume()
    (full_pages, window_pages), after = cached_pages
    assert full_pages >= 64 // 16 and window_pages > 0
    assert after == [full_pages, 0]
    assert lengths(requests) == [80, 80, 80]
    assert requests[0].prompt == requests[1].prompt == requests[2].prompt
    intact, evicted = bench.results.measurements
    assert intact.figures == {"cached_tokens": 64}
    assert evicted.figures["equal_tokens"] == 16


class BlockingEngine:
    """Serves the oldest prompt whole, a second for each token, before anything decodes."""

    def __init__(self):
        self.now = 0
        self.waiting = {}
        self.decoding = []

    @property
    def busy(self):
        return bool(self.waiting or self.decoding)

    def add(self, request_id, prompt, params):
        self.waiting[request_id] = (len(prompt), params.max_tokens)

    def abort(self, request_id):
        self.decoding.remove(request_id)

    def step(self):
        if not self.waiting:
            self.now += 1
            return [Output(request_id, 0, [7]) for request_id in self.decoding]
        request_id = min(self.waiting)
        length, max_tokens = self.waiting.pop(request_id)
        self.now += length
        if max_tokens == 1:
            return [Output(request_id, 0, [7], finish_reason="length")]
        self.decoding.append(request_id)
        return [Output(request_id, 0, [7])]


def test_the_gap_of_a_stream_that_sits_out_both_prefills(monkeypatch):
    engine = BlockingEngine()
    monkeypatch.setattr(driver, "time", SimpleNamespace(perf_counter=lambda: engine.now))
    result = measure_interference(engine, [0] * 500, [0] * 100, [0] * 10)
    assert result.long_first_token == 100
    assert result.short_first_token == 10
    assert result.max_gap == 100 + 10 + 1
    assert not engine.busy


def test_a_failed_case_is_reported_and_the_others_are_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "minidsv4.bench.command.SMALL_SIZES", replace(SIZES, rows=(1, 20), prefill=5000)
    )
    path = tmp_path / "results.json"
    flags = ["--small", "--repeats", "1", "--output", str(path)]
    with pytest.raises(SystemExit, match=r"these cases failed: prefill$"):
        main(["bench", BUNDLED, "--cases", "rows", "prefill", *flags])
    results = json.loads(path.read_text())
    assert "maximum context length of 4096" in results["failures"]["prefill"]
    startup, *rows = results["measurements"]
    assert startup["case"] == "startup"
    assert [point["figures"] for point in rows] == [{"rows": 1}, {"rows": 20}]
    assert f"{rows[1]['seconds'] * 1e3:.2f} ms" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs a GPU"),
        ([BUNDLED, "--small", "--output", "no/such/folder.json"], "cannot write"),
    ],
)
def test_what_cannot_run_is_refused_before_an_engine_starts(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["bench", *flags])


def test_a_profile_counts_launches_and_idle_time(bench, import_script, monkeypatch, capsys):
    profile_step = import_script("profile_step")
    kernels = [
        profile_step.Kernel(0, 2000, "void gemm<128>(float*)"),
        profile_step.Kernel(1000, 2500, "norm"),
        profile_step.Kernel(3500, 6500, "void gemm<64>(float*)"),
    ]
    monkeypatch.setattr(profile_step, "recording", lambda: contextlib.nullcontext(kernels))
    profile_step.profile_prefill(bench.llm.engine, num_new=20, num_cached=32)
    title, *lines = capsys.readouterr().out.splitlines()
    assert title.startswith("prefill of 20 on 32 cached: ")
    assert [" ".join(line.split()) for line in lines] == [
        "6.500 ms in 3 kernels, 1.000 ms of it idle",
        "5.000 ms 2.0 × gemm",
        "1.000 ms 0.0 × (idle)",
        "0.500 ms 1.0 × norm",
    ]
