"""Llama, and the stack that gpt-oss shares with it. The cut is the last layer, so replay is always exact."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Context
from minidsv4.batch import Batch
from minidsv4.configs.llama import GroupedQueryConfig
from minidsv4.configs.options import ReplayMode
from minidsv4.kernels.linear import Gating, dense, swiglu
from minidsv4.kernels.vectors import Norm, Terms, add_up, normalize, write_heads
from minidsv4.mem_cache.pools import GroupedQueryKVPool, PoolLayout
from minidsv4.model.base import Hidden, Model
from minidsv4.model.rotary import frequencies, magnitude
from minidsv4.model.vocabulary import Vocabulary
from minidsv4.model.weights import Weights, joined


class Attention:
    def __init__(
        self, w: Weights, c: GroupedQueryConfig, layer: int, backend: AttentionBackend, sinks: bool
    ) -> None:
        d, D, heads = c.hidden_size, c.head_dim, w.divided(0)
        q, kv = c.num_attention_heads * D, c.num_key_value_heads * D
        self.layer, self.backend, self.ranks, self.window = layer, backend, w.ranks, c.window(layer)
        outputs, turned = {"q_proj": q, "k_proj": kv, "v_proj": kv}, (q + kv) // w.ranks.world_size
        self.qkv, self.out = heads.dense(d, outputs), w.divided(1).dense(q, {"o_proj": d})
        self.qkv_bias = self.out_bias = None
        if c.attention_bias:
            self.qkv_bias = joined(
                [heads.float32(f"{name}.bias", size) for name, size in outputs.items()]
            ).to(w.dtype)
            self.out_bias = w.float32("o_proj.bias", d).to(w.dtype) * (w.ranks.rank == 0)
        for x in (self.qkv, self.qkv_bias):
            if (
                x is not None
            ):  # the checkpoint pairs channel i with i + D/2, and the kernels pair neighbours
                x[:turned] = x[:turned].unflatten(0, (-1, 2, D // 2)).transpose(1, 2).flatten(0, 2)
        self.sinks = heads.float32("sinks", c.num_attention_heads) if sinks else None
        self.rotation = frequencies(D, c.rope_theta, c.yarn).to(w.source.device), magnitude(c.yarn)

    def write_kv(self, x: Tensor, batch: Batch, pool: GroupedQueryKVPool) -> Tensor:
        """Gives the queries."""
        cache, slots = (
            pool.layers[self.layer],
            batch.window_slot if self.window else batch.full_slot,
        )
        qkv = dense(x, self.qkv, self.qkv_bias).view(len(x), -1, cache.shape[3])
        write_heads(qkv, batch.position, *self.rotation, cache, slots)
        return qkv[:, : -2 * cache.shape[2]]

    def __call__(self, q: Tensor, batch: Batch, pool: GroupedQueryKVPool) -> Tensor:
        pages = pool.translator.pages(pool.spaces[self.layer], batch.request)
        context = Context(
            pool.layers[self.layer], pages, batch.position, batch.longest, self.window
        )
        return self.ranks.all_reduce(
            dense(self.backend.grouped(q, context, self.sinks).flatten(1), self.out, self.out_bias)
        )


class FeedForward:
    def __init__(self, w: Weights, c: GroupedQueryConfig) -> None:
        d, inner, self.ranks = c.hidden_size, c.intermediate_size, w.ranks
        self.gate_up = w.divided(0).dense(
            d, {"gate_proj": inner, "up_proj": inner}, interleaved=True
        )
        self.down = w.divided(1).dense(inner, {"down_proj": d})

    def __call__(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, None]:
        return self.ranks.all_reduce(
            dense(swiglu(dense(x, self.gate_up), Gating()), self.down)
        ), None


class Layer:
    def __init__(
        self, w: Weights, d: int, attn: Attention, ffn: Callable[..., Any], ffn_width: int
    ) -> None:
        self.attn, self.ffn, self.ffn_width = attn, ffn, ffn_width
        self.attn_norm, self.ffn_norm = (
            w.norm("input_layernorm", d),
            w.norm("post_attention_layernorm", d),
        )

    def __call__(
        self, x: Tensor, q: Tensor, next_norm: Norm, batch: Batch, pool: GroupedQueryKVPool
    ) -> Hidden:
        """What follows the KV write. Gives x, and the next layer's input."""
        x, h = add_up(x, Terms(self.attn(q, batch, pool)[:, None]), self.ffn_norm, self.ffn_width)
        y, terms = self.ffn(h, batch.tokens[:, 0])
        return add_up(x, terms or Terms(y[:, None]), next_norm)


class Llama(Model[GroupedQueryKVPool]):
    unused_tensors = r".*\.rotary_emb\.inv_freq|lm_head\.weight"

    def __init__(self, w: Weights, c: GroupedQueryConfig, backend: AttentionBackend) -> None:
        self.config, self.ranks, self.vocabulary = (
            c,
            w.ranks,
            Vocabulary(w, c, "model.embed_tokens", "lm_head"),
        )
        self.layers = [
            self.layer(w / f"model.layers.{i}", i, backend) for i in range(c.num_hidden_layers)
        ]
        self.norm = w.norm("model.norm", c.hidden_size)

    def layer(self, w: Weights, index: int, backend: AttentionBackend) -> Layer:
        c = self.config
        attn = Attention(w / "self_attn", c, index, backend, sinks=False)
        return Layer(w, c.hidden_size, attn, FeedForward(w / "mlp", c), c.hidden_size)

    def create_pool(self, layout: PoolLayout, draft_layers: int) -> GroupedQueryKVPool:
        windows, heads = (
            [layer.attn.window for layer in self.layers],
            self.config.num_key_value_heads,
        )
        return GroupedQueryKVPool(
            layout, windows, heads // self.ranks.world_size, self.config.head_dim
        )

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        return 0 if mode == "off" else prompt_length - 1

    def front(self, batch: Batch, pool: GroupedQueryKVPool) -> Hidden:
        x = self.vocabulary.embedded(batch.tokens[:, 0])
        h = normalize(x, self.layers[0].attn_norm)
        for layer, following in itertools.pairwise(self.layers):
            x, h = layer(x, layer.attn.write_kv(h, batch, pool), following.attn_norm, batch, pool)
        return x, self.layers[-1].attn.write_kv(h, batch, pool)

    def back(self, hidden: Hidden, batch: Batch, pool: GroupedQueryKVPool) -> Hidden:
        x, q = hidden
        return self.layers[-1](x, q, self.norm, batch, pool)[1:]
