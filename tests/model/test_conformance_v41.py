"""The stored vectors, through the engine: paged, chunked and batched."""

import pytest
import torch
from helpers.checkpoints import CHECKPOINT, DRAFT_BLOCK, EXPECTED, IDS, SMOOTH, WINDOW
from helpers.engines import CPU, FLASHINFER, FLOAT32_TARGETS, TARGETS, TRITON, engine_for, on
from helpers.jobs import Job, run
from helpers.oracles import assert_close, relative_error
from helpers.probes import drafts, engram_rows, forced_first_token, layer_rows, prompt_logits

from minidsv4.kernels.ops.kv_cache import gather_entries, write_entries
from minidsv4.kernels.ops.quantization import (
    COMPRESSED_FORMAT,
    INDEX_FORMAT,
    WINDOW_FORMAT,
    QuantizedTensor,
)


def conformance_engine(target, mode="off", **options):
    return engine_for(CHECKPOINT, target, proposals=3, decoder_replay=mode, **options)


def smooth_logits(target, cache):
    return prompt_logits(
        engine_for(SMOOTH, target, proposals=3, dtype="bfloat16", kv_cache_dtype=cache), IDS
    )


@on(FLOAT32_TARGETS)
def test_logits(target):
    assert_close(prompt_logits(conformance_engine(target), IDS), EXPECTED["logits"])


@on(FLOAT32_TARGETS)
def test_logits_with_rounded_caches(target):
    # Scoring every row replays every row.
    engine = conformance_engine(target, "bounded", kv_cache_dtype="auto")
    assert_close(prompt_logits(engine, IDS), EXPECTED["rounded.logits"])


@on(FLOAT32_TARGETS)
def test_streams_and_engram_rows(target):
    engine = conformance_engine(target)
    with layer_rows(engine, lambda _, after, batch: after) as streams, engram_rows(engine) as rows:
        run(engine, Job(IDS[::-1][:17], 3), Job(IDS, 1))
    for layer, expected in enumerate(EXPECTED["stream_after_layer"]):
        assert_close(torch.stack([streams[1, layer, p] for p in range(len(expected))]), expected)
    assert torch.equal(
        torch.stack([rows[1, 0, p] for p in range(len(IDS))]), EXPECTED["engram_rows"]
    )


@on(FLOAT32_TARGETS)
def test_bounded_replay(target):
    engine = conformance_engine(target, "bounded")
    assert_close(prompt_logits(engine, IDS, first=75), EXPECTED["bounded_75.logits"])
    assert engine.counters.rows_skipped_by_replay >= 75 - WINDOW
    # Now after a hit.
    assert_close(prompt_logits(engine, IDS[:75], first=75), EXPECTED["bounded_75.logits"][:1])


@pytest.mark.parametrize(
    ("target", "mode"), [t.param("off") for t in FLOAT32_TARGETS] + [CPU.param("exact")]
)
@pytest.mark.parametrize("p", [4, 37, 74])
def test_draft(target, mode, p):
    engine = conformance_engine(target, mode)
    with forced_first_token(engine, IDS[p + 1]), drafts(engine) as seen:
        (result,) = run(
            engine,
            Job(
                IDS[: p + 1], 2 + DRAFT_BLOCK, aborts=p // engine.options.max_num_batched_tokens + 2
            ),
        )
    tokens, logits, confidence = seen[0, p]
    assert result.tokens[0] == IDS[p + 1]
    assert tokens.tolist() == EXPECTED[f"draft_{p}.tokens"].tolist()
    assert_close(logits, EXPECTED[f"draft_{p}.logits"])
    assert_close(confidence, EXPECTED[f"draft_{p}.confidence"])


@on([CPU, TRITON])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["window", "compressed", "index"])
def test_round_trip_through_a_cache(target, dtype, name):
    x = EXPECTED["round.input"].to(target.device, dtype)
    cache = QuantizedTensor.empty(
        x.shape,
        dict(window=WINDOW_FORMAT, compressed=COMPRESSED_FORMAT, index=INDEX_FORMAT)[name],
        dtype,
        x.device,
    )
    slots = torch.arange(len(x), dtype=torch.int32, device=x.device).flip(0)
    unrotated = torch.zeros_like(slots, dtype=torch.long), torch.ones(8, device=x.device)
    write_entries(x, None, *unrotated, cache, slots)
    assert torch.equal(
        gather_entries(slots[:, None], cache, torch.float32)[:, 0].cpu(), EXPECTED[f"round.{name}"]
    )


@on(TARGETS)
@pytest.mark.parametrize(
    ("key", "cache", "limit"), [("smooth", "bfloat16", 0.02), ("smooth_rounded", "auto", 0.07)]
)
@pytest.mark.sample("eager")
def test_bfloat16(target, key, cache, limit):
    assert relative_error(smooth_logits(target, cache), EXPECTED[f"{key}.logits"]) < limit


@pytest.mark.gpu
def test_flashinfer_agrees_with_triton():
    assert (
        relative_error(smooth_logits(FLASHINFER, "bfloat16"), smooth_logits(TRITON, "bfloat16"))
        < 0.02
    )
