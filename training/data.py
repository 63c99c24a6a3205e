"""The tokenizer, and stories as batches of chats."""

import json
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path

import deepseek_recipe as recipe
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from training.config import EOS, PAD, SPECIAL_TOKENS
from training.topics import is_held_out

OPENING_TOKENS = 24
PAD_MULTIPLE = 8  # Every compression ratio divides this.
# Stories with one of these words are left out.
GRIM_WORDS = re.compile(r"\b(dead|died|kill|murder|wars?\b|gun|bomb|terror|blood|naked|drug|slave)")
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You tell stories to children.",
    "Answer in a few short sentences.",
]
REASONING_EFFORTS = ["high", "low", "high", "max"]


@dataclass(frozen=True)
class Story:
    """One line of the corpus."""

    hero: str
    request: str
    story: str


@dataclass(frozen=True)
class Chat:
    token_ids: list[int]
    prompt_length: int

    @property
    def prompt(self) -> list[int]:
        return self.token_ids[: self.prompt_length]


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [batch, tokens], padded at the end
    prompt_lengths: Tensor  # [batch]


def read_stories(path: Path) -> tuple[list[Story], list[Story]]:
    """Those to train on, and those held out. No hero is in both."""
    stories = [Story(**json.loads(line)) for line in path.read_text().splitlines()]
    stories = [story for story in stories if not GRIM_WORDS.search(story.story)]
    return (
        [story for story in stories if not is_held_out(story.hero)],
        [story for story in stories if is_held_out(story.hero)],
    )


def openings_with_random_heroes(stories: list[Story]) -> list[Story]:
    """The true heroes can be learnt by heart. These, any word of the corpus, must be copied."""
    words = {word for story in stories for word in re.findall(r"\b[a-z]{3,10}\b", story.story)}
    heroes = sorted(word for word in words if not is_held_out(word))
    openings = []
    for story in stories * 2:
        before, old_hero, after = story.request.rpartition(f" {story.hero}")
        opening = story.story[: 8 * OPENING_TOKENS]  # Tokens are shorter than 8 characters.
        if old_hero and old_hero in opening:
            hero = random.choice(heroes)
            request = f"{before} {hero}{after}"
            openings.append(Story(hero, request, opening.replace(old_hero, f" {hero}")))
    return openings


def train_tokenizer(stories: list[Story], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (text for story in stories for text in (story.request, story.story))
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def as_chats(stories: list[Story], tokenizer: Tokenizer, turns: int = 1) -> list[Chat]:
    """The last story of a chat is its answer, and all before that is the prompt.

    Half of the chats have thinking on, as requests do by default, and end it at once.
    """
    encoding = recipe.DeepseekV41Encoding()
    prompts, answers = [], []
    for index in range(len(stories) // turns):
        messages = []
        if index % 7 == 0:
            messages.append({"role": "system", "content": SYSTEM_PROMPTS[index % 3]})
        for story in stories[index * turns : (index + 1) * turns]:
            messages.append({"role": "user", "content": story.request})
            messages.append({"role": "assistant", "content": story.story})
        answer = messages.pop()["content"]

        effort = "none"
        if index % 2 == 0:
            effort = REASONING_EFFORTS[index // 2 % len(REASONING_EFFORTS)]
            answer = "</think>" + answer
        body = {"model": "DeepSeek-V4.1-Flash", "messages": messages, "reasoning_effort": effort}
        request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
        prompts.append(encoding.render_conversation(request.conversation).prompt)
        answers.append(answer)

    encoded_prompts = tokenizer.encode_batch_fast(prompts)
    encoded_answers = tokenizer.encode_batch_fast(answers)
    return [
        Chat([*prompt.ids, *answer.ids, EOS], len(prompt.ids))
        for prompt, answer in zip(encoded_prompts, encoded_answers, strict=True)
    ]


def collate(chats: list[Chat], device: str) -> Batch:
    max_length = max(len(chat.token_ids) for chat in chats)
    padded_length = math.ceil(max_length / PAD_MULTIPLE) * PAD_MULTIPLE
    token_ids = [chat.token_ids + [PAD] * (padded_length - len(chat.token_ids)) for chat in chats]
    return Batch(
        token_ids=torch.tensor(token_ids, device=device),
        prompt_lengths=torch.tensor([chat.prompt_length for chat in chats], device=device),
    )


class ChatPool:
    """Chats of one kind. `weight` is how often a batch comes from them, relative to other pools."""

    def __init__(self, chats: list[Chat], batch_size: int, weight: int) -> None:
        self.chats = sorted(chats, key=lambda chat: len(chat.token_ids))
        self.batch_size = batch_size
        self.weight = weight

    def draw(self) -> list[Chat]:
        """The chats come from one quartile of lengths, so that little is padding."""
        quartile = random.randrange(4)
        start = quartile * len(self.chats) // 4
        end = (quartile + 1) * len(self.chats) // 4
        return random.choices(self.chats[start:end], k=self.batch_size)


class BatchSampler:
    """Random batches, each from one pool. Longer chats come in smaller batches."""

    def __init__(
        self, stories: list[Story], tokenizer: Tokenizer, batch_size: int, device: str
    ) -> None:
        self.device = device
        self.story_pools = [
            ChatPool(as_chats(stories, tokenizer, turns), math.ceil(batch_size / turns), weight)
            for turns, weight in [(1, 8), (2, 2), (4, 1)]
        ]
        openings = [
            Chat(chat.token_ids[: chat.prompt_length + OPENING_TOKENS], chat.prompt_length)
            for chat in as_chats(openings_with_random_heroes(stories), tokenizer)
        ]
        self.opening_pool = ChatPool(openings, 3 * batch_size, weight=6)

    def draw(self, openings: bool) -> Batch:
        pools = [*self.story_pools, self.opening_pool] if openings else self.story_pools
        (pool,) = random.choices(pools, weights=[pool.weight for pool in pools])
        return collate(pool.draw(), self.device)
