"""The tokenizer, and stories as chats."""

import json
import random
import zlib
from pathlib import Path
from typing import NamedTuple

import deepseek_recipe as recipe
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from training.config import EOS, PAD, SPECIAL_TOKENS

Story = dict[str, str]  # topic, request and story


class Chat(NamedTuple):
    tokens: list[int]
    prompt_length: int


def read_stories(path: Path) -> tuple[list[Story], list[Story]]:
    """Those to train on, and those held out. No topic is in both."""
    parts: tuple[list[Story], list[Story]] = [], []
    for story in map(json.loads, path.read_text().splitlines()):
        parts[zlib.crc32(story["topic"].encode()) % 20 == 0].append(story)
    return parts


def train_tokenizer(stories: list[Story], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((story[part] for story in stories for part in ("request", "story")), trainer)
    return tokenizer


def as_chats(stories: list[Story], tokenizer: Tokenizer) -> list[Chat]:
    """Every other one has thinking on, which is a request's default, and ends its reasoning at once."""
    encoding, chats = recipe.DeepseekV41Encoding().with_tokenizer(recipe.Tokenizer.from_str(tokenizer.to_str())), []
    for index, story in enumerate(stories):
        body = {"model": "DeepSeek-V4.1-Flash", "messages": [{"role": "user", "content": story["request"]}]}
        options = recipe.ConversionOptions(default_thinking_mode=(thinks := index % 2 == 0))
        prompt = list(encoding.encode(recipe.ChatCompletionRequest(body).convert(options).conversation))
        chats.append(Chat([*prompt, *tokenizer.encode("</think>" * thinks + story["story"]).ids, EOS], len(prompt)))
    return chats


def batch_of(chats: list[Chat], device: str) -> tuple[Tensor, Tensor]:
    """Tokens, padded to a length that every ratio and block divides, and the prompts' lengths."""
    width = -(-max(len(chat.tokens) for chat in chats) // 8) * 8
    tokens = [chat.tokens + [PAD] * (width - len(chat.tokens)) for chat in chats]
    return torch.tensor(tokens, device=device), torch.tensor([chat.prompt_length for chat in chats], device=device)


def draw(chats: list[Chat], count: int, device: str) -> tuple[Tensor, Tensor]:
    return batch_of(random.choices(chats, k=count), device)
