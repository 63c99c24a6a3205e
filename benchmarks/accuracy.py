"""The error of the GPU's logprobs in bfloat16, against the engine in float32 on the CPU.

python -m training.corpus stories.jsonl --only-held-out --tokens 9000
PYTHONPATH=. python benchmarks/accuracy.py stories.jsonl
PYTHONPATH=. python benchmarks/accuracy.py stories.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct

The corpus's held-out stories are scored in full steps, as prompts are, and in small ones, which use
the kernels of decoding. Both sides round their caches to the model's own formats.
"""

import argparse
import math
from pathlib import Path

import numpy as np

from minidsv4 import LLM, SamplingParams
from minidsv4.configs.hub import BUNDLED
from training.data import Chat, Story, as_chats, read_stories

MODES = {"default": {}, "batch-invariant": {"batch_invariant": True}}
OPTIONS = dict(
    speculative="off",
    enable_prefix_caching=False,
    kv_cache_tokens=32768,
    max_num_seqs=32,
    max_num_batched_tokens=1024,
)
STEP_SIZES = (1024, 8)
MAX_STORIES = 200


def encode(stories: list[Story], llm: LLM, model: str) -> list[Chat]:
    """The bundled model gets the chats that it was trained on, and any other plain text."""
    if model == BUNDLED:
        return as_chats(stories, llm.tokenizer.backend)
    chats = []
    for story in stories:
        prompt = llm.tokenizer.encode(story.request + "\n")
        answer = llm.tokenizer.encode(story.story, add_special_tokens=False)
        chats.append(Chat(prompt + answer, len(prompt)))
    return chats


def score(llm: LLM, chats: list[Chat], rows_in_a_step: int) -> np.ndarray:
    """The logprobs of all answers' tokens."""
    llm.engine.scheduler.max_rows = rows_in_a_step
    params = [
        SamplingParams(max_tokens=0, prompt_logprobs_from=chat.prompt_length) for chat in chats
    ]
    answers = llm.generate([chat.token_ids for chat in chats], params)
    return np.array([token.logprob for answer in answers for token in answer.prompt_logprobs])


def report(name: str, logprobs: np.ndarray, reference: np.ndarray) -> None:
    errors = logprobs - reference
    standard_error = errors.std() / math.sqrt(len(errors))
    print(
        f"{name}: loss {-logprobs.mean():.5f} ({-errors.mean():+.5f} ± {standard_error:.5f}), "
        f"mean |Δ logprob| {np.abs(errors).mean():.5f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default=BUNDLED)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    args = parser.parse_args()
    _, held_out = read_stories(args.corpus)
    if not held_out:
        parser.error(f"{args.corpus} has no held-out story")

    with LLM(args.model, device="cpu", dtype="float32", **OPTIONS) as llm:
        chats = encode(held_out[:MAX_STORIES], llm, args.model)
        reference = score(llm, chats, max(STEP_SIZES))
    print(f"{len(chats)} stories, {len(reference)} tokens; float32: loss {-reference.mean():.5f}")

    for mode in args.modes:
        with LLM(args.model, dtype="bfloat16", **OPTIONS | MODES[mode]) as llm:
            for num_rows in STEP_SIZES:
                report(f"{mode}, steps of {num_rows}", score(llm, chats, num_rows), reference)


if __name__ == "__main__":
    main()
