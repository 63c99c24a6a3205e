"""The way in and the way out. Each rank holds the rows of its share of the tokens."""

import torch.nn.functional as F
from torch import Tensor

from minidsv4.configs.model import ModelConfig
from minidsv4.kernels.linear import linear_float32
from minidsv4.model.weights import Weights


class Vocabulary:
    def __init__(self, w: Weights, c: ModelConfig, embed: str, head: str) -> None:
        self.size, self.ranks, w = c.vocab_size, w.ranks, w.divided(0)
        self.embed = w.embedding(embed, self.size, c.hidden_size)
        self.head = (
            self.embed if c.tie_word_embeddings else w.dense(c.hidden_size, {head: self.size})
        )

    def embedded(self, tokens: Tensor) -> Tensor:
        if len(self.embed) == self.size:
            return F.embedding(tokens, self.embed)
        x = F.embedding(tokens % len(self.embed), self.embed)
        return self.ranks.all_reduce(
            x.masked_fill_(tokens[:, None] // len(self.embed) != self.ranks.rank, 0)
        )

    def logits(self, x: Tensor) -> Tensor:
        return self.ranks.all_gather_columns(linear_float32(x, self.head))
