"""The GPU kernels' roundings, against the PyTorch twins in bfloat16, on the benchmark model's first layers."""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from minidsv4 import LLM, SamplingParams
from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.attention.triton_backend import TritonBackend
from minidsv4.bench.geometry import FLASH
from minidsv4.kernels import dispatch
from minidsv4.model.deepseek_v41 import Layer

FIRST_LAYERS = FLASH | dict(
    num_hidden_layers=4, kv_source_layer_ids=[2], index_source_layer_ids=[2], candidate_source_layer_id=-1,
    engram_layer_ids=[1], engram_num_embeddings=[2403994], num_nextn_predict_layers=0, dspark_target_layer_ids=[],
)  # fmt: skip


def streams(llm: LLM, prompt: list[int]) -> Tensor:
    """After each layer: [layers, rows, channels]."""
    seen, call = [], Layer.__call__

    def recorded(*args: Any) -> Any:
        result = call(*args)
        seen.append(result[0].flatten(1).float())
        return result

    with mock.patch.object(Layer, "__call__", recorded):
        llm.generate(prompt, SamplingParams(max_tokens=1))
    return torch.stack(seen)


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(FIRST_LAYERS))
    options = dict(
        load_format="dummy", decoder_replay="off", enable_prefix_caching=False, enforce_eager=True
    )
    llm = LLM(folder, kv_cache_tokens=4096, max_num_batched_tokens=2048, **options)
for rows in (32, 128, 2048):
    prompt = torch.randint(
        FLASH["vocab_size"], (rows,), generator=torch.Generator().manual_seed(0)
    ).tolist()
    fast = streams(llm, prompt)
    with (
        mock.patch.object(dispatch, "runs_kernels", lambda x: False),
        mock.patch.object(TritonBackend, "rotated_latent", TorchBackend().rotated_latent),
    ):
        plain = streams(llm, prompt)
    errors = (fast - plain).norm(dim=2) / plain.norm(dim=2)
    print(
        f"{rows} rows, median relative error after each layer:",
        *(f"{e:.4f}" for e in errors.median(1).values),
    )
