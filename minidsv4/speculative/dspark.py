"""The drafter: a few more layers that propose a block of tokens at once, from the model's taps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.kernels.linear import linear, linear_float32
from minidsv4.kernels.sampling import choose
from minidsv4.kernels.vectors import normalize
from minidsv4.mem_cache.pools import DeepseekKVPool
from minidsv4.model.base import Hidden
from minidsv4.model.deepseek_v41 import DeepseekV41, Selection


class Draft(NamedTuple):
    tokens: Tensor  # [requests, block]
    confidence: Tensor  # [requests, block] the logit of acceptance, if all before it are accepted
    logits: list[Tensor]  # for each place in the block, [requests, vocabulary]


class DSpark:
    def __init__(self, model: DeepseekV41) -> None:
        w, c = model.weights, model.config
        d, rank = c.hidden_size, c.dspark_markov_rank
        self.model, self.block, self.noise_token = (
            model,
            c.dspark_block_size,
            c.dspark_noise_token_id,
        )
        drafting = range(c.num_nextn_predict_layers)
        self.layers = [model.layer(w / f"mtp.{i}", c.num_hidden_layers + i) for i in drafting]
        first, last = w / "mtp.0", w / f"mtp.{len(self.layers) - 1}"
        self.main_proj = first.projection(d * len(c.dspark_target_layer_ids), {"main_proj": d})
        self.main_norm, self.norm = first.norm("main_norm", d), last.norm("norm", d)
        self.entrances = [layer.entrance for layer in self.layers] + [model.exit(last, None)]
        self.markov_embed = last.embedding("markov_head.embed", c.vocab_size, rank)
        self.markov_head = last.dense(rank, {"markov_head.head": c.vocab_size})
        self.confidence_head = last.dense(d + rank, {"confidence_head.proj": 1})

    def write_context(self, taps: Hidden, batch: Batch, pool: DeepseekKVPool) -> None:
        """For the rows that went through the model's `back`: the replay batch, if the step uses one."""
        z = normalize(linear(torch.cat(taps, 1), self.main_proj), self.main_norm)
        for layer in self.layers:
            layer.attn.write_kv(z, batch, pool)

    def __call__(
        self, batch: Batch, pool: DeepseekKVPool, temperature: Tensor, key: Tensor
    ) -> Draft:
        """`batch` has a block of rows for each request. Their window entries lie where context will replace them."""
        tokens, positions = (
            batch.tokens.view(-1, self.block),
            batch.position.view(-1, self.block) + 1,
        )
        block = F.pad(tokens[:, :1], (0, self.block - 1), value=self.noise_token).flatten()
        X, h, _ = self.model.start(block, self.entrances[0])
        for layer, following in zip(self.layers, self.entrances[1:], strict=True):
            X, h, *_ = layer(X, h, Selection(), following, batch, pool)
        parallel = self.model.logits(normalize(h, self.norm)).unflatten(0, tokens.shape)
        chain, embedded, logits = [tokens[:, 0]], [], []
        for k in range(self.block):
            embedded.append(F.embedding(chain[k], self.markov_embed))
            logits.append(parallel[:, k] + linear_float32(embedded[k], self.markov_head))
            chain.append(choose(logits[k], temperature, key, positions[:, k]))
        features = torch.cat([h, torch.stack(embedded, 1).flatten(0, 1)], 1)
        return Draft(
            torch.stack(chain[1:], 1),
            linear_float32(features, self.confidence_head).view(tokens.shape),
            logits,
        )
