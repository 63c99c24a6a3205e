"""Appends model-generated stories to a JSON Lines file.

python -m training.corpus stories.jsonl --tokens 5000000
"""

import argparse
import itertools
import json
import random
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer

from minidsv4 import LLM, SamplingParams
from minidsv4.configs.hub import SMALL_FILES, locate
from training.topics import Topic, draw_topic, is_held_out, nouns_in

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The writer's prompt is not the request: it asks for the plain words that a small model can learn.
PROMPT = (
    "<|im_start|>system\n"
    "You tell very short, simple stories to small children, "
    "in short sentences and easy words, with a happy end.<|im_end|>\n"
    "<|im_start|>user\n"
    "Tell me a story of five sentences about {}.<|im_end|>\n"
    "<|im_start|>assistant\n"
)
# Left alone, the writer goes in circles and never ends. So it is given the first words of each
# part of the story, and cut off after so many tokens.
PARTS = {"Once upon a time, there was {}": 40, " One day,": 70, " In the end,": 40}


def distinct_trigrams(text: str) -> float:
    """The share of the text's word trigrams that repeat no earlier one."""
    words = text.lower().split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) / max(1, len(trigrams))


def whole_sentences(text: str) -> str:
    """The text up to the last sentence that ends outside quotation marks."""
    marks = re.finditer(r'(?<!Mr)(?<!Mrs)(?<!Dr)[.!?]"?(?=\s|$)', text)
    ends = [mark.end() for mark in marks if text.count('"', 0, mark.end()) % 2 == 0]
    return re.sub(r"\s+", " ", text[: max(ends, default=0)])


def is_usable(story: str) -> bool:
    """A story must be long enough, in plain characters, and without loops."""
    is_long_and_plain = re.fullmatch(r"""[A-Za-z ,.!?'"-]{250,}""", story) is not None
    return is_long_and_plain and distinct_trigrams(story) > 0.92


def generate_stories(llm: LLM, topics: list[Topic]) -> list[tuple[Topic, str]]:
    stories = [(topic, "") for topic in topics]
    for first_words, max_tokens in PARTS.items():
        stories = [(topic, story + first_words.format(topic.subject)) for topic, story in stories]
        prompts = [PROMPT.format(topic.subject) + story for topic, story in stories]
        params = SamplingParams(max_tokens=max_tokens, temperature=0.45, frequency_penalty=0.15)
        parts = [whole_sentences(answer.text) for answer in llm.generate(prompts, params)]
        stories = [
            (topic, story + part)
            for (topic, story), part in zip(stories, parts, strict=True)
            if part
        ]
    return [(topic, story) for topic, story in stories if is_usable(story)]


def write(path: Path, tokens: int, writer: str, only_held_out: bool) -> None:
    batch_size = 512 if torch.cuda.is_available() else 32
    llm = LLM(writer, max_num_seqs=batch_size, max_model_len=256)
    tokenizer = Tokenizer.from_file(str(locate(writer, SMALL_FILES) / "tokenizer.json"))
    # In a byte-level vocabulary, "Ġ" is the space before a word.
    nouns = nouns_in({token[1:] for token in tokenizer.get_vocab() if token.startswith("Ġ")})
    rng = random.Random()
    topics = (draw_topic(rng, nouns) for _ in itertools.count())
    if only_held_out:
        topics = (topic for topic in topics if is_held_out(topic.hero))
    num_written = 0
    while num_written < tokens:
        stories = generate_stories(llm, list(itertools.islice(topics, batch_size)))
        with path.open("a") as file:
            for topic, story in stories:
                record = {"hero": topic.hero, "request": topic.request, "story": story}
                print(json.dumps(record), file=file)
                num_written += len(tokenizer.encode(story, add_special_tokens=False))
        print(f"{num_written} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--tokens", type=int, default=5_000_000)
    parser.add_argument("--writer", default=WRITER, help="a folder or a Hugging Face id")
    parser.add_argument("--only-held-out", action="store_true", help="enough to measure a model")
    write(**vars(parser.parse_args()))
