"""The models against independent definitions."""

import json
import math

import pytest
import torch
from helpers.checkpoints import (
    CHECKPOINT,
    EXPECTED,
    IDS,
    V4,
    random_tokens,
    randomise,
    tiny_gpt_oss,
    tiny_llama,
    variant,
    with_tensors,
)
from helpers.engines import CPU, TARGETS, TRITON, engine_for, on
from helpers.jobs import Job, run
from helpers.oracles import assert_close, relative_error
from helpers.probes import prompt_logits
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def transformers_logits(model, tokens):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(
        torch.tensor([tokens])
    ).logits[0]


def assert_continues_greedily(result, logits):
    """`logits` are of one pass over the prompt and the answer."""
    best = logits[-len(result.tokens) - 1 : -1].log_softmax(1).max(1)
    assert result.tokens == best.indices.tolist()
    assert_close([x.logprob for x in result.logprobs], best.values)


@on(TARGETS)
def test_tiny_llama_agrees_with_transformers(target):
    engine = engine_for(tiny_llama(), target, dtype=target.dtype, kv_cache_dtype=target.dtype)
    logits = prompt_logits(engine, IDS)
    expected = transformers_logits(tiny_llama(), IDS)
    if target.dtype == "bfloat16":
        assert relative_error(logits, expected) < 0.02
    else:
        assert_close(logits, expected)
        (result,) = run(engine, Job(IDS[:50], 8))
        assert result.cached_tokens == 48
        assert_continues_greedily(
            result, transformers_logits(tiny_llama(), IDS[:50] + result.tokens)
        )


LONG = random_tokens(290, seed=4)  # past many windows, and past two groups of 128


def assert_agrees(engine, reference):
    """Chunked, and decoded across position 256 after a prefix hit."""
    assert_close(
        prompt_logits(engine, LONG).log_softmax(1),
        transformers_logits(reference, LONG).log_softmax(1),
    )
    (result,) = run(engine, Job(LONG[:251], 9))
    assert result.cached_tokens >= 128
    assert_continues_greedily(result, transformers_logits(reference, LONG[:251] + result.tokens))


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_llama_3_s_scaled_frequencies_agree_with_transformers(key):
    scaling = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    scaling |= dict(original_max_position_embeddings=64, rope_theta=500000.0)
    model = variant(tiny_llama(), **{"rope_parameters": None, "rope_theta": 500000.0, key: scaling})
    assert_agrees(engine_for(model), model)
    unscaled = variant(tiny_llama(), rope_parameters=dict(rope_type="default", rope_theta=500000.0))
    difference = transformers_logits(unscaled, LONG) - transformers_logits(model, LONG)
    assert difference.abs().max() > 0.1


@pytest.mark.parametrize(
    ("target", "pool", "layers"),
    [t.param(pool, 4) for t in TARGETS[1:] for pool in ("static", "unified")]
    + [CPU.param("auto", 3)],
)
@pytest.mark.sample("eager", "unified")
def test_gpt_oss_agrees_with_transformers(target, pool, layers):
    model = tiny_gpt_oss(layers)  # three layers end with a window layer, and cannot share pages
    engine = engine_for(
        model, target, dtype=target.dtype, kv_cache_dtype=target.dtype, kv_pool=pool
    )
    assert engine.pool.unified == (pool == "unified")
    if target.dtype == "float32":
        return assert_agrees(engine, model)
    errors = (prompt_logits(engine, LONG) - (expected := transformers_logits(model, LONG))).norm(
        dim=1
    )
    assert (errors / expected.norm(dim=1)).median() < 0.02  # bfloat16 flips some rows' experts


