"""The GPU kernels' rounding errors, on the benchmark model's first layers.

They are measured against the operations' PyTorch definitions, with bfloat16 activations in both.
"""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minidsv4 import LLM, SamplingParams
from minidsv4.attention.torch_backend import TorchBackend
from minidsv4.bench.geometry import FLASH, write_config
from minidsv4.kernels import dispatch
from minidsv4.model.deepseek_v41 import Block

FIRST_LAYERS = dict(
    num_hidden_layers=4,
    kv_source_layer_ids=[2],
    index_source_layer_ids=[2],
    candidate_source_layer_id=-1,
    engram_layer_ids=[1],
    engram_num_embeddings=[2403994],
    num_nextn_predict_layers=0,
    dspark_target_layer_ids=[],
)


@dataclass
class RecordingBlock:
    block: Block
    output: Tensor = field(init=False)  # the streams after it, [rows, hc_mult · hidden]

    def __call__(self, *args: Any) -> Any:
        streams, selection = self.block(*args)
        self.output = streams.values.flatten(1).float()
        return streams, selection


def streams_after_each_layer(prompt: list[int]) -> Tensor:
    llm.generate(prompt, SamplingParams(max_tokens=1))
    return torch.stack([layer.output for layer in layers])


with tempfile.TemporaryDirectory() as folder:
    llm = LLM(
        write_config("flash", Path(folder), **FIRST_LAYERS),
        load_format="dummy",
        decoder_replay="off",
        enable_prefix_caching=False,
        enforce_eager=True,
        kv_cache_tokens=4096,
        max_num_batched_tokens=2048,
    )
layers = [RecordingBlock(block) for block in llm.engine.model.layers]
llm.engine.model.layers = layers
generator = torch.Generator().manual_seed(0)
tokens = torch.randint(FLASH["vocab_size"], (2048,), generator=generator).tolist()
with_kernels = {rows: streams_after_each_layer(tokens[:rows]) for rows in (32, 128, 2048)}

dispatch.uses_kernel = lambda _: False
for layer in layers:
    layer.block.attn.backend = TorchBackend()
for rows, actual in with_kernels.items():
    expected = streams_after_each_layer(tokens[:rows])
    errors = (actual - expected).norm(dim=2) / expected.norm(dim=2)
    medians = " ".join(f"{error:.4f}" for error in errors.median(1).values)
    print(f"{rows} rows, median relative error after each layer: {medians}")
