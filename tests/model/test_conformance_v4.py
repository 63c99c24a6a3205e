"""V4's stored vectors, through the engine: paged, chunked and batched."""

import json
from dataclasses import replace

import pytest
import torch
from helpers.checkpoints import DRAFT_BLOCK, V4, with_tensors
from helpers.engines import CPU, FLOAT32_TARGETS, TRITON, engine_for, on
from helpers.jobs import Job, run
from helpers.oracles import assert_close
from helpers.probes import drafts, forced_first_token, layer_rows, prompt_logits
from safetensors.torch import load_file

from minidsv4 import LLM
from minidsv4.kernels.ops.kv_cache import gather_entries, write_entries
from minidsv4.kernels.ops.quantization import INDEX_FORMAT, V4_KV_FORMAT, QuantizedTensor

EXPECTED = load_file(V4.parent / "expected.safetensors")
IDS = EXPECTED["ids"].tolist()


def conformance_engine(target, model=V4, **options):
    return engine_for(
        model, target, **dict(proposals=3, block_size=None, max_num_batched_tokens=47) | options
    )


@on(FLOAT32_TARGETS)
def test_logits_and_streams(target):
    engine = conformance_engine(target)
    assert_close(prompt_logits(engine, IDS), EXPECTED["logits"])
    with layer_rows(engine, lambda _, after, batch: after) as streams:
        run(engine, Job(IDS[::-1][:17], 3), Job(IDS, 1, prompt_logprobs_from=1))
    for key, positions in [
        ("stream_after_layer", range(12)),
        ("end.stream_after_layer", range(258, 270)),
    ]:
        for layer, expected in enumerate(EXPECTED[key]):
            assert_close(torch.stack([streams[1, layer, p] for p in positions]), expected)


@on(FLOAT32_TARGETS)
def test_logits_with_rounded_caches(target):
    assert_close(
        prompt_logits(conformance_engine(target, kv_cache_dtype="auto"), IDS[:64]),
        EXPECTED["rounded.logits"],
    )


@on(FLOAT32_TARGETS)
def test_replay_is_exact_also_after_a_hit(target):
    engine = conformance_engine(target)
    assert_close(prompt_logits(engine, IDS[:200], first=190), EXPECTED["logits"][189:200])
    assert engine.counters.rows_skipped_by_replay >= 182
    assert_close(prompt_logits(engine, IDS, first=250), EXPECTED["logits"][249:])
    assert run(engine, Job(IDS, 1))[0].cached_tokens == 256


@on(FLOAT32_TARGETS)
@pytest.mark.parametrize("p", [4, 127, 261])
def test_draft(target, p):
    engine = conformance_engine(target)
    with forced_first_token(engine, IDS[p + 1]), drafts(engine) as seen:
        run(
            engine,
            Job(
                IDS[: p + 1], 2 + DRAFT_BLOCK, aborts=p // engine.options.max_num_batched_tokens + 2
            ),
        )
    tokens, logits, confidence = seen[0, p]
    assert tokens.tolist() == EXPECTED[f"draft_{p}.tokens"].tolist()
    assert_close(logits, EXPECTED[f"draft_{p}.logits"])
    assert_close(confidence, EXPECTED[f"draft_{p}.confidence"])


@on([CPU, TRITON])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["window", "index"])
def test_round_trip_through_a_cache(target, dtype, name):
    x = EXPECTED["round.input"].to(target.device, dtype)
    cache = QuantizedTensor.empty(
        x.shape,
        INDEX_FORMAT if name == "index" else replace(V4_KV_FORMAT, tail_bytes=dtype.itemsize),
        dtype,
        x.device,
    )
    slots = torch.arange(len(x), dtype=torch.int32, device=x.device).flip(0)
    write_entries(
        x,
        None,
        torch.zeros_like(slots, dtype=torch.long),
        torch.ones(32, device=x.device),
        cache,
        slots,
    )
    assert torch.equal(
        gather_entries(slots[:, None], cache, torch.float32)[:, 0].cpu(), EXPECTED[f"round.{name}"]
    )


def test_the_preview_release_loads_without_speculation():
    def as_preview(tensors):
        block = {
            f"mtp.0.{name}.weight": torch.ones(2) for name in ("e_proj", "h_proj", "enorm", "hnorm")
        }
        return {
            name: x
            for name, x in tensors.items()
            if not name.startswith(("mtp.1", "mtp.2", "mtp.0.main"))
        } | block

    preview = with_tensors(as_preview, V4, compress_ratios=[0, 4, 128, 4, 0])
    config = json.loads((preview / "config.json").read_text())
    (preview / "config.json").write_text(
        json.dumps({key: x for key, x in config.items() if "dspark" not in key})
    )
    llm = LLM(preview, kv_cache_dtype="float32", device="cpu", kv_cache_tokens=512)
    assert llm.engine.runner.stages.drafter is None
    assert_close(prompt_logits(llm.engine, IDS[:20]), EXPECTED["logits"][:20])