@on([CPU, TRITON])
def test_mxfp4_experts_agree_with_their_dequantised_twin(target):
    def packed(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            how = dict(dtype=torch.uint8, generator=generator)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **how)
            tensors[f"{name}_scales"] = torch.randint(119, 122, shape, **how) + 3 * ("gate" in name)
        return tensors

    def dequantised(tensors):
        for name in [
            name.removesuffix("_blocks") for name in packed(tensors) if name.endswith("_blocks")
        ]:
            parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
            tensors[name] = convert_moe_packed_tensors(*parts).cpu().contiguous()
        return tensors

    engine = engine_for(
        with_tensors(packed, tiny_gpt_oss(), quantization_config=dict(quant_method="mxfp4")), target
    )
    assert engine.model.layers[0].ffn.routed.down.format.values == "e2m1"
    assert_agrees(engine, with_tensors(dequantised, tiny_gpt_oss()))


@on([CPU, TRITON])
def test_v4_as_transformers_saves_it_agrees_with_transformers(target, tmp_path):
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    released = json.loads((V4 / "config.json").read_text()) | dict(
        compress_ratios=[0, 4, 128, 4], hc_sinkhorn_iters=3
    )
    torch.manual_seed(0)
    config = DeepseekV4Config(
        **{key: x for key, x in released.items() if not key.startswith(("dspark", "quant"))}
    )
    randomise(DeepseekV4ForCausalLM(config)).save_pretrained(tmp_path)
    assert_agrees(
        engine_for(tmp_path, target, block_size=None, max_num_batched_tokens=47), tmp_path
    )


def test_smollm2_agrees_with_transformers():
    text = "The Rhine rises in the Swiss Alps, forms part of the border between France and "
    text += "Germany, and after some "
    prompt = AutoTokenizer.from_pretrained(SMOLLM2).encode(
        text + "1,230 kilometres it flows into the"
    )
    _, result = run(engine_for(SMOLLM2), Job(prompt[:7], 3), Job(prompt, 6, prompt_logprobs_from=1))
    logits = transformers_logits(SMOLLM2, prompt + result.tokens)
    assert_close(
        [x.logprob for x in result.prompt_logprobs],
        logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]],
    )
    assert_continues_greedily(result, logits)


def test_an_indexer_reads_its_own_source_on_steps_that_complete_no_group():
    engine = engine_for(CHECKPOINT, decoder_replay="off", max_num_batched_tokens=1)
    assert_close(prompt_logits(engine, IDS[:40]), EXPECTED["logits"][:40])
    (result,) = run(engine, Job(IDS[:40], 12))
    one_pass = engine_for(CHECKPOINT, decoder_replay="off", max_num_batched_tokens=64)
    assert_continues_greedily(result, prompt_logits(one_pass, IDS[:40] + result.tokens))


def test_yarn_is_not_applied_to_window_only_layers():
    # V4.1-Flash's layers and rotation, in a narrow model.
    flash = variant(
        num_hidden_layers=40,
        compress_ratios=[0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
        kv_source_layer_ids=[2, 8, 14, 20],
        index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36],
        candidate_source_layer_id=20,
        dspark_target_layer_ids=[37, 38, 39],
        qk_rope_head_dim=64,
        index_head_dim=64,
        rope_theta=10000,
        compress_rope_theta=160000,
        rope_scaling=dict(
            factor=16, beta_fast=32, beta_slow=1, original_max_position_embeddings=65536
        ),
    )
    stages = engine_for(flash, proposals=1, load_format="dummy").runner.stages
    low, high = (32 * math.log(65536 / (2 * math.pi * turns), 160000) for turns in (32, 1))
    assert (math.floor(low), math.ceil(high)) == (15, 25)
    pair = torch.arange(32, dtype=torch.float64)
    plain = 10000 ** (-pair / 32)
    yarn = 160000 ** (-pair / 32) * (1 - ((pair - 15) / 10).clamp(0, 1) * 15 / 16)
    found = torch.stack(
        [layer.attn.inv_freq for layer in [*stages.model.layers, *stages.drafter.layers]]
    )
    torch.testing.assert_close(
        found.double(), torch.stack([plain] * 2 + [yarn] * 38 + [plain] * 3), rtol=1e-6, atol=0
    )
