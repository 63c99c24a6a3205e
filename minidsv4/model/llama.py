"""Llama. Every layer keeps its whole context, so the cut is the last layer and replay is always exact."""

import math

import torch.nn.functional as F
from torch import Tensor

from minidsv4.attention.base import AttentionBackend
from minidsv4.batch import Batch
from minidsv4.configs.model import LlamaConfig
from minidsv4.configs.options import ReplayMode
from minidsv4.kernels.linear import dense, swiglu
from minidsv4.kernels.vectors import normalize, rotate
from minidsv4.mem_cache.pools import GroupedQueryKVPool, PoolLayout
from minidsv4.mem_cache.translator import Space
from minidsv4.model.base import Hidden, Model
from minidsv4.model.rotary import frequencies
from minidsv4.model.weights import Weights


class Layer:
    def __init__(self, w: Weights, c: LlamaConfig, index: int, backend: AttentionBackend) -> None:
        d, D, inner = c.hidden_size, c.head_dim, c.intermediate_size
        self.index, self.backend, self.heads = index, backend, c.num_attention_heads
        q, kv = self.heads * D, c.num_key_value_heads * D
        self.attn_norm, self.mlp_norm = w.norm("input_layernorm", d), w.norm("post_attention_layernorm", d)
        self.qkv = (w / "self_attn").dense(d, {"q_proj": q, "k_proj": kv, "v_proj": kv})
        # The checkpoint pairs channel i with i + D/2; `rotate` pairs neighbours.
        self.qkv[: q + kv] = self.qkv[: q + kv].view(-1, 2, D // 2, d).transpose(1, 2).flatten(0, 2)
        self.out = (w / "self_attn").dense(q, {"o_proj": d})
        self.gate_up = (w / "mlp").dense(d, {"gate_proj": inner, "up_proj": inner}, interleaved=True)
        self.down = (w / "mlp").dense(inner, {"down_proj": d})
        self.frequencies = frequencies(D, c.rope_theta).to(self.qkv.device)

    def write_kv(self, x: Tensor, batch: Batch, pool: GroupedQueryKVPool) -> Tensor:
        """Gives the queries."""
        cache = pool.layers[self.index]
        qkv = dense(normalize(x, self.attn_norm), self.qkv).view(len(x), -1, cache.shape[3])
        rotate(qkv[:, : -cache.shape[2]], batch.position, self.frequencies)
        cache[batch.full_slot] = qkv[:, self.heads :].unflatten(1, (2, -1)).to(cache.dtype)
        return qkv[:, : self.heads]

    def finish(self, x: Tensor, q: Tensor, batch: Batch, pool: GroupedQueryKVPool) -> Tensor:
        pages = pool.translator.pages(Space.FULL, batch.request)
        heads = self.backend.grouped(q, pool.layers[self.index], pages, batch.position, batch.longest)
        x = x + dense(heads.flatten(1), self.out)
        return x + dense(swiglu(dense(normalize(x, self.mlp_norm), self.gate_up), math.inf), self.down)


class Llama(Model[GroupedQueryKVPool]):
    def __init__(self, w: Weights, c: LlamaConfig, backend: AttentionBackend) -> None:
        self.config = c
        self.embed = w.embedding("model.embed_tokens", c.vocab_size, c.hidden_size)
        self.layers = [Layer(w / f"model.layers.{i}", c, i, backend) for i in range(c.num_hidden_layers)]
        self.norm = w.norm("model.norm", c.hidden_size)
        self.head = self.embed if c.tie_word_embeddings else w.dense(c.hidden_size, {"lm_head": c.vocab_size})
        self.unused_tensors = r".*\.rotary_emb\.inv_freq|lm_head\.weight"

    def create_pool(self, layout: PoolLayout, draft_layers: int) -> GroupedQueryKVPool:
        return GroupedQueryKVPool(layout, len(self.layers), self.config.num_key_value_heads, self.config.head_dim)

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        return 0 if mode == "off" else prompt_length - 1

    def front(self, batch: Batch, pool: GroupedQueryKVPool) -> Hidden:
        x = F.embedding(batch.tokens[:, 0], self.embed)
        for layer in self.layers[:-1]:
            x = layer.finish(x, layer.write_kv(x, batch, pool), batch, pool)
        return x, self.layers[-1].write_kv(x, batch, pool)

    def back(self, hidden: Hidden, batch: Batch, pool: GroupedQueryKVPool) -> Hidden:
        x, q = hidden
        return (normalize(self.layers[-1].finish(x, q, batch, pool), self.norm),)
