"""Measures a model on the held-out stories, through the engine: python -m training.evaluate stories.jsonl FOLDER"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tokenizers import Tokenizer

from minidsv4 import LLM, SamplingParams
from training.corpus import distinct_trigrams
from training.data import Chat, Story, as_chats, read_stories

Prompts = list[list[int]]


def acceptance(folder: str, prompts: Prompts) -> None:
    llm = LLM(folder, num_speculative_tokens=5)
    for temperature in (0, 1):
        with mock.patch.object(llm.engine, "_count", wraps=llm.engine._count) as count:
            params = [
                SamplingParams(max_tokens=400, temperature=temperature, seed=i)
                for i in range(len(prompts))
            ]
            answers = llm.generate(prompts, params)
        drafted = [results for (step, results), _ in count.call_args_list if step.proposals]
        worth = np.array([own for results in drafted for own in results["worth"]])
        kept = np.array(
            [own for results in drafted for _, own in results["kept"][: len(results["worth"])]]
        )
        distinct = [distinct_trigrams(answer.text) for answer in answers]
        ended = sum(answer.finish_reason == "stop" for answer in answers)
        print(
            f"temperature {temperature}: acceptance length {kept.mean():.2f}; {ended} of {len(answers)} stories end"
        )
        print(
            f"  distinct trigrams of a story: mean {np.mean(distinct):.1%}, least {min(distinct):.1%}"
        )
        accepted = kept[:, None] > np.arange(1, 6)
        for low in np.arange(0, 1, 0.2):
            among = (low <= worth) & (worth < low + 0.2)
            print(
                f"  {among.sum():6} proposals of worth {worth[among].mean():.2f}: {accepted[among].mean():.2f} accepted"
            )


def topics(folder: str, stories: list[Story], prompts: Prompts) -> None:
    llm = LLM(folder)
    params = SamplingParams(
        max_tokens=40, temperature=llm.engine.config.default_temperature, seed=0
    )
    answers = llm.generate(prompts, params)
    named = [
        s["hero"] in a.text
        for s, a in zip(stories, answers, strict=False)
        if s["hero"] in s["request"]
    ]
    print(f"{sum(named)} of {len(named)} openings name the hero that was asked for")


def speed(folder: str, prompts: Prompts, batches: list[int]) -> None:
    """The two engines take turns, so that a busy machine slows both."""
    options: dict[str, Any] = dict(
        max_num_seqs=max(batches), enable_prefix_caching=False, kv_cache_tokens=1 << 17
    )
    llms = [LLM(folder, speculative=mode, **options) for mode in ("off", "dspark")]

    def decode_seconds(llm: LLM, group: Prompts) -> float:
        marks = [time.perf_counter()]
        for tokens in (1, 101):
            llm.generate(group, SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True))
            marks.append(time.perf_counter())
        return marks[2] - 2 * marks[1] + marks[0]

    for batch in batches:
        groups = [
            (prompts * 2)[start : start + batch] for start in range(0, 160, 8 if batch == 1 else 24)
        ]
        times = [[decode_seconds(llm, group) for llm in llms] for group in groups][1:]
        off, on = (100 * batch / statistics.median(own) for own in zip(*times, strict=True))
        print(f"batch {batch}: {off:.0f} tokens/s, with DSpark {on:.0f}: {on / off:.2f}×")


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
            answers = llm.generate([chat.tokens for chat in chats], params)
            every, first = (
                -statistics.fmean(
                    x.logprob for answer in answers for x in answer.prompt_logprobs[:most]
                )
                for most in (None, 16)
            )
            print(
                f"cache {cache}, replay {mode}: {every:.5f} nats a token, {first:.5f} in the first 16"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder")
    parser.add_argument("--only", choices=["acceptance", "topics", "speed", "losses"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 128])
    args = parser.parse_args()
    stories, tokenizer = (
        read_stories(args.corpus)[1][:400],
        Tokenizer.from_file(f"{args.folder}/tokenizer.json"),
    )
    prompts = [chat.tokens[: chat.prompt_length] for chat in as_chats(stories[:200], tokenizer)]
    if args.only in (None, "acceptance"):
        acceptance(args.folder, prompts)
    if args.only in (None, "topics"):
        topics(args.folder, stories, prompts)
    if args.only in (None, "speed"):
        speed(args.folder, prompts, args.batches)
    if args.only in (None, "losses"):
        losses(
            args.folder, as_chats(stories, tokenizer, turns=2)
        )  # prompts longer than exact replay's rows


if __name__ == "__main__":
    main()
