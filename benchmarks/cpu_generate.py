"""SmolLM2 on a CPU, 16 greedy requests at a time in float32, beside transformers' `generate`."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from minidsv4 import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_REQUESTS = 16
PROMPT_TOKENS = 128
OUTPUT_TOKENS = 64

llm = LLM(MODEL, device="cpu", enable_prefix_caching=False)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model.generation_config.eos_token_id = None
generator = torch.Generator().manual_seed(0)
prompts = torch.randint(100, 10000, (NUM_REQUESTS, PROMPT_TOKENS), generator=generator)


def with_minidsv4() -> list[list[int]]:
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)
    return [answer.token_ids for answer in llm.generate(prompts.tolist(), params)]


def with_transformers() -> list[list[int]]:
    mask = torch.ones_like(prompts)
    tokens = model.generate(
        prompts, attention_mask=mask, max_new_tokens=OUTPUT_TOKENS, do_sample=False
    )
    return tokens[:, PROMPT_TOKENS:].tolist()


num_equal = sum(a == b for a, b in zip(with_minidsv4(), with_transformers(), strict=True))
print(f"{num_equal} of {NUM_REQUESTS} answers are equal")

contenders = {"minidsv4": with_minidsv4, "transformers": with_transformers}
seconds: dict[str, list[float]] = {name: [] for name in contenders}
for _ in range(3):
    for name, generate in contenders.items():
        start = time.perf_counter()
        generate()
        seconds[name].append(time.perf_counter() - start)
for name, times in seconds.items():
    print(f"{name}: {statistics.median(times):.2f} s on {torch.get_num_threads()} threads")
