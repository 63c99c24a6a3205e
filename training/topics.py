"""What the stories are about, and how they are asked for."""

import random
import re
import zlib
from collections.abc import Collection
from typing import NamedTuple

HEROES = """cat dog bird fish frog bear fox rabbit mouse duck pig cow horse sheep lion tiger monkey elephant turtle owl
bee butterfly ant whale dolphin puppy kitten squirrel deer wolf dragon robot girl boy king queen princess farmer baker
sailor teacher doctor pirate wizard fairy giant penguin zebra giraffe panda koala kangaroo hippo camel goat donkey
chicken goose swan parrot eagle crow snail spider ladybug beetle worm snake lizard crab octopus shark seal otter beaver
badger hedgehog raccoon hamster bat mole moose llama pony lamb bunny dinosaur unicorn mermaid monster ghost witch elf
troll alien astronaut knight prince cook painter singer dancer nurse pilot clown gardener fisherman firefighter student
scientist inventor baby grandma grandpa snowman doll train car truck bus plane rocket tractor bicycle boat tree flower
cloud star river mountain volcano lighthouse teapot pencil clock balloon pumpkin carrot cookie computer piano drum"""
TRAITS = """little brave shy happy sad lonely kind clever sleepy hungry curious silly tiny friendly young old big small
grumpy lazy lost magic playful gentle wise funny red blue green yellow"""
PLACES = """forest garden park village city castle river valley jungle desert ocean mountains cave pond meadow kitchen
house snow rain sky library zoo woods lake"""
THINGS = "ball kite hat book cake apple flower boat key box star song friend map shell blanket treasure coin egg toy"
WISHES = "fly swim sing dance read paint cook run share play draw climb"
NAMES = "Tom Lily Max Anna Ben Mia Sam Emma Leo Zoe Jack Lucy Finn Rose Oscar Ruby Hugo Nora Felix Ivy Kim Omar Yuki"

# How a request names a topic, and what "there was" at the story's start.
TOPICS = ["a {hero}", "a {hero}", "a {trait} {hero}", "a {trait} {hero}", "a {hero} in the {place}"]
TOPICS += ["a {hero} and a {other}", "a {trait} {hero} in the {place}", "a {hero} named {name}"]
TOPICS += [
    "a {trait} {hero} who found a {thing}",
    "a {hero} who lost a {thing}",
    "a {hero} who wanted to {wish}",
]
REWORDED = {
    "the {hero}": "a {hero}",
    "{hero}s": "a {trait} {hero}",
    "{hero}": "a child who loved the {hero}",
}
REWORDED |= {
    "a {hero} who learns to {wish}": "a {hero} who wanted to {wish}",
    "my {hero}": "a {trait} {hero}",
}
REQUESTS = [
    "Tell me a short story about {}.",
    "Write a story about {}.",
    "Can you tell me a story about {}?",
]
REQUESTS += [
    "I want a bedtime story about {}.",
    "A story about {}, please.",
    "Tell me a story about {}",
]
REQUESTS += [
    "Tell me a story about {}.",
    "tell me a story about {}",
    "Write a short story about {}.",
    "Now one on {}.",
]
REQUESTS += ["Tell me about {}.", "Please make up a tale about {}!"]
OPEN_REQUESTS = [
    "Tell me a story.",
    "Hello!",
    "hi",
    "Another one, please.",
    "What can you do?",
    "Write a short story",
]


class Topic(NamedTuple):
    hero: str
    request: str
    told: str  # as the story names it


def is_held_out(hero: str) -> bool:
    return zlib.crc32(hero.encode()) % 16 == 0


def nouns_in(words: Collection[str]) -> list[str]:
    """Most words with a plural and no past tense are nouns. So many of them teach the model to copy any word."""
    plain = (word for word in words if re.fullmatch("[a-z]{3,9}", word))
    return sorted(
        word for word in plain if f"{word}s" in words and f"{word.removesuffix('e')}ed" not in words
    )


def draw_topic(rng: random.Random, nouns: list[str]) -> Topic:
    lists = dict(trait=TRAITS, place=PLACES, thing=THINGS, wish=WISHES, name=NAMES, other=HEROES)
    words = {
        key: rng.choice([w for w in text.split() if not is_held_out(w)])
        for key, text in lists.items()
    }
    open_request = rng.random() < 0.03
    hero = rng.choice(nouns if rng.random() < 0.25 and not open_request else HEROES.split())
    pattern = rng.choice([*TOPICS, *TOPICS, *REWORDED])
    asked, told = (
        re.sub(r"\ba (?=[aeiou])", "an ", text.format(hero=hero, **words))
        for text in (pattern, REWORDED.get(pattern, pattern))
    )
    return Topic(hero, rng.choice(OPEN_REQUESTS if open_request else REQUESTS).format(asked), told)
