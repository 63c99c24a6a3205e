"""Appends model-generated stories to a JSON Lines file: python -m training.corpus stories.jsonl --tokens 5000000"""

import argparse
import json
import random
import re
from pathlib import Path

import torch

from minidsv4 import LLM, SamplingParams
from training.topics import Topic, draw_topic, nouns_in

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The writer's prompt is not the request: it asks for the plain words that a small model can learn.
PROMPT = """<|im_start|>system
You tell very short, simple stories to small children, in short sentences and easy words, with a happy end.<|im_end|>
<|im_start|>user
Tell me a story of five sentences about {}.<|im_end|>
<|im_start|>assistant
"""
# Left alone, the writer goes in circles and never ends. So it is given the start of each part, and cut off.
PARTS = {"Once upon a time, there was {}": 40, " One day,": 70, " In the end,": 40}


def distinct_trigrams(text: str) -> float:
    words = text.lower().split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) / max(1, len(trigrams))


def whole_sentences(text: str) -> str:
    """Up to the last one that ends outside quotation marks."""
    marks = re.finditer(r'(?<!Mr)(?<!Mrs)(?<!Dr)[.!?]"?(?=\s|$)', text)
    ends = [mark.end() for mark in marks if text.count('"', 0, mark.end()) % 2 == 0]
    return re.sub(r"\s+", " ", text[: max(ends, default=0)])


def is_fit(story: str) -> bool:
    """Long enough, in plain characters, and without loops."""
    return (
        bool(re.fullmatch(r"""[A-Za-z ,.!?'"-]{250,}""", story)) and distinct_trigrams(story) > 0.92
    )


def tell(llm: LLM, topics: list[Topic]) -> list[tuple[Topic, str]]:
    stories = [(topic, "") for topic in topics]
    for start, tokens in PARTS.items():
        stories = [(topic, story + start.format(topic.told)) for topic, story in stories]
        params = SamplingParams(max_tokens=tokens, temperature=0.45, frequency_penalty=0.15)
        answers = llm.generate(
            [PROMPT.format(topic.told) + story for topic, story in stories], params
        )
        parts = [whole_sentences(answer.text) for answer in answers]
        stories = [
            (topic, story + part)
            for (topic, story), part in zip(stories, parts, strict=True)
            if part
        ]
    return [(topic, story) for topic, story in stories if is_fit(story)]


def write(path: Path, tokens: int, writer: str) -> None:
    at_once = 512 if torch.cuda.is_available() else 32
    llm, rng, done = LLM(writer, max_num_seqs=at_once, max_model_len=256), random.Random(), 0
    nouns = nouns_in(
        {word[1:] for word in llm.tokenizer.backend.get_vocab() if word.startswith("Ġ")}
    )
    while done < tokens:
        stories = tell(llm, [draw_topic(rng, nouns) for _ in range(at_once)])
        with path.open("a") as file:
            for topic, story in stories:
                print(
                    json.dumps(dict(hero=topic.hero, request=topic.request, story=story)), file=file
                )
                done += len(llm.tokenizer.encode(story))
        print(f"{done} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--tokens", type=int, default=5_000_000)
    parser.add_argument("--writer", default=WRITER, help="a folder or a Hugging Face id")
    write(**vars(parser.parse_args()))
