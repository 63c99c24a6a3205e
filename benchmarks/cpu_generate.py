"""SmolLM2 on a CPU, 16 requests at a time, beside transformers' batched `generate`: greedy, in float32."""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from minidsv4 import LLM, SamplingParams

MODEL, REQUESTS, PROMPT, OUTPUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 128, 64

llm = LLM(MODEL, device="cpu", enable_prefix_caching=False)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model.generation_config.eos_token_id = None
prompts = torch.randint(100, 10000, (REQUESTS, PROMPT), generator=torch.Generator().manual_seed(0))


def ours() -> list[list[int]]:
    params = SamplingParams(max_tokens=OUTPUT, temperature=0, ignore_eos=True)
    return [answer.token_ids for answer in llm.generate(prompts.tolist(), params)]


def theirs() -> list[list[int]]:
    tokens = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=OUTPUT, do_sample=False
    )
    return tokens[:, PROMPT:].tolist()


def seconds(generate: Callable[[], object]) -> float:
    start = time.perf_counter()
    generate()
    return time.perf_counter() - start


print(
    f"{sum(a == b for a, b in zip(ours(), theirs(), strict=True))} of {REQUESTS} answers are equal"
)
runs = [(seconds(ours), seconds(theirs)) for _ in range(3)]
for name, times in zip(["minidsv4", "transformers"], zip(*runs, strict=True), strict=True):
    print(f"{name}: {statistics.median(times):.2f} s on {torch.get_num_threads()} threads")
