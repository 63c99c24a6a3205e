"""Engram: a lookup by the hashes of the n-grams that end at each token."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from minidsv4.configs.deepseek import DeepseekV41Config
from minidsv4.errors import StartupError
from minidsv4.kernels.dispatch import pinned
from minidsv4.kernels.formats import WINDOW, Packed
from minidsv4.kernels.linear import linear
from minidsv4.kernels.streams import add_gated
from minidsv4.kernels.vectors import read
from minidsv4.model.weights import Share, Weights


def classes_of_tokens(path: Path) -> list[int]:
    """Tokens that differ only in case, accents or white space share a class."""
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(
            f"Engram needs the tokenizer, but {path} cannot be read: {error}"
        ) from None
    steps = [
        normalizers.NFKC(),
        normalizers.NFD(),
        normalizers.StripAccents(),
        normalizers.Lowercase(),
    ]
    fold, strip = normalizers.Sequence(steps).normalize_str, normalizers.Strip().normalize_str
    texts = tokenizer.decode_batch(
        [[i] for i in range(tokenizer.get_vocab_size())], skip_special_tokens=False
    )

    def key(token: int, text: str) -> str:
        if "\ufffd" in text:
            return str(tokenizer.id_to_token(token))
        folded = re.sub(r"[ \t\r\n]+", " ", fold(text))
        return folded if folded == " " else strip(folded) or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(key(token, text), len(numbers)) for token, text in enumerate(texts)]


def token_classes(w: Weights, c: DeepseekV41Config) -> Tensor:
    """Each token's class. One more at the end is for token -1, which stands before the start."""
    count = c.engram_compressed_vocab_size
    if w.source.invented:
        classes = [token % count for token in range(c.vocab_size)]
    else:
        classes = classes_of_tokens(w.tokenizer / "tokenizer.json")
        if max(classes) + 1 != count:
            raise StartupError(
                f"the tokenizer gives Engram {max(classes) + 1} token classes, the config {count}"
            )
    padding = [classes[c.engram_pad_token_id]] * (max(0, c.vocab_size - len(classes)) + 1)
    return torch.tensor(classes + padding, device=w.source.device)


def multipliers(c: DeepseekV41Config, layer: int) -> list[int]:
    bound = (2**63 - 1) // c.engram_compressed_vocab_size // 2
    draws = np.random.default_rng(10007 * layer).integers(
        0, bound, c.engram_max_ngram_size, dtype=np.int64
    )
    return [2 * int(z) + 1 for z in draws]


def primes(c: DeepseekV41Config, layer: int) -> list[int]:
    """The size of each of the layer's columns: by n-gram size, then by head."""
    columns = (c.engram_max_ngram_size - 1) * c.engram_n_heads
    first = c.engram_layer_ids.index(layer) * columns
    candidates = itertools.count(max(c.engram_vocab_size, 2))
    every = (n for n in candidates if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(every, first, first + columns))


class Hashes:
    """From each row's token and those before it to the rows that it reads in the `own` columns of a layer's table."""

    def __init__(
        self, c: DeepseekV41Config, layer: int, classes: Tensor, own: slice = slice(None)
    ) -> None:
        sizes = primes(c, layer)[own]
        self.classes, self.rows, self.multipliers = (
            classes,
            sum(sizes),
            classes.new_tensor(multipliers(c, layer)),
        )
        self.gram = (
            torch.arange(c.engram_max_ngram_size - 1)
            .repeat_interleave(c.engram_n_heads)[own]
            .to(classes)
        )
        self.primes, self.offsets = (
            classes.new_tensor(sizes),
            classes.new_tensor([0, *itertools.accumulate(sizes[:-1])]),
        )

    def __call__(self, tokens: Tensor) -> Tensor:
        terms = (self.classes[tokens] * self.multipliers).unbind(1)
        hashes = torch.stack(list(itertools.accumulate(terms, torch.bitwise_xor))[1:], 1)
        return hashes[:, self.gram] % self.primes + self.offsets


class Engram:
    """Ranks divide the table's columns, so it exists once however many there are. A GPU can read it from the host."""

    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int, classes: Tensor) -> None:
        n, d, sizes = c.hc_mult, c.hidden_size, primes(c, layer)
        if sum(sizes) != c.engram_num_embeddings[c.engram_layer_ids.index(layer)]:
            raise StartupError(f"engram_num_embeddings of layer {layer} should be {sum(sizes)}")
        own = w.ranks.shard(len(sizes))
        self.eps, self.dtype, self.ranks = c.rms_norm_eps, w.dtype, w.ranks
        self.hashes = Hashes(c, layer, classes, slice(own.start, own.stop))
        height, width = self.hashes.rows, c.engram_head_dim
        if w.tables_on_host and classes.is_cuda:
            self.table = Packed(
                pinned(height, width), pinned(height, width // WINDOW.block), WINDOW
            )
        else:
            self.table = Packed.empty((height, width), WINDOW, w.dtype, classes.device)
        rows = Share(0, range(sum(sizes[: own.start]), sum(sizes[: own.stop])), sum(sizes))
        replace(w, share=rows).fill_rows(self.table, "embed", sum(sizes), width)
        self.wkv = w.divided(1).projection(len(sizes) * width, {"wkv": (n + 1) * d})
        self.weight = w.float32("q_weight", n, d, mean=1) * w.float32("k_weight", n, d, mean=1)

    def fetch(self, tokens: Tensor) -> Tensor:
        """Needs only the tokens, so it can run while earlier layers do."""
        return read(self.hashes(tokens), self.table, self.dtype).flatten(1)

    def __call__(self, X: Tensor, fetched: Tensor) -> Tensor:
        keys_and_value = self.ranks.all_reduce(linear(fetched, self.wkv))
        return add_gated(X, keys_and_value.view(len(X), -1, X.shape[2]), self.weight, self.eps)
