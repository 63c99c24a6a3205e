"""An engine whose experts lie in host memory, or whose tables lie on disk, answers as ever."""

import gc
import json
import logging
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers.checkpoints import CHECKPOINT, IDS, QUICK, model_of, tiny_llama, variant, with_tensors
from helpers.engines import CPU, TRITON, engine_for
from helpers.jobs import Job, run

from minidsv4 import LLM, SamplingParams
from minidsv4.bench.geometry import FLASH, GPT_OSS_20B, V4_FLASH
from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.startup import build
from minidsv4.engine.startup.capacity import GIB
from minidsv4.engine.startup.plan import HOST_SHARE, MIN_CONTEXT, make_cpu_plan
from minidsv4.engine.startup.reloading import check_weights
from minidsv4.errors import StartupError

JOBS = [Job(IDS[:30], 3, prompt_logprobs_from=25), Job(IDS[30:35], 3, arrives=1)]


def tiny_cache(model, num_layers, swaps, **options):
    """The options for a cache of so many layers' experts."""
    options = EngineOptions(model=str(model), expert_cache_gib=1e6, **options)
    layout = make_cpu_plan(options, checked_config(options), host_bytes=float("inf")).experts
    expert_gib = layout.expert_bytes / GIB
    chosen = dict(expert_cache_gib=num_layers * layout.min_slots * expert_gib)
    if swaps:
        chosen["host_memory_gib"] = (layout.num_experts - 1) * expert_gib / HOST_SHARE
    return chosen


@pytest.mark.parametrize(
    ("target", "pool", "num_layers", "swaps"),
    [
        CPU.param("v41", 2, True),
        CPU.param("v4", 1, False),
        CPU.param("unified", 1, True),
        *(TRITON.param(pool, 2, True) for pool in ("v41", "v4", "unified")),
    ],
)
def test_a_tiny_cache_gives_the_resident_answers(target, pool, num_layers, swaps):
    model, needed = model_of(pool)
    options = dict(proposals=3) | needed
    expected = run(engine_for(model, target, **options), *JOBS)
    cache_options = tiny_cache(model, num_layers, swaps, dtype="float32")
    with mock.patch("minidsv4.offload.expert_cache.MIN_STREAMED_ROWS_PER_EXPERT", 4):
        engine = engine_for(model, target, **options, **cache_options)
        assert run(engine, *JOBS) == expected
    cache = engine.expert_cache
    assert (
        cache.layout.swaps == swaps
        and cache.layout.num_slots == num_layers * cache.layout.min_slots
    )
    assert len(cache.host) == cache.layout.num_experts - swaps * cache.layout.num_slots
    stats = engine.expert_stats
    assert stats == cache.stats(cache.tables.totals)
    assert stats.bytes_moved == stats.misses * cache.layout.expert_bytes
    assert stats.misses > engine.counters.steps


def test_the_budget_learns_of_the_misses_and_start_up_announces_the_cache(caplog):
    with caplog.at_level(logging.INFO):
        engine = engine_for(proposals=None, max_num_seqs=1, **tiny_cache(QUICK, 1, swaps=False))
    assert "Experts stay in host memory, as asked" in caplog.text
    run(engine, Job(IDS[:4], 3))
    assert engine.budget.times.miss > 0 and engine.budget.misses_per_row > 0


def test_new_weights_reach_both_the_cache_and_the_host():
    def with_experts_flipped(tensors):
        return {
            name: x.view(torch.uint8).flip(0).view(x.dtype) if ".experts." in name else x
            for name, x in tensors.items()
        }

    job = Job(IDS[:12], 2)
    changed = variant(QUICK)  # so that the engine is this test's own
    engine = engine_for(changed, **tiny_cache(QUICK, 3, swaps=True))
    before = run(engine, job)
    changed = with_tensors(with_experts_flipped)
    engine.load_weights(str(changed))
    assert before != run(engine, job) == run(engine_for(changed), job)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (lambda: QUICK, dict(expert_cache_gib=1e-6), "may need all 8 experts of a layer"),
        (lambda: QUICK, dict(expert_cache_gib=3e-4, host_memory_gib=1e-6), "GiB of experts that"),
        (tiny_llama, dict(expert_cache_gib=1), "no routed experts"),
    ],
)
def test_a_cache_that_cannot_work_is_refused(model, options, words):
    with pytest.raises(StartupError, match=words):
        engine_for(model(), **options)


@pytest.mark.parametrize("target", [CPU.param(), TRITON.param()])
def test_tables_on_disk_give_the_same_answers_from_the_checkpoint_s_own_files(target):
    engine = engine_for(QUICK, target, proposals=3, engram_memory="disk")
    assert run(engine, *JOBS) == run(engine_for(QUICK, target, proposals=3), *JOBS)

    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    mapped = [
        range(*(int(address, 16) for address in fields[0].split("-")))
        for fields in mappings
        if fields[-1].endswith(".safetensors")
    ]
    for engram in engine.model.engrams.values():
        assert any(engram.disk_table.data.ctypes.data in addresses for addresses in mapped)
    with pytest.raises(StartupError, match="cannot be replaced while Engram's tables"):
        check_weights(engine.options, engine.config, str(CHECKPOINT))


def test_random_tables_after_the_cut_are_read_for_the_replay_rows():
    model = variant(QUICK, engram_layer_ids=[1, 8])
    engines = [engine_for(model, load_format="dummy", engram_memory=x) for x in ("disk", "gpu")]
    assert engines[0].model.engrams[8].is_after_cut
    assert run(engines[0], Job(IDS[:40], 2)) == run(engines[1], Job(IDS[:40], 2))


