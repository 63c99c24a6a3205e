"""Appends model-generated stories to a JSON Lines file: python -m training.corpus stories.jsonl --tokens 3000000"""

import argparse
import json
import random
import re
from pathlib import Path

from minidsv4 import LLM, SamplingParams

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEROES = """cat dog bird fish frog bear fox rabbit mouse duck pig cow horse sheep lion tiger monkey elephant turtle
owl bee butterfly ant whale dolphin puppy kitten squirrel deer wolf dragon robot girl boy king queen princess
farmer baker sailor teacher doctor pirate wizard fairy giant"""
TRAITS = "little brave shy happy sad lonely kind clever sleepy hungry curious silly tiny friendly young old"
PLACES = "forest garden park village city castle river beach farm school mountain cave pond meadow island house"
THINGS = "ball kite hat book cake apple flower boat key box star song friend map shell blanket"
TOPICS = ["a {hero}", "a {trait} {hero}", "a {hero} in the {place}", "a {hero} and a {other}"]
TOPICS += ["a {trait} {hero} who finds a {thing}", "a {hero} who lost a {thing}", "a {trait} {hero} in the {place}"]
REQUESTS = ["Tell me a short story about {}.", "Write a story about {}.", "Can you tell me a story about {}?"]
REQUESTS += ["I want a bedtime story about {}.", "A story about {}, please.", "Tell me a story about {}"]

# The writer's prompt is not the request: it asks for the plain words that a small model can learn.
PROMPT = """<|im_start|>system
You tell very short, simple stories to small children, in short sentences and easy words, with a happy end.<|im_end|>
<|im_start|>user
Tell me a story of five sentences about {}.<|im_end|>
<|im_start|>assistant
"""
OPENINGS = ["Once upon a time, there was {}", "Once there was {}", "There was once {}"]


def draw_topic(rng: random.Random) -> str:
    hero, other = rng.sample(HEROES.split(), 2)
    trait, place, thing = (rng.choice(words.split()) for words in (TRAITS, PLACES, THINGS))
    topic = rng.choice(TOPICS).format(hero=hero, other=other, trait=trait, place=place, thing=thing)
    return re.sub(r"\ba (?=[aeiou])", "an ", topic)


def distinct_trigrams(text: str) -> float:
    words = text.lower().split()
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) / max(1, len(trigrams))


def finished(text: str) -> str | None:
    """The story up to its last whole sentence, unless it is too short, loops or has odd characters."""
    story = re.sub(r"\s+", " ", text)
    story = story[: max(story.rfind(mark + " ") for mark in ".!?") + 1] if story[-1] not in '.!?"' else story
    plain = re.fullmatch(r"""[A-Za-z ,.!?'"-]{200,}""", story)
    return story if plain and distinct_trigrams(story) > 0.9 else None


def write(path: Path, tokens: int) -> None:
    llm, rng, done = LLM(WRITER, max_num_seqs=96), random.Random(), 0
    params = SamplingParams(max_tokens=140, temperature=0.45)  # a filter would sort the vocabulary at every step
    while done < tokens:
        topics = [draw_topic(rng) for _ in range(96)]
        openings = [rng.choice(OPENINGS).format(topic) for topic in topics]
        prompts = [llm.tokenizer.encode(PROMPT.format(t) + o) for t, o in zip(topics, openings, strict=True)]
        with path.open("a") as file:
            for topic, opening, answer in zip(topics, openings, llm.generate(prompts, params), strict=True):
                if story := finished(opening + answer.text):
                    print(
                        json.dumps(dict(topic=topic, request=rng.choice(REQUESTS).format(topic), story=story)),
                        file=file,
                    )
                    done += len(answer.token_ids)
        print(f"{done} tokens", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--tokens", type=int, default=3_000_000)
    write(**vars(parser.parse_args()))
