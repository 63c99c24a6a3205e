"""Measures a model on the held-out stories.

python -m training.evaluate stories.jsonl FOLDER
"""

import argparse
import copy
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from minidsv4 import LLM, ReferenceModel, SamplingParams
from minidsv4.configs.files import load_config
from training.config import CONFIG
from training.corpus import distinct_trigrams
from training.data import Chat, Story, as_chats, read_stories

Prompts = list[list[int]]

BLOCK_SIZE = CONFIG["dspark_block_size"]
MAX_STORY_TOKENS = 400
TIMED_TOKENS = 100


def acceptance(folder: str, prompts: Prompts) -> None:
    llm = LLM(folder, num_speculative_tokens=BLOCK_SIZE)
    for temperature in (0, 1):
        params = [
            SamplingParams(max_tokens=MAX_STORY_TOKENS, temperature=temperature, seed=seed)
            for seed in range(len(prompts))
        ]
        before = copy.copy(llm.engine.counters)
        answers = llm.generate(prompts, params)
        after = llm.engine.counters
        num_accepted = after.accepted_tokens - before.accepted_tokens
        length = 1 + num_accepted / (after.drafts - before.drafts)

        num_ended = sum(answer.finish_reason == "stop" for answer in answers)
        distinct = [distinct_trigrams(answer.text) for answer in answers]
        print(f"temperature {temperature}: acceptance length {length:.2f}")
        print(f"  {num_ended} of {len(answers)} stories end")
        print(
            f"  distinct trigrams: mean {statistics.fmean(distinct):.1%}, least {min(distinct):.1%}"
        )


def calibration(folder: str, prompts: Prompts) -> None:
    """Repeats the drafts of greedy decoding with the reference, which shows their confidence."""
    params = SamplingParams(max_tokens=MAX_STORY_TOKENS, temperature=0)
    answers = LLM(folder).generate(prompts, params)
    model = ReferenceModel.load(folder, rounding=True)
    predictions, outcomes = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        token_ids = prompt + answer.token_ids
        output = model.forward(token_ids, model.replay_start("bounded", len(prompt)))
        position = len(prompt) - 1
        while position + 2 + BLOCK_SIZE <= len(token_ids):
            draft = model.draft(output, position, token_ids[position + 1])
            chosen = torch.tensor(token_ids[position + 2 : position + 2 + BLOCK_SIZE])
            is_accepted = (draft.tokens == chosen).cumprod(0)
            predictions.append(draft.confidence.sigmoid().cumprod(0))
            outcomes.append(is_accepted)
            position += 1 + int(is_accepted.sum())

    predicted = torch.cat(predictions)
    accepted = torch.cat(outcomes).float()
    bins = torch.bucketize(predicted, torch.tensor([0.2, 0.4, 0.6, 0.8]))
    for bin_id in bins.unique():
        in_bin = bins == bin_id
        print(
            f"{in_bin.sum():6} proposals: {predicted[in_bin].mean():.2f} predicted, "
            f"{accepted[in_bin].mean():.2f} accepted"
        )


def topics(folder: str, stories: list[Story], prompts: Prompts) -> None:
    temperature = load_config(Path(folder)).default_temperature
    params = SamplingParams(max_tokens=40, temperature=temperature, seed=0)
    answers = LLM(folder).generate(prompts, params)
    names_hero = [
        story.hero in answer.text
        for story, answer in zip(stories, answers, strict=True)
        if story.hero in story.request
    ]
    print(f"{sum(names_hero)} of {len(names_hero)} openings name the hero that was asked for")


def generate_seconds(llm: LLM, prompts: Prompts, max_tokens: int) -> float:
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True))
    return time.perf_counter() - start


def decode_seconds(llm: LLM, prompts: Prompts) -> float:
    prefill_seconds = generate_seconds(llm, prompts, 1)
    return generate_seconds(llm, prompts, 1 + TIMED_TOKENS) - prefill_seconds


def speed(folder: str, prompts: Prompts, batch_sizes: list[int]) -> None:
    """The two engines take turns, so that a busy machine slows both."""
    options: dict[str, Any] = dict(
        max_num_seqs=max(batch_sizes), enable_prefix_caching=False, kv_cache_tokens=1 << 17
    )
    plain_llm = LLM(folder, speculative="off", **options)
    dspark_llm = LLM(folder, speculative="dspark", **options)
    for batch_size in batch_sizes:
        plain_seconds, dspark_seconds = [], []
        for start in range(0, 160, 8 if batch_size == 1 else 24):
            batch = (prompts * 2)[start : start + batch_size]
            plain_seconds.append(decode_seconds(plain_llm, batch))
            dspark_seconds.append(decode_seconds(dspark_llm, batch))
        # The first run only warms up.
        plain = TIMED_TOKENS * batch_size / statistics.median(plain_seconds[1:])
        dspark = TIMED_TOKENS * batch_size / statistics.median(dspark_seconds[1:])
        print(
            f"batch {batch_size}: {plain:.0f} tokens/s, "
            f"with DSpark {dspark:.0f}: {dspark / plain:.2f}×"
        )


def losses(folder: str, chats: list[Chat]) -> None:
    params = [
        SamplingParams(max_tokens=0, prompt_logprobs_from=chat.prompt_length) for chat in chats
    ]
    for cache in ("float32", "auto"):
        for mode in ("off", "exact", "bounded"):
            llm = LLM(
                folder,
                decoder_replay=mode,
                kv_cache_dtype=cache,
                dtype="float32",
                speculative="off",
            )
            answers = llm.generate([chat.token_ids for chat in chats], params)
            scored = [answer.prompt_logprobs for answer in answers]
            loss = -statistics.fmean(token.logprob for story in scored for token in story)
            early_loss = -statistics.fmean(
                token.logprob for story in scored for token in story[:16]
            )
            print(
                f"cache {cache}, replay {mode}: "
                f"{loss:.5f} nats a token, {early_loss:.5f} in the first 16"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder")
    parser.add_argument(
        "--only", choices=["acceptance", "calibration", "topics", "speed", "losses"]
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 128])
    args = parser.parse_args()

    _, held_out = read_stories(args.corpus)
    tokenizer = Tokenizer.from_file(f"{args.folder}/tokenizer.json")
    stories = held_out[:200]
    prompts = [chat.prompt for chat in as_chats(stories, tokenizer)]
    if args.only in (None, "acceptance"):
        acceptance(args.folder, prompts)
    if args.only in (None, "calibration"):
        calibration(args.folder, prompts[:100])
    if args.only in (None, "topics"):
        topics(args.folder, stories, prompts)
    if args.only in (None, "speed"):
        speed(args.folder, prompts, args.batches)
    if args.only in (None, "losses"):
        # With two turns, a prompt has more rows than exact replay runs.
        losses(args.folder, as_chats(held_out[:400], tokenizer, turns=2))


if __name__ == "__main__":
    main()