# The releases' widths, in a few layers of 16 experts.
SMALL_VOCABULARY = dict(vocab_size=8192, eos_token_id=1)
DEEPSEEK = SMALL_VOCABULARY | dict(
    num_hidden_layers=5,
    n_routed_experts=16,
    dspark_n_routed_experts=16,
    num_nextn_predict_layers=1,
    dspark_noise_token_id=0,
    dspark_target_layer_ids=[2, 3, 4],
)
RELEASE_WIDTHS = {
    "v41": FLASH
    | DEEPSEEK
    | dict(
        compress_ratios=[0, 2, 2, 1, 1],
        kv_source_layer_ids=[1, 3],
        index_source_layer_ids=[1, 3],
        candidate_source_layer_id=3,
        engram_layer_ids=[1],
        engram_num_embeddings=[2403994],
        engram_compressed_vocab_size=8192,
    ),
    "v4": V4_FLASH | DEEPSEEK | dict(compress_ratios=[0, 0, 4, 128, 4, 0]),
    "gpt-oss": GPT_OSS_20B
    | SMALL_VOCABULARY
    | dict(num_hidden_layers=4, num_local_experts=16, layer_types=GPT_OSS_20B["layer_types"][:4]),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", RELEASE_WIDTHS)
def test_at_the_release_s_widths_a_cache_that_always_evicts_changes_no_bit(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(RELEASE_WIDTHS[name]))
    options = dict(
        load_format="dummy",
        batch_invariant=True,
        num_speculative_tokens=None if name == "gpt-oss" else 3,
        max_num_seqs=4,
        max_num_batched_tokens=512,
        kv_cache_tokens=4096,
        enable_prefix_caching=False,
    )
    rng = random.Random(0)
    prompts = [rng.choices(range(8192), k=length) for length in (700, 3, 40)]
    in_graphs = SamplingParams(max_tokens=12, seed=1, logprobs=5, ignore_eos=True)
    traced = in_graphs.model_copy(update=dict(max_tokens=3, return_logits=True))

    def outputs(llm):
        answers = llm.generate(prompts, in_graphs) + llm.generate(prompts[1], in_graphs)
        tops = [[token.top for token in answer.logprobs] for answer in answers]
        logits = [answer.logits for answer in llm.generate(prompts, traced)]
        return torch.tensor(tops, dtype=torch.float64), torch.cat(logits)

    with LLM(tmp_path, **options) as llm:
        expected = outputs(llm)
    assert all(x.isfinite().all() for x in expected)

    # The second cache has room to stream a prefill's layers.
    for num_layers, swaps in [(1, False), (2, True)]:
        with LLM(tmp_path, **options, **tiny_cache(tmp_path, num_layers, swaps)) as llm:
            assert all(map(torch.equal, outputs(llm), expected))
            engine = llm.engine
            assert engine.expert_stats.misses > engine.counters.steps

            engine.add(0, prompts[1], SamplingParams(max_tokens=64, seed=2, ignore_eos=True))
            for _ in range(3):
                engine.step()
            misses_before = engine.expert_stats.misses
            torch.cuda.set_sync_debug_mode("error")
            try:
                for _ in range(8):
                    engine.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert engine.expert_stats.misses > misses_before


def test_the_cache_leaves_room_for_what_is_on_the_gpu_already(tmp_path, monkeypatch, caplog):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B | {"num_local_experts": 128}))
    monkeypatch.setattr(build, "check_gpu_works", lambda: None)

    def cache_gib(own_gib, others_gib):
        free_bytes = (24 - own_gib - others_gib) * GIB
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, 24 * GIB))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: own_gib * GIB)
        options = EngineOptions(
            model=str(tmp_path), host_memory_gib=128, max_num_batched_tokens=2048
        )
        gpu = torch.device("cuda")
        chosen, _ = build.place_weights(
            options, checked_config(options), gpu, TensorParallelGroup()
        )
        return chosen.expert_cache_gib

    alone = cache_gib(0, 0)
    assert cache_gib(0, 2) == alone and "in use" not in caplog.text  # within the tenth left free
    assert cache_gib(0, 6) == pytest.approx(alone - 3.6, abs=0.02)
    assert "6.0 GiB of this GPU are in use" in caplog.text
    assert cache_gib(3, 0) == pytest.approx(alone - 3, abs=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "num_experts"), [("v41", 128), ("v4", 192), ("gpt-oss", 256)])
def test_a_model_that_does_not_fit_plans_its_cache_and_starts(tmp_path, name, num_experts):
    key = "num_local_experts" if name == "gpt-oss" else "n_routed_experts"
    (tmp_path / "config.json").write_text(json.dumps(RELEASE_WIDTHS[name] | {key: num_experts}))
    callers_tensor = torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= callers_tensor.nbytes
    share = (torch.cuda.memory_reserved() + 12 * GIB) / torch.cuda.mem_get_info()[1]
    with LLM(tmp_path, load_format="dummy", gpu_memory_utilization=share) as llm:
        assert 0.2 < llm.engine.expert_cache.layout.cached_share < 1
        assert llm.engine.limits.max_model_len >= MIN_CONTEXT
        prompt = random.Random(0).choices(range(8192), k=5000)
        (answer,) = llm.generate(prompt, SamplingParams(max_tokens=4, ignore_eos=True))
        assert len(answer.token_ids) == 4 and llm.engine.expert_stats.misses
