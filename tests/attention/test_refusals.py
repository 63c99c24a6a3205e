"""A backend that cannot serve a model says why, before any weight is read."""

from dataclasses import replace

import pytest
import torch
from helpers.checkpoints import QUICK, tiny_llama, variant

from minidsv4.attention import create_backend
from minidsv4.attention.base import AttentionSetup
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.engine import Engine
from minidsv4.errors import StartupError
from minidsv4.kernels.gpu import ARCHITECTURES

GPT_OSS = AttentionSetup(
    device=torch.device("cuda"),
    dtype=torch.bfloat16,
    cache_dtype=torch.bfloat16,
    is_sparse=False,
    head_dim=64,
    group_size=8,
    page_size=16,
)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("flashattention", dict(head_dim=264), "up to 256 channels, in multiples of 8, not 264"),
        ("flashattention", dict(head_dim=20), "in multiples of 8, not 20"),
        ("flashattention", dict(cache_dtype=torch.float32), "in bfloat16 only"),
        ("trtllm_mha", dict(is_sparse=True, head_dim=512), "DeepSeek's sparse attention"),
        ("trtllm_mha", dict(head_dim=80), "64, 128 or 256 channels, not 80"),
        ("trtllm_mha", dict(group_size=64), "up to 32 heads for each KV head, not 64"),
        ("trtllm_mha", dict(page_size=8), "--block-size of 16, 32, 64 or 128, not 8"),
        ("flashinfer", dict(head_dim=80), "64, 128 or 256 channels, not 80"),
        ("flashinfer", dict(is_sparse=True, head_dim=576), "up to 512 channels, not 576"),
    ],
)
def test_what_the_kernels_do_not_take_is_refused(name, changes, words):
    if name != "flashattention":
        pytest.importorskip("flashinfer")
    with pytest.raises(StartupError, match=f"the {name} attention backend .*{words}"):
        create_backend(name, replace(GPT_OSS, **changes))


def test_trtllm_mha_is_refused_on_other_gpus(monkeypatch):
    pytest.importorskip("flashinfer")
    current_gpu = "minidsv4.attention.trtllm_mha_backend.current_gpu"
    monkeypatch.setattr(current_gpu, lambda: ARCHITECTURES["sm_89"])
    with pytest.raises(StartupError, match="needs a Hopper GPU"):
        create_backend("trtllm_mha", GPT_OSS)


@pytest.mark.parametrize(
    ("model", "words"),
    [(lambda: QUICK, "DeepSeek's sparse attention"), (tiny_llama, "CUDA device")],
)
def test_the_refusal_comes_before_the_weights(model, words):
    folder = variant(model())
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    with pytest.raises(StartupError, match=words):
        Engine(EngineOptions(model=str(folder), device="cpu", attention_backend="flashattention"))
