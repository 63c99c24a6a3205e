"""The releases' own sizes, without their weights: the loader against their tensors, and `plan`."""

import json
import math
import re
from unittest import mock

import pytest
import torch

from minidsv4.bench.geometry import FLASH, GPT_OSS_20B, V4_FLASH
from minidsv4.cli import main
from minidsv4.configs.files import CONFIGS
from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.engine import Engine
from minidsv4.engine.startup.capacity import GIB
from minidsv4.engine.startup.loading import create_loader
from minidsv4.engine.startup.plan import fit_plan, resident_plan
from minidsv4.errors import StartupError
from minidsv4.model.footprint import held_bytes
from minidsv4.speculative.loading import load_drafter

V41 = FLASH | dict(n_routed_experts=384, dspark_n_routed_experts=128, engram_vocab_size=16_000_000)
V41 |= dict(engram_num_embeddings=[384006168, 384016682])
V4 = V4_FLASH | dict(n_routed_experts=256)
GPT_OSS_120B = GPT_OSS_20B | dict(
    num_hidden_layers=36, num_local_experts=128, layer_types=GPT_OSS_20B["layer_types"][:2] * 18
)
F32 = torch.float32
BF16 = torch.bfloat16
E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu


def deepseek_tensors(v4):
    """(name, type, shape) in V4.1-Flash-1017 or V4-Flash-0731. It reads no config."""
    d, rank, inner, block, index_heads = (
        (4096, 1024, 2048, 128, 64) if v4 else (5120, 1280, 2304, 32, 32)
    )
    layers = 43 if v4 else 40

    def fp8(name, rows, width):
        return [
            (f"{name}.weight", E4M3, (rows, width)),
            (f"{name}.scale", E8M0, (rows // block, width // block)),
        ]

    def plain(prefix, **shapes):
        return [
            (f"{prefix}{name.replace('__', '.')}.weight", BF16, shape)
            for name, shape in shapes.items()
        ]

    def mixer(name, outputs=24, scales=3):
        return [
            (f"{name}_fn", F32, (outputs, 4 * d)),
            (f"{name}_base", F32, (outputs,)),
            (f"{name}_scale", F32, (scales,)),
        ]

    def compressor(name, ratio, width):
        both = 2 * width if ratio == 4 else width
        yield from plain(
            f"{name}.", wkv=(both, d), norm=(width,), **({"wgate": (both, d)} if ratio > 1 else {})
        )
        yield from [(f"{name}.ape", F32, (ratio, both))] * v4

    yield from plain("", embed=(129280, d), head=(129280, d), norm=(d,))
    yield from (mixer("hc_head", 4, 1) + mixer("mtp.2.hc_head", 4, 1)) * v4
    yield from fp8("mtp.0.main_proj", d, 3 * d) + plain("mtp.0.", main_norm=(d,))
    yield from plain("mtp.2.", norm=(d,), confidence_head__proj=(1, d + 256))
    yield from plain(
        "mtp.2.markov_head.",
        **dict.fromkeys(["markov_w1", "markov_w2"] if v4 else ["embed", "head"], (129280, 256)),
    )
    for i in range(layers + 3):
        at = f"layers.{i}." if i < layers else f"mtp.{i - layers}."
        experts = 256 if v4 else 384 if i < layers else 128
        yield from plain(
            at,
            attn_norm=(d,),
            ffn_norm=(d,),
            attn__q_norm=(rank,),
            attn__kv_norm=(512,),
            ffn__gate=(experts, d),
        )
        yield from [
            *mixer(f"{at}hc_attn"),
            *mixer(f"{at}hc_ffn"),
            (f"{at}attn.attn_sink", F32, (64,)),
        ]
        yield (
            (f"{at}ffn.gate.tid2eid", torch.int64, (129280, 6))
            if v4 and i < 3
            else (f"{at}ffn.gate.bias", F32, (experts,))
        )
        for name, shape in dict(
            wq_a=(rank, d), wq_b=(32768, rank), wkv=(512, d), wo_a=(8192, 4096), wo_b=(d, 8192)
        ).items():
            yield from fp8(f"{at}attn.{name}", *shape)
        for name, (rows, width) in dict(w1=(inner, d), w2=(d, inner), w3=(inner, d)).items():
            yield from fp8(f"{at}ffn.shared_experts.{name}", rows, width)
            for expert in range(experts):
                yield f"{at}ffn.experts.{expert}.{name}.weight", torch.int8, (rows, width // 2)
                yield f"{at}ffn.experts.{expert}.{name}.scale", E8M0, (rows, width // 32)
        if i in (range(2, 43, 2) if v4 else [2, 8, 14, 20, 24, 28, 32, 36]):
            yield from fp8(f"{at}attn.indexer.wq_b", index_heads * 128, rank)
            yield from plain(f"{at}attn.indexer.", weights_proj=(index_heads, d))
        if v4 and 2 <= i < layers:
            yield from compressor(f"{at}attn.compressor", 128 if i % 2 else 4, 512)
            yield from () if i % 2 else compressor(f"{at}attn.indexer.compressor", 4, 128)
        if not v4 and i in (2, 8, 14, 20):
            yield from compressor(f"{at}attn.compressor", 1 if i == 20 else 2, 512)
            yield from plain(f"{at}attn.indexer.", wk=(128, 512), k_norm=(128,))
        if rows := not v4 and {1: 384006168, 14: 384016682}.get(i):
            yield from [
                (f"{at}engram.embed.weight", E4M3, (rows, 256)),
                (f"{at}engram.embed.scale", E8M0, (rows, 8)),
            ]
            yield from fp8(f"{at}engram.wkv", 5 * d, 6144) + [
                (f"{at}engram.{x}_weight", BF16, (4, d)) for x in "qk"
            ]


def gpt_oss_tensors(layers, experts):
    d = 2880
    yield from [
        ("model.embed_tokens.weight", BF16, (201088, d)),
        ("lm_head.weight", BF16, (201088, d)),
        ("model.norm.weight", BF16, (d,)),
    ]
    for at in (f"model.layers.{i}." for i in range(layers)):
        yield from [
            (f"{at}{name}_layernorm.weight", BF16, (d,)) for name in ("input", "post_attention")
        ]
        yield f"{at}self_attn.sinks", BF16, (64,)
        shapes = {
            "self_attn.q_proj": (4096, d),
            "self_attn.k_proj": (512, d),
            "self_attn.v_proj": (512, d),
        }
        for name, shape in (
            shapes | {"self_attn.o_proj": (d, 4096), "mlp.router": (experts, d)}
        ).items():
            yield from [(f"{at}{name}.weight", BF16, shape), (f"{at}{name}.bias", BF16, shape[:1])]
        for name, rows in [
            (f"{at}mlp.experts.gate_up_proj", 2 * d),
            (f"{at}mlp.experts.down_proj", d),
        ]:
            yield f"{name}_blocks", torch.uint8, (experts, rows, 90, 16)
            yield from [
                (f"{name}_scales", torch.uint8, (experts, rows, 90)),
                (f"{name}_bias", BF16, (experts, rows)),
            ]


RELEASES = {
    "v41": (V41, lambda: deepseek_tensors(False)),
    "v4": (V4, lambda: deepseek_tensors(True)),
    "gpt-oss-20b": (GPT_OSS_20B, lambda: gpt_oss_tensors(24, 32)),
    "gpt-oss-120b": (GPT_OSS_120B, lambda: gpt_oss_tensors(36, 128)),
}


@pytest.mark.parametrize(
    ("release", "size"), [*((name, 1) for name in RELEASES), ("v41", 8), ("gpt-oss-120b", 8)]
)
def test_the_loader_takes_exactly_the_release_s_tensors(tmp_path, release, size):
    raw, listing = RELEASES[release]
    tensors = {name: (dtype, shape) for name, dtype, shape in listing()}
    meta = torch.device("meta")
    hollow = {name: torch.empty(s, dtype=t, device=meta) for name, (t, s) in tensors.items()}
    config = CONFIGS[raw["model_type"]](**raw)
    options = EngineOptions(model=str(tmp_path), dtype="bfloat16")
    classes = [token % 99092 for token in range(129280)]
    with mock.patch("minidsv4.model.loading.engram.classify_tokens", return_value=classes):
        loader = create_loader(options, config, hollow, TensorParallelGroup(size - 1, size), meta)
        model = loader.load_model(loader.load_layers())
    drafter = load_drafter(loader, model)
    loader.close()
    stored = sum(dtype.itemsize * math.prod(shape) for dtype, shape in tensors.values())
    # The excess is padding, and what every rank holds.
    assert 0.99 < held_bytes([model, drafter]) * size / stored < 1.06


def folder_with(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_plan_says_what_fits_and_what_would(tmp_path, capsys):
    main(["plan", folder_with(V41, tmp_path), "--tensor-parallel-size", "8"])
    figures = dict(re.findall(r"^([a-z ]+?)  +([\d.,]+)", capsys.readouterr().out, re.MULTILINE))
    experts = (40 * 384 + 3 * 128) * 3 * 5120 * 2304 * 17 / 32 / 8 / 2**30
    assert experts < float(figures["weights per rank"]) < experts + 3
    assert float(figures["host memory"]) == pytest.approx(768022850 * 264 / 2**30, abs=0.01)
    assert (
        int(figures["cache capacity"].replace(",", "")) > 1 << 20
        and 0.5 < float(figures["floor per token"]) < 1
    )
    with pytest.raises(
        SystemExit, match=r"GiB of experts.*there are 64; it fits with --tensor-parallel-size 4"
    ):
        main(["plan", str(tmp_path), "--tensor-parallel-size", "2", "--host-memory-gib", "64"])
    with pytest.raises(SystemExit, match="these do: 1, 2, 4, 8"):
        main(["plan", str(tmp_path), "--tensor-parallel-size", "6"])


def test_weights_leave_the_gpu_and_then_the_host_only_as_far_as_they_must():
    options = EngineOptions(model="")
    resident = resident_plan(options, CONFIGS["deepseek_v41"](**V41))
    placements = []
    for host_gib in (1024, 480, 384, 256):
        plan = fit_plan(resident, 79.1 * GIB, host_gib * GIB)
        assert plan.host_bytes < host_gib * GIB and plan.cache_tokens(79.1 * GIB) > 1 << 20
        assert 0 < plan.spare_bytes(79.1 * GIB) < 5 * GIB  # the cache takes all the rest
        placements.append((plan.options.engram_memory, plan.experts.swaps))
    assert placements == [("host", False), ("host", True), ("disk", False), ("disk", True)]
    assert plan.options.max_num_batched_tokens == 16384
    of_given_size = fit_plan(resident.with_options(expert_cache_gib=25), 79.1 * GIB, math.inf)
    assert of_given_size.options.max_num_batched_tokens == 32768

    assert fit_plan(resident, 400 * GIB, math.inf).experts is None
    with pytest.raises(StartupError, match=r"do not fit 1 × 16 GiB.*6\.7 are an expert cache"):
        fit_plan(resident, 16 * GIB, math.inf)
    long = resident.with_options(max_model_len=1 << 20)
    assert fit_plan(long, 31.3 * GIB, math.inf).cache_tokens(31.3 * GIB) >= 1 << 20


def test_plan_compares_five_cards(tmp_path, capsys):
    main(["plan", folder_with(GPT_OSS_120B, tmp_path), "--all-cards"])
    _, *lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["24", "32", "48", "80", "141"]
    shares = [line.split()[-7] for line in lines]
    host_gib, least_host_gib = map(int, lines[0].split()[-3:-1])
    assert 59 / 0.9 < host_gib < 60 / 0.9 + 1 and least_host_gib < host_gib - 8
    assert shares[3:] == ["all", "all"] and "10%" < shares[0] < shares[1] < shares[2]


def test_serving_makes_the_same_check_before_it_looks_for_weights(tmp_path):
    with (
        mock.patch("minidsv4.engine.startup.plan.host_memory_bytes", lambda: 64 << 30),
        pytest.raises(StartupError, match="GiB of host memory"),
    ):
        Engine(EngineOptions(model=folder_with(V4, tmp_path), device="cpu"))
