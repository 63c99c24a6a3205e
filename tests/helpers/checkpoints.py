"""The tests' checkpoints: the two with stored outputs, variants of them, and tiny random ones."""

import functools
import json
import random
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

CHECKPOINT = Path(__file__).parents[1] / "data/v41/checkpoint"
EXPECTED = load_file(CHECKPOINT.parent / "expected.safetensors")
IDS = EXPECTED["ids"].tolist()
V4 = Path(__file__).parents[1] / "data/v4/checkpoint"
WINDOW = 8
DRAFT_BLOCK = 5
VOCABULARY = 512

_scratch = tempfile.TemporaryDirectory()


def variant(original=CHECKPOINT, **changes):
    """A conformance checkpoint's weights under a changed config."""
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    config = json.loads((original / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    for path in original.iterdir():
        if path.name != "config.json":
            (folder / path.name).symlink_to(path)
    return folder


QUICK = variant(hc_sinkhorn_iters=2)  # for tests that compare with no stored vector
# Selects nothing.
SMOOTH = variant(index_topk=128, candidate_source_layer_id=-1, num_experts_per_tok=8)
QUICK_V4 = variant(V4, hc_sinkhorn_iters=2)


def with_tensors(change, original=QUICK, **changes):
    """A checkpoint in one file, with the tensors `change(tensors)` that are not None."""
    folder = variant(original, **changes)
    tensors = {}
    for path in [*folder.glob("*.safetensors")]:
        tensors |= load_file(path)
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file(
        {name: x for name, x in change(tensors).items() if x is not None},
        folder / "model.safetensors",
    )
    return folder


@functools.cache
def v4_of_small_pages():
    """Without its layer of ratio 128, so that short prompts cross many pages."""
    return with_tensors(
        lambda tensors: {
            name: x for name, x in tensors.items() if "layers.2.attn.compressor" not in name
        },
        QUICK_V4,
        compress_ratios=[0, 4, 0, 4, 0, 0, 0],
    )


@functools.cache
def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, initializer_range=0.06, **sizes)
    )
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder := Path(_scratch.name) / "llama")
    return folder


def randomise(model):
    """transformers starts biases, sinks and the like at values that would hide a fault."""
    for name, x in [*model.named_parameters(), *model.named_buffers()]:
        if "norm" in name:
            x.data.uniform_(0.5, 1.5)
        elif "tid2eid" in name:
            x.random_(4)  # so some tokens name an expert twice
        elif "inv_freq" not in name:
            fan_in = x.shape[1] if name.endswith("_proj") else x.shape[-1]
            x.data.normal_(
                0, 1 if "embed" in name else 0.5 if x.dim() == 1 or "bias" in name else fan_in**-0.5
            )
    return model


@functools.cache
def tiny_gpt_oss(layers=4):
    from transformers import GptOssConfig, GptOssForCausalLM

    sizes = dict(
        hidden_size=96,
        intermediate_size=160,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
    )
    sizes |= dict(
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=WINDOW,
        max_position_embeddings=2048,
    )
    yarn = dict(
        rope_type="yarn",
        rope_theta=1e4,
        factor=32.0,
        original_max_position_embeddings=64,
        truncate=False,
    )
    torch.manual_seed(0)
    model = GptOssForCausalLM(
        GptOssConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, rope_parameters=yarn, **sizes)
    )
    for layer in randomise(model).model.layers:
        layer.mlp.experts.gate_up_proj.data *= 4  # so that the clamps act
        layer.mlp.experts.down_proj.data /= 8
    model.bfloat16().save_pretrained(folder := Path(_scratch.name) / f"gpt-oss-{layers}")
    return folder


def model_of(pool):
    """A checkpoint with that kind of pool, and the options that it needs."""
    if pool in ("static", "unified"):
        return tiny_gpt_oss(), dict(proposals=0, kv_pool=pool)
    if pool == "llama":
        return tiny_llama(), dict(proposals=0)
    if pool == "v4-128":
        return QUICK_V4, dict(block_size=128)
    return v4_of_small_pages() if pool == "v4" else QUICK, {}


HYBRID_POOLS = ["v41", "v4", "static", "unified"]  # the last two are gpt-oss's


@functools.cache
def selecting_nothing(pool):
    """`model_of(pool)`, but attending to every entry, so that rounding cannot flip a selection."""
    return SMOOTH if pool == "v41" else variant(model_of(pool)[0], index_topk=128)


def random_tokens(count, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=count)
