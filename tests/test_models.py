"""The models against independent definitions."""

import math

import torch
from helpers import (
    CHECKPOINT,
    EXPECTED,
    IDS,
    TARGETS,
    Job,
    assert_close,
    engine_for,
    on,
    prompt_logits,
    relative_error,
    run,
    tiny_llama,
    variant,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def transformers_logits(model, tokens):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


def assert_continues_greedily(result, logits):
    """`logits` are of one pass over the prompt and the answer."""
    best = logits[-len(result.tokens) - 1 : -1].log_softmax(1).max(1)
    assert result.tokens == best.indices.tolist()
    assert_close([x.logprob for x in result.logprobs], best.values)


@on(TARGETS)
def test_tiny_llama_agrees_with_transformers(target):
    engine = engine_for(tiny_llama(), target, dtype=target.dtype, kv_cache_dtype=target.dtype)
    logits, expected = prompt_logits(engine, IDS), transformers_logits(tiny_llama(), IDS)
    if target.dtype == "bfloat16":
        assert relative_error(logits, expected) < 0.02
    else:
        assert_close(logits, expected)
        (result,) = run(engine, Job(IDS[:50], 8))
        assert result.cached_tokens == 48
        assert_continues_greedily(result, transformers_logits(tiny_llama(), IDS[:50] + result.tokens))


def test_smollm2_agrees_with_transformers():
    text = "The Rhine rises in the Swiss Alps, forms part of the border between France and Germany, and after some "
    prompt = AutoTokenizer.from_pretrained(SMOLLM2).encode(text + "1,230 kilometres it flows into the")
    _, result = run(engine_for(SMOLLM2), Job(prompt[:7], 3), Job(prompt, 6, prompt_logprobs_from=1))
    logits = transformers_logits(SMOLLM2, prompt + result.tokens)
    assert_close([x.logprob for x in result.prompt_logprobs], logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]])
    assert_continues_greedily(result, logits)


def test_an_indexer_reads_its_own_source_on_steps_that_complete_no_group():
    engine = engine_for(CHECKPOINT, decoder_replay="off", max_num_batched_tokens=1)
    assert_close(prompt_logits(engine, IDS[:40]), EXPECTED["logits"][:40])
    (result,) = run(engine, Job(IDS[:40], 12))
    one_pass = engine_for(CHECKPOINT, decoder_replay="off", max_num_batched_tokens=64)
    assert_continues_greedily(result, prompt_logits(one_pass, IDS[:40] + result.tokens))


def test_yarn_is_not_applied_to_window_only_layers():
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
        rope_scaling=dict(factor=16, beta_fast=32, beta_slow=1, original_max_position_embeddings=65536),
    )  # V4.1-Flash's layers and rotation, in a narrow model
    runner = engine_for(flash, proposals=1, load_format="dummy").runner
    low, high = (32 * math.log(65536 / (2 * math.pi * turns), 160000) for turns in (32, 1))
    assert (math.floor(low), math.ceil(high)) == (15, 25)
    pair = torch.arange(32, dtype=torch.float64)
    plain, yarn = 10000 ** (-pair / 32), 160000 ** (-pair / 32) * (1 - ((pair - 15) / 10).clamp(0, 1) * 15 / 16)
    found = torch.stack([layer.attn.frequencies for layer in [*runner.model.layers, *runner.drafter.layers]])
    torch.testing.assert_close(found.double(), torch.stack([plain] * 2 + [yarn] * 38 + [plain] * 3), rtol=1e-6, atol=0)
