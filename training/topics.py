"""What the stories are about, and how they are asked for."""

import random
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass

HEROES = """
cat dog bird fish frog bear fox rabbit mouse duck pig cow horse sheep lion tiger monkey elephant
turtle owl bee butterfly ant whale dolphin puppy kitten squirrel deer wolf dragon robot girl boy
king queen princess farmer baker sailor teacher doctor pirate wizard fairy giant penguin zebra
giraffe panda koala kangaroo hippo camel goat donkey chicken goose swan parrot eagle crow snail
spider ladybug beetle worm snake lizard crab octopus shark seal otter beaver badger hedgehog raccoon
hamster bat mole moose llama pony lamb bunny dinosaur unicorn mermaid monster ghost witch elf troll
alien astronaut knight prince cook painter singer dancer nurse pilot clown gardener fisherman
firefighter student scientist inventor baby grandma grandpa snowman doll train car truck bus plane
rocket tractor bicycle boat tree flower cloud star river mountain volcano lighthouse teapot pencil
clock balloon pumpkin carrot cookie computer piano drum
"""
TRAITS = """
little brave shy happy sad lonely kind clever sleepy hungry curious silly tiny friendly young old
big small grumpy lazy lost magic playful gentle wise funny red blue green yellow
"""
PLACES = """
forest garden park village city castle river valley jungle desert ocean mountains cave pond meadow
kitchen house snow rain sky library zoo woods lake
"""
THINGS = """
ball kite hat book cake apple flower boat key box star song friend map shell blanket treasure coin
egg toy
"""
WISHES = """
fly swim sing dance read paint cook run share play draw climb
"""
NAMES = """
Tom Lily Max Anna Ben Mia Sam Emma Leo Zoe Jack Lucy Finn Rose Oscar Ruby Hugo Nora Felix Ivy Kim
Omar Yuki
"""

# How a request names its topic. The story begins with "there was" and the same words.
TOPICS = [
    "a {hero}",
    "a {hero}",
    "a {trait} {hero}",
    "a {trait} {hero}",
    "a {hero} in the {place}",
    "a {hero} and a {other}",
    "a {trait} {hero} in the {place}",
    "a {hero} named {name}",
    "a {trait} {hero} who found a {thing}",
    "a {hero} who lost a {thing}",
    "a {hero} who wanted to {wish}",
]
# Topics that a story must begin with in other words than the request's.
REWORDED = {
    "the {hero}": "a {hero}",
    "{hero}s": "a {trait} {hero}",
    "{hero}": "a child who loved the {hero}",
    "a {hero} who learns to {wish}": "a {hero} who wanted to {wish}",
    "my {hero}": "a {trait} {hero}",
}
REQUESTS = [
    "Tell me a short story about {}.",
    "Write a story about {}.",
    "Can you tell me a story about {}?",
    "I want a bedtime story about {}.",
    "A story about {}, please.",
    "Tell me a story about {}",
    "Tell me a story about {}.",
    "tell me a story about {}",
    "Write a short story about {}.",
    "Now one on {}.",
    "Tell me about {}.",
    "Please make up a tale about {}!",
]
# Requests that name no topic.
OPEN_REQUESTS = [
    "Tell me a story.",
    "Hello!",
    "hi",
    "Another one, please.",
    "What can you do?",
    "Write a short story",
]


@dataclass(frozen=True)
class Topic:
    hero: str
    request: str
    subject: str  # the topic as the story names it


def is_held_out(hero: str) -> bool:
    return zlib.crc32(hero.encode()) % 16 == 0


def nouns_in(words: Collection[str]) -> list[str]:
    """Most words with a plural and no past tense are nouns.

    With so many heroes, the model learns to copy any word.
    """
    plain = (word for word in words if re.fullmatch("[a-z]{3,9}", word))
    return sorted(
        word for word in plain if f"{word}s" in words and f"{word.removesuffix('e')}ed" not in words
    )


def fill_in(pattern: str, words: dict[str, str]) -> str:
    return re.sub(r"\ba (?=[aeiou])", "an ", pattern.format(**words))


def draw_topic(rng: random.Random, nouns: list[str]) -> Topic:
    lists = dict(trait=TRAITS, place=PLACES, thing=THINGS, wish=WISHES, name=NAMES, other=HEROES)
    words = {
        slot: rng.choice([word for word in text.split() if not is_held_out(word)])
        for slot, text in lists.items()
    }
    is_open_request = rng.random() < 0.03
    has_rare_hero = rng.random() < 0.25 and not is_open_request
    words["hero"] = rng.choice(nouns if has_rare_hero else HEROES.split())
    pattern = rng.choice([*TOPICS, *TOPICS, *REWORDED])
    request = rng.choice(OPEN_REQUESTS if is_open_request else REQUESTS)
    return Topic(
        hero=words["hero"],
        request=request.format(fill_in(pattern, words)),
        subject=fill_in(REWORDED.get(pattern, pattern), words),
    )
