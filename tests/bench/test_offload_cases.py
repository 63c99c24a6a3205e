"""The cases for weights outside the GPU, on a CPU: that they count and time what they say."""

import contextlib
import itertools
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.checkpoints import variant
from serving import SMALL

from minidsv4 import LLM, SamplingParams
from minidsv4.bench import floors
from minidsv4.bench.cases import Bench
from minidsv4.bench.offload import phases
from minidsv4.bench.offload.cases import OffloadBench
from minidsv4.bench.offload.memory import expert_cache_gib
from minidsv4.bench.offload.page_cache import cached_share, file_system_of, make_cold
from minidsv4.bench.offload.phases import CacheCounts, Phase, PhasedDecode
from minidsv4.bench.offload.routing import ConstantRouting, RoutingShape, UniformRouting
from minidsv4.bench.results import CaseError, Results
from minidsv4.bench.sizes import SMALL_SIZES, OffloadDecode, Steps
from minidsv4.cli import main
from minidsv4.errors import StartupError
from minidsv4.kernels.ops.quantization import UNQUANTIZED, QuantizedTensor
from minidsv4.offload.disk_table import DiskTable, temporary_file_bytes

MODEL = str(variant(SMALL, n_routed_experts=32, engram_layer_ids=[1], engram_num_embeddings=[660]))
SHAPE = RoutingShape(num_layers=2, num_experts=32, topk=2)
SINGLE = OffloadDecode(
    batch_size=1, constant=Steps(1, 1), synthetic=Steps(4, 4), uniform=Steps(1, 4)
)
SIZES = replace(
    SMALL_SIZES,
    short_context=4,
    offload=replace(
        SMALL_SIZES.offload,
        single=SINGLE,
        batched=replace(SINGLE, batch_size=2),
        prefills=(100,),
        steps_before_prefills=Steps(1, 1),
        steps_after_prefills=1,
        engram_batch_sizes=(2,),
        engram_steps=1,
        engram_prefill=8,
    ),
)


@pytest.fixture(autouse=True)
def small_on_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # these two for a server
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("minidsv4.bench.command.SMALL_SIZES", SIZES)


def run_cases(path, *flags):
    main(["bench", MODEL, "--small", "--repeats", "1", "--output", str(path), *flags])
    return json.loads(path.read_text())


def test_random_gates_follow_a_trace_around_its_end(tmp_path):
    trace = UniformRouting(SHAPE, num_requests=2).take(10)
    np.save(tmp_path / "trace.npy", trace)
    options = dict(load_format="dummy", speculative="off", decoder_replay="off")
    params = SamplingParams(max_tokens=3, ignore_eos=True, return_routed_experts=True)
    with LLM(MODEL, routing_trace=tmp_path / "trace.npy", **options) as llm:
        completions = llm.generate([[5] * 12, [5] * 12], params)
    chosen = [np.sort(completion.routed_experts.numpy()).tolist() for completion in completions]
    assert sorted(chosen) == sorted(np.sort(trace[:, np.arange(14) % 10]).tolist())


@pytest.mark.parametrize(
    ("content", "load_format", "cause"),
    [
        (np.zeros((1, 1, 2, 2), int), "auto", "needs --load-format dummy"),
        (np.zeros((1, 1, 7, 2), int), "dummy", r"\[requests, positions, 2, 2\]"),
        (np.full((1, 1, 2, 2), 32), "dummy", "outside 0 to 31"),
        (np.array([{}]), "dummy", "cannot read"),
    ],
)
def test_a_trace_that_does_not_suit_is_refused(tmp_path, content, load_format, cause):
    np.save(tmp_path / "trace.npy", content)
    with pytest.raises(StartupError, match=cause):
        LLM(MODEL, routing_trace=tmp_path / "trace.npy", load_format=load_format)


@pytest.mark.parametrize("steps_ahead", [0, 2])
def test_each_phase_is_measured_on_its_own_timed_steps(monkeypatch, steps_ahead):
    """A step takes a second for each miss, and misses all experts that the one before lacked."""
    routings = [UniformRouting(SHAPE, 1), ConstantRouting(SHAPE, 1), UniformRouting(SHAPE, 1, 1)]
    decode = PhasedDecode(5, [Phase(routing, Steps(1, 4)) for routing in routings], 2)
    (trace,) = decode.trace(np.zeros((1, 26, 2, 2), np.int32))
    rows = [{(layer, expert) for layer in range(2) for expert in row[layer]} for row in trace]
    misses = [len(later - earlier) for earlier, later in itertools.pairwise(rows[4:])]
    clock = SimpleNamespace(steps=0, perf_counter=lambda: sum(misses[: clock.steps]))
    monkeypatch.setattr(phases, "time", clock)

    def output_lengths():
        for clock.steps in range(decode.num_output_tokens):
            yield clock.steps + 1

    def read_counts():
        steps = clock.steps + steps_ahead
        missed = sum(misses[:steps])
        return CacheCounts(steps, hits=4 * steps - missed, misses=missed, bytes_moved=10 * missed)

    first, constant, _ = decode.measure(output_lengths(), read_counts)
    assert (constant.seconds, constant.hit_rate, constant.bytes_moved) == (0, 1, 0)
    assert first.seconds == np.mean(misses[1:5])
    assert first.bytes_moved == 10 * np.mean(misses[1 + steps_ahead : 5 + steps_ahead])
    with pytest.raises(CaseError, match="ended before its token 6"):
        next(decode.measure(iter(range(4)), read_counts))


