"""Loading, and each way that start-up can fail."""

import json
import sys

import pytest
import torch
from helpers.checkpoints import IDS, QUICK, tiny_llama, variant, with_tensors
from helpers.engines import engine_for
from helpers.jobs import Job, run
from helpers.oracles import assert_close, assert_same, plain
from helpers.probes import drafts

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.engine import Engine
from minidsv4.engine.startup.capacity import Capacity, choose_pool_size
from minidsv4.errors import StartupError
from minidsv4.mem_cache.translator import Space

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def refusal(model=QUICK, **options):
    with pytest.raises(StartupError) as caught:
        Engine(EngineOptions(**dict(model=str(model), device="cpu", kv_cache_tokens=64) | options))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def with_file(name, content):
    """A checkpoint in which one file has other bytes, or is missing."""
    path = variant() / name
    path.unlink()  # it links to the original
    if content is not None:
        path.write_bytes(content)
    return path.parent


@pytest.mark.parametrize("name", [SHARD, "config.json", "tokenizer.json"])
def test_a_missing_file_is_named(name):
    assert name in refusal(with_file(name, None))


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 100, -10])
def test_a_truncated_file_is_named(name, kept):
    assert name in refusal(with_file(name, (QUICK / name).read_bytes()[:kept]))


@pytest.mark.parametrize("index", [{}, {"weight_map": [SHARD]}, {"weight_map": {"head.weight": 2}}])
def test_an_index_without_a_map_of_shards_is_named(index):
    assert INDEX in refusal(with_file(INDEX, json.dumps(index).encode()))


def test_a_missing_folder_is_named(tmp_path):
    assert refusal(tmp_path / "absent") == f"{tmp_path}/absent is not a folder"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (dict(model_type="mamba"), "unknown architecture 'mamba'"),
        (dict(model_type="deepseek_v41"), "vocab_size"),
        (dict(model_type="deepseek_v41", text_config="flash"), "text_config"),
    ],
)
def test_an_unknown_or_malformed_config_is_refused(config, words):
    assert words in refusal(with_file("config.json", json.dumps(config).encode()))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(scoring_func="softmax"), "scoring_func"),
        (dict(swiglu_limit=float("nan")), "swiglu_limit"),
        (dict(kv_source_layer_ids=[4, 6]), "layer 2 has no KV source"),
        (dict(engram_compressed_vocab_size=400), "423 token classes"),
        (dict(engram_num_embeddings=[660, 900]), "should be 864"),
        (dict(engram_pad_token_id=512), "engram_pad_token_id"),
        (dict(dspark_noise_token_id=512), "dspark_noise_token_id"),
        (dict(dspark_target_layer_ids=[7, 8, 10]), "dspark_target_layer_ids"),
        (dict(num_experts_per_tok=9), "num_experts_per_tok"),
        (dict(dspark_num_experts_per_tok=5), "dspark_num_experts_per_tok"),
        (dict(qk_rope_head_dim=128), "qk_rope_head_dim"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_does_not_add_up_is_refused(changes, words):
    assert words in refusal(variant(**changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(rope_parameters=dict(rope_type="llama3")), "llama3.factor"),
        (dict(rope_parameters=dict(rope_type="longrope")), "rope_type"),
        (dict(rope_parameters=None, rope_scaling=dict(type="linear", factor=2)), "rope_type"),
        (dict(rope_scaling=dict(type="linear", factor=2)), "rope_type"),
        (dict(attention_bias=True), "attention_bias"),
        (dict(num_key_value_heads=3), "num_key_value_heads"),
    ],
)
def test_a_llama_that_would_be_computed_wrongly_is_refused(tmp_path, changes, words):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tiny_llama() / "config.json").read_text()) | changes)
    )
    assert words in refusal(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("layers.3.attn.extra.weight", torch.ones(2), "does not use"),
        ("mtp.3.attn_norm.weight", torch.ones(128), "does not use"),
        ("layers.9.ffn.experts.7.w2.scale", None, "lacks"),
        ("mtp.2.confidence_head.proj.weight", None, "lacks"),
        ("norm.weight", torch.ones(64), "[64], but the config needs"),
        ("layers.0.attn.wq_a.weight", torch.ones(64, 128), "torch.float32"),
    ],
    ids=["unused", "unused by the drafter", "missing", "missing from the drafter", "shape", "type"],
)
def test_the_loader_skips_no_tensor_and_leaves_none_unfilled(name, tensor, words):
    message = refusal(with_tensors(lambda tensors: tensors | {name: tensor}))
    assert name in message and words in message


