"""The tokenizer, and stories as chats."""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import deepseek_recipe as recipe
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from training.config import EOS, PAD, SPECIAL_TOKENS
from training.topics import is_held_out

Story = dict[str, str]  # hero, request and story
OPENING = 24  # tokens
GRIM = re.compile(
    r"\b(dead|died|kill|murder|wars?\b|gun|bomb|terror|blood|naked|drug|slave)"
)  # these are left out
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You tell stories to children.",
    "Answer in a few short sentences.",
]


class Chat(NamedTuple):
    tokens: list[int]
    prompt_length: int


def read_stories(path: Path) -> tuple[list[Story], list[Story]]:
    """Those to train on, and those held out. No hero is in both."""
    parts: tuple[list[Story], list[Story]] = [], []
    for story in map(json.loads, path.read_text().splitlines()):
        if not GRIM.search(story["story"]):
            parts[is_held_out(story["hero"])].append(story)
    return parts


def renamed(stories: list[Story]) -> list[Story]:
    """Openings with any word of the corpus for the hero. True heroes can be learnt by heart; these must be copied."""
    words = {word for story in stories for word in re.findall(r"\b[a-z]{3,10}\b", story["story"])}
    names, copies = sorted(word for word in words if not is_held_out(word)), []
    for story in stories * 2:
        before, hero, after = story["request"].rpartition(f" {story['hero']}")
        if hero and hero in (opening := story["story"][: 8 * OPENING]):
            name = f" {random.choice(names)}"
            copies.append(dict(request=before + name + after, story=opening.replace(hero, name)))
    return copies


def train_tokenizer(stories: list[Story], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        (story[part] for story in stories for part in ("request", "story")), trainer
    )
    return tokenizer


def as_chats(stories: list[Story], tokenizer: Tokenizer, turns: int = 1) -> list[Chat]:
    """All turns but the last are the prompt. Half have thinking on, as requests do by default, and end it at once."""
    encoding, texts = recipe.DeepseekV41Encoding(), []
    for index in range(len(stories) // turns):
        told, thinks = stories[index * turns : (index + 1) * turns], index % 2 == 0
        said = [("system", SYSTEM_PROMPTS[index % 3])] if index % 7 == 0 else []
        said += [
            part
            for story in told
            for part in (("user", story["request"]), ("assistant", story["story"]))
        ]
        messages = [{"role": role, "content": text} for role, text in said[:-1]]
        effort = ["high", "low", "high", "max"][index // 2 % 4] if thinks else "none"
        body = {"model": "DeepSeek-V4.1-Flash", "messages": messages, "reasoning_effort": effort}
        conversation = (
            recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions()).conversation
        )
        texts += [
            encoding.render_conversation(conversation).prompt,
            "</think>" * thinks + said[-1][1],
        ]
    ids = [text.ids for text in tokenizer.encode_batch_fast(texts)]
    return [
        Chat([*prompt, *answer, EOS], len(prompt))
        for prompt, answer in zip(ids[::2], ids[1::2], strict=True)
    ]


def batch_of(chats: list[Chat], device: str) -> tuple[Tensor, Tensor]:
    """Tokens, padded to a length that every ratio and block divides, and the prompts' lengths."""
    width = -(-max(len(chat.tokens) for chat in chats) // 8) * 8
    tokens = [chat.tokens + [PAD] * (width - len(chat.tokens)) for chat in chats]
    return torch.tensor(tokens, device=device), torch.tensor(
        [chat.prompt_length for chat in chats], device=device
    )


class Batches:
    """Random chats of about the same length, so that little is padding. Most have one turn."""

    def __init__(self, stories: list[Story], tokenizer: Tokenizer, size: int, device: str) -> None:
        self.device = device
        openings = [
            Chat(tokens[: end + OPENING], end)
            for tokens, end in as_chats(renamed(stories), tokenizer)
        ]
        kinds = [(as_chats(stories, tokenizer, turns), -(-size // turns)) for turns in (1, 2, 4)]
        self.kinds = [
            (sorted(chats, key=lambda chat: len(chat.tokens)), count)
            for chats, count in [*kinds, (openings, 3 * size)]
        ]

    def draw(self, openings: bool) -> tuple[Tensor, Tensor]:
        [(chats, count)], quarter = (
            random.choices(self.kinds, [8, 2, 1, 6 * openings]),
            random.randrange(4),
        )
        alike = chats[quarter * len(chats) // 4 : (quarter + 1) * len(chats) // 4]
        return batch_of(random.choices(alike, k=count), self.device)