def test_one_engine_gives_the_floors_of_decodes_and_prefills(tmp_path):
    results = Results(MODEL)
    options = dict(expert_cache_gib=expert_cache_gib(MODEL, 0.5))
    with contextlib.closing(Bench(MODEL, SIZES, results, 1, options)) as bench:
        offload = OffloadBench(bench, tmp_path)
        bench.ceilings = floors.Ceilings(bytes_per_second=1e15, flops_per_second=1e18)
        offload.link_speed = 1e6
        offload.offload_batch()
        offload.offload_prefill()
        cache = bench.llm.engine.expert_cache

    _, constant, synthetic, uniform, *prefills, after = results.measurements
    assert cache.layout.num_slots == 32
    assert constant.figures["hit_rate"] == 1
    assert "synthetic" in synthetic.name and "uniform" in uniform.name
    assert synthetic.figures["hit_rate"] > uniform.figures["hit_rate"]
    assert uniform.figures["tokens_per_second"] == 2 / uniform.seconds
    assert uniform.floor_seconds == constant.seconds + uniform.figures["bytes_moved"] / 1e6
    assert [prefill.figures["rows"] for prefill in prefills] == [100, 100]
    uncached_bytes = (64 - cache.layout.num_slots) * cache.layout.expert_bytes
    for prefill in prefills:
        copied_bytes = min(prefill.figures["bytes_moved"], uncached_bytes)
        assert prefill.floor_seconds == copied_bytes / 1e6 > 0
    assert after.figures.keys() == {"hit_rate", "hit_rate_before"}


def test_a_server_follows_the_routings_and_reports_its_cache(tmp_path):
    flags = ["--cases", "offload_http", "--expert-cache-share", "0.5"]
    results = run_cases(tmp_path / "results.json", *flags)
    _, constant, _, uniform = (point["figures"] for point in results["measurements"])
    assert (constant["hit_rate"], constant["bytes_moved"]) == (1, 0)
    assert uniform["hit_rate"] < 1 and uniform["bytes_moved"] > 0


def test_engram_is_timed_on_disk_even_if_the_case_before_it_fails(tmp_path):
    path = tmp_path / "results.json"
    with pytest.raises(SystemExit, match="these cases failed: offload"):
        run_cases(path, "--cases", "offload", "engram_host", "engram_disk")
    results = json.loads(path.read_text())
    assert "every expert is resident" in results["failures"]["offload"]
    points = [point for point in results["measurements"] if point["case"] != "startup"]
    host, _, warm, *_ = points
    assert warm["figures"] == {"extra_seconds": warm["seconds"] - host["seconds"]}
    # A file system in memory cannot be made cold, and the case must then say so.
    if "engram_disk" in results["failures"]:
        assert "stays in memory" in results["failures"]["engram_disk"]
    else:
        assert [point["name"][-4:] for point in points[2:]] == ["warm"] * 2 + ["cold"] * 2


def test_no_page_stays_warm_whichever_core_has_read_it():
    if file_system_of(Path(tempfile.gettempdir())) == "tmpfs":
        pytest.skip("needs TMPDIR on a disk")
    data, scale = (temporary_file_bytes(4096, 4096).fill_(1) for _ in range(2))
    table = DiskTable(QuantizedTensor(data, scale, UNQUANTIZED))
    out = QuantizedTensor(data[:500].clone(), scale[:500].clone(), UNQUANTIZED)
    for first_row in range(8):
        table.read(torch.arange(500) * 8 + first_row, out)
        make_cold(table.data)
        assert cached_share(table.data) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu-memory", "24"], "needs a GPU"),
        (["--gpu-memory", "24", "--cases", "offload_http"], "only this process"),
        (["--batch-invariant", "--url", "http://127.0.0.1:1"], "do not work with --url"),
    ],
)
def test_flags_that_could_not_be_honoured_are_refused(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["bench", MODEL, "--small", *flags])