def test_image_tensors_and_the_other_markov_names_load():
    def repackage(tensors):
        for own, other in [("embed", "markov_w1"), ("head", "markov_w2")]:
            tensors[f"mtp.2.markov_head.{other}.weight"] = tensors.pop(
                f"mtp.2.markov_head.{own}.weight"
            )
        images = (
            "vision.blocks.0.weight",
            "aligner.w1.weight",
            "image_start",
            "layers.0.ffn.gate.bias_vl",
        )
        return tensors | {name: torch.ones(2) for name in images}

    logits = []
    job = Job(IDS[:9])
    for model in (QUICK, with_tensors(repackage)):
        with drafts(engine := engine_for(model, proposals=3)) as seen:
            assert_same(run(engine, job)[0], plain(job))
        logits.append(seen[0, 8][1])
    assert_close(*logits)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            dict(kv_cache_tokens=63, max_model_len=64),
            "holds 48 tokens in pages of 16, too few for one request of 64",
        ),
        (dict(kv_cache_tokens=15), "raise --kv-cache-tokens"),
        (dict(kv_cache_tokens=10**12), "lower --kv-cache-tokens"),
        (dict(max_model_len=4097), "exceeds the model's 4096 positions"),
        (dict(block_size=3), "no multiple of the compression ratio 2"),
        (dict(kv_pool="unified"), "full and window pages are alike"),
        (dict(tensor_parallel_size=3), "does not divide the model; these do: 1, 2"),
        (dict(tensor_parallel_size=2), "needs as many processes"),
        (dict(speculative="off", num_speculative_tokens=2), "--speculative is off"),
        (dict(attention_backend="flash"), "unknown attention backend 'flash'"),
        (dict(attention_backend="triton"), "the triton attention backend"),
        (dict(attention_backend="flashinfer"), "the flashinfer attention backend"),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_options_that_cannot_be_served_are_refused(options, words):
    assert words in refusal(**options)


def test_a_backend_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "minidsv4.attention.flashinfer_backend", None)
    assert "the flashinfer attention backend is not installed" in refusal(
        attention_backend="flashinfer"
    )


def test_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "sees no GPU" in refusal(device="cuda")


def test_dspark_without_a_drafter_is_refused():
    assert "no DSpark drafter" in refusal(tiny_llama(), speculative="dspark")


@pytest.mark.parametrize("caching", [False, True])
def test_the_pool_stays_within_its_memory(caching):
    pool = engine_for().pool
    capacity = Capacity(max_requests=8, max_rows=64, max_model_len=4096, draft_block_size=5)
    options = EngineOptions(model="", enable_prefix_caching=caching)
    for budget in (1 << 16, 1 << 19, 1 << 21, 1 << 24):
        pages = choose_pool_size(options, capacity, pool, budget).num_pages
        assert (
            budget / 2
            < sum(count * pool.page_bytes(space) for space, count in pages.items())
            <= budget
        )
        assert pages[Space.WINDOW] >= min(pages[Space.FULL], capacity.max_rows // pool.page_size)
    for budget in (100, -1 << 30):
        with pytest.raises(StartupError, match=r"holds 0 tokens.*raise --gpu-memory-utilization"):
            choose_pool_size(options, capacity, pool, budget)


@pytest.mark.parametrize("architecture", ["deepseek", "llama"])
def test_dummy_weights_need_only_the_config(tmp_path, architecture):
    source, proposals = (QUICK, 3) if architecture == "deepseek" else (tiny_llama(), 0)
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    engine = engine_for(tmp_path, proposals=proposals, load_format="dummy", kv_cache_dtype="auto")
    (result,) = run(engine, Job(IDS[:30], 6, prompt_logprobs_from=1))
    logprobs = torch.tensor([x.logprob for x in result.prompt_logprobs + result.logprobs])
    assert len(logprobs) == 29 + 6 and logprobs.isfinite().all() and logprobs.std() > 0.1
