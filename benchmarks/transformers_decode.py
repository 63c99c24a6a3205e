"""transformers' decode step on a GPU, with random weights in bfloat16.

    python benchmarks/transformers_decode.py GEOMETRY

Its FP4 and FP8 kernels are separate downloads. Without them V4-Flash fits only with 16 experts,
which is in its favour.
"""

import itertools
import statistics
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from minidsv4.bench.geometry import GEOMETRIES
from minidsv4.bench.results import report
from minidsv4.bench.timing import SHORT_CONTEXT

config = {
    key: x
    for key, x in GEOMETRIES[sys.argv[1]].items()
    if not key.startswith(("quantization", "dspark"))
}
if "n_routed_experts" in config:
    config["n_routed_experts"] = 16
    config["compress_ratios"] = config["compress_ratios"][: config["num_hidden_layers"]]
    config["rope_scaling"] |= dict(type="yarn")
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config), dtype=torch.bfloat16
    ).eval()
model.generation_config.eos_token_id = None


def step_seconds(batch: int) -> float:
    marks = []

    def mark(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
        return scores

    prompts = torch.randint(config["vocab_size"], (batch, SHORT_CONTEXT), device="cuda")
    model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=16, logits_processor=[mark]
    )
    return statistics.median(b - a for a, b in itertools.pairwise(marks[3:]))


for batch in (1, 16):
    report(f"transformers, decode, batch {batch}", step_seconds(batch))
