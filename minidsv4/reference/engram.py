"""Engram: embeddings of the n-grams that end at each token, found by hashing."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.errors import StartupError
from minidsv4.reference.checkpoint import Checkpoint
from minidsv4.reference.ops import Streams, rms


def classify_tokens(tokenizer: Tokenizer) -> list[int]:
    """Each token's class. Tokens that differ only in case, accents or white space share one."""
    fold = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )
    strip = normalizers.Strip()
    class_ids: dict[str, int] = {}
    token_classes = []
    for token_id in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text:
            # Pieces of characters all decode to U+FFFD, so their spelling tells them apart.
            key = str(tokenizer.id_to_token(token_id))
        else:
            key = re.sub(r"[ \t\r\n]+", " ", fold.normalize_str(text))
            if key != " ":
                key = strip.normalize_str(key) or text
        token_classes.append(class_ids.setdefault(key, len(class_ids)))
    return token_classes


def load_token_classes(folder: Path, config: DeepseekV41Config) -> Tensor:
    """int64 [vocab_size]. Ids that the tokenizer does not have count as padding."""
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(f"Engram needs {path}, which cannot be read: {error}") from None
    token_classes = classify_tokens(tokenizer)
    num_classes = len(set(token_classes))
    if num_classes != config.engram_compressed_vocab_size:
        raise StartupError(
            f"the tokenizer gives Engram {num_classes} token classes, "
            f"but engram_compressed_vocab_size is {config.engram_compressed_vocab_size}"
        )
    padding = [token_classes[config.engram_pad_token_id]] * (config.vocab_size - len(token_classes))
    return torch.tensor(token_classes + padding)


def primes_from(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


class NgramHasher:
    """A layer's table has one column for each n-gram size and head, each of a prime height."""

    def __init__(self, config: DeepseekV41Config, layer_id: int, token_classes: Tensor) -> None:
        self.config = config
        self.token_classes = token_classes

        # The bound keeps every product of a class and a multiplier within int64.
        bound = (2**63 - 1) // config.engram_compressed_vocab_size // 2
        rng = np.random.default_rng(10007 * layer_id)
        draws = rng.integers(0, bound, size=config.engram_max_ngram_size, dtype=np.int64)
        self.multipliers = (2 * draws + 1).tolist()

        # No two columns of the model have the same height.
        self.num_columns = (config.engram_max_ngram_size - 1) * config.engram_n_heads
        first = config.engram_layer_ids.index(layer_id) * self.num_columns
        all_primes = primes_from(config.engram_vocab_size)
        primes = list(itertools.islice(all_primes, first, first + self.num_columns))
        self.num_rows = sum(primes)
        self.primes = token_classes.new_tensor(primes)
        self.offsets = self.primes.cumsum(0) - self.primes

    def __call__(self, token_ids: Tensor) -> Tensor:
        """The table rows, int64 [..., tokens, columns], of whole sequences [..., tokens]."""
        config = self.config
        hashes = [self.token_classes[token_ids] * self.multipliers[0]]
        for multiplier in self.multipliers[1:]:
            # One more token back makes the n-gram one longer.
            token_ids = F.pad(token_ids, (1, 0), value=config.engram_pad_token_id)[..., :-1]
            hashes.append(hashes[-1] ^ (self.token_classes[token_ids] * multiplier))
        columns = torch.stack(hashes[1:], dim=-1).repeat_interleave(config.engram_n_heads, dim=-1)
        return self.offsets + columns % self.primes


def add_gated_value(streams: Streams, kv: Tensor, weight: Tensor, eps: float) -> Streams:
    """Adds Engram's value to each stream, as far as that stream resembles its key.

    `kv` [tokens, (hc_mult + 1) · hidden] has a key for each stream and then the value.
    `weight` [hc_mult, hidden] is the product of `q_weight` and `k_weight`.
    """
    hc_mult, hidden_size = weight.shape
    keys, value = kv.unflatten(-1, (hc_mult + 1, hidden_size)).split([hc_mult, 1], dim=-2)
    similarity = (streams.values * weight * keys).sum(-1, keepdim=True)
    similarity = similarity / (rms(streams.values, eps) * rms(keys, eps) * hidden_size**0.5)
    root = similarity.abs().clamp(min=1e-6).sqrt()
    gate = torch.where(similarity < 0, -root, root).sigmoid()
    return replace(streams, values=streams.values + gate * value)


class Engram:
    def __init__(
        self, weights: Checkpoint, config: DeepseekV41Config, layer_id: int, token_classes: Tensor
    ) -> None:
        self.eps = config.rms_norm_eps
        self.hasher = NgramHasher(config, layer_id, token_classes)
        self.embed = weights.matrix("embed", self.hasher.num_rows, config.engram_head_dim)
        kv_dim = (config.hc_mult + 1) * config.hidden_size
        self.wkv = weights.matrix("wkv", kv_dim, self.hasher.num_columns * config.engram_head_dim)
        self.q_weight = weights.tensor("q_weight", config.hc_mult, config.hidden_size)
        self.k_weight = weights.tensor("k_weight", config.hc_mult, config.hidden_size)

    def __call__(self, streams: Streams, token_ids: Tensor, positions: Tensor) -> Streams:
        """`token_ids` is the whole sequence, even where `streams` has only the last `positions`."""
        rows = self.hasher(token_ids)[positions]
        kv = F.linear(self.embed[rows].flatten(1), self.wkv)
        return add_gated_value(streams, kv, self.q_weight * self.k_weight, self.eps)
