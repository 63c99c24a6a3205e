"""DeepSeek-V4.1. Attribute names are the checkpoint's; X is a row's n streams, x a sublayer's input."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Reads
from minidsv4.batch import Batch
from minidsv4.configs.model import DeepseekV41Config
from minidsv4.configs.options import ReplayMode
from minidsv4.kernels.dispatch import beside
from minidsv4.kernels.experts import Expert, experts, route
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.indexer import Candidates, select
from minidsv4.kernels.linear import linear, linear_float32
from minidsv4.kernels.streams import Mixer, blend, collapse, mixes
from minidsv4.kernels.vectors import Norm, normalize, read, write
from minidsv4.mem_cache.pools import DeepseekKVPool, PoolLayout
from minidsv4.mem_cache.translator import Space
from minidsv4.model.base import Hidden, Model
from minidsv4.model.engram import Engram, token_classes
from minidsv4.model.rotary import frequencies
from minidsv4.model.weights import Weights


class Selection(NamedTuple):
    """What the latest index source chose for each row. Later layers reuse it."""

    reads: Reads | None = None
    candidates: Candidates | None = None


def layer_frequencies(c: DeepseekV41Config, layer: int) -> Tensor:
    if c.ratio(layer):
        return frequencies(c.qk_rope_head_dim, c.compress_rope_theta, c.rope_scaling)
    return frequencies(c.qk_rope_head_dim, c.rope_theta)


class Compressor:
    """Makes one compressed entry, and its index key, for every `ratio` positions."""

    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int) -> None:
        self.layer, self.ratio, D = layer, c.ratio(layer), c.head_dim
        self.wkv = (w / "compressor").dense(c.hidden_size, {"wkv": D, "wgate": D} if self.ratio > 1 else {"wkv": D})
        self.norm = w.norm("compressor.norm", D)
        self.wk = w.dense(D, {"indexer.wk": c.index_head_dim})
        self.k_norm = w.norm("indexer.k_norm", c.index_head_dim)

    def __call__(self, x: Tensor, frequencies: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        c = linear_float32(x, self.wkv)
        if self.ratio > 1:
            raw = pool.groups[self.layer]
            raw.data[batch.window_slot] = c
            group = pool.translator.window_reads(batch.request, batch.position, self.ratio)
            values, gates = read(group, raw, torch.float32).chunk(2, 2)
            c = (gates.softmax(1) * values).sum(1)
        c = normalize(c, self.norm)
        start, slots = batch.position - (self.ratio - 1), pool.translator.entry_write_slots(batch, self.ratio)
        write(c[:, None], None, start, frequencies, pool.entries[self.layer], slots)
        key = linear_float32(c.to(x.dtype), self.wk)
        write(key[:, None], self.k_norm, start, frequencies, pool.index_keys[self.layer], slots)


class Indexer:
    """Chooses the compressed entries that each row attends to."""

    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int) -> None:
        self.config, self.layer = c, layer
        self.wq_b = w.fp8(c.q_lora_rank, {"wq_b": c.index_n_heads * c.index_head_dim})
        self.weights_proj = w.dense(c.hidden_size, {"weights_proj": c.index_n_heads})

    def __call__(
        self, x: Tensor, qr: Tensor, frequencies: Tensor, among: Candidates | None, batch: Batch, pool: DeepseekKVPool
    ) -> Selection:
        c = self.config
        ratio, source = c.ratio(self.layer), c.kv_source(self.layer)
        keys, shape = pool.index_keys[source], (len(x), c.index_n_heads, c.index_head_dim)
        u = Packed.empty(shape, keys.format, keys.data.dtype, x.device)
        write(linear(qr, self.wq_b).view(shape), None, batch.position, frequencies, u, None)
        w = linear_float32(x, self.weights_proj)  # its constant factor would not change the order
        pages, visible = pool.translator.pages(Space.FULL, batch.request, ratio), (batch.position + 1) // ratio
        forms = (c.candidate_topk_blocks, c.candidate_block_size) if self.layer == c.candidate_source_layer_id else None
        entries, formed = select(w, u, keys, pages, visible, batch.longest // ratio, c.index_topk, among, forms)
        slots = pool.translator.entry_reads(batch, entries, ratio)
        return Selection(Reads(pool.entries[source], slots), formed or among)


class Attention:
    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int, backend: AttentionBackend) -> None:
        d, D, H = c.hidden_size, c.head_dim, c.num_attention_heads
        rank, inner = c.q_lora_rank, c.o_groups * c.o_lora_rank
        self.config, self.layer, self.backend = c, layer, backend
        self.wq_a_wkv = w.fp8(d, {"wq_a": rank, "wkv": D})
        self.q_norm, self.kv_norm = w.norm("q_norm", rank), w.norm("kv_norm", D)
        self.wq_b = w.fp8(rank, {"wq_b": H * D})
        self.wo_a, self.wo_b = w.fp8(H * D // c.o_groups, {"wo_a": inner}), w.fp8(inner, {"wo_b": d})
        self.attn_sink = w.float32("attn_sink", H)
        self.compressor = Compressor(w, c, layer) if layer in c.kv_source_layer_ids else None
        self.indexer = Indexer(w / "indexer", c, layer) if layer in c.index_source_layer_ids else None
        self.frequencies = layer_frequencies(c, layer).to(w.source.device)

    def project(self, x: Tensor) -> Hidden:
        return tuple(linear(x, self.wq_a_wkv).split([self.config.q_lora_rank, self.config.head_dim], 1))

    def write_kv(self, x: Tensor, kv: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        write(kv[:, None], self.kv_norm, batch.position, self.frequencies, pool.windows[self.layer], batch.window_slot)
        if self.compressor:
            self.compressor(x, self.frequencies, batch, pool)

    def __call__(self, x: Tensor, selection: Selection, batch: Batch, pool: DeepseekKVPool) -> tuple[Tensor, Selection]:
        c, rows = self.config, len(x)
        qa, kv = self.project(x)
        qr = normalize(qa, self.q_norm)
        if not (self.layer == c.cut and batch.uses_replay_batch):  # else `front` wrote it, for all rows
            self.write_kv(x, kv, batch, pool)
        if self.indexer:
            selection = self.indexer(x, qr, self.frequencies, selection.candidates, batch, pool)
        q = linear(qr, self.wq_b).view(rows, -1, c.head_dim)
        window = Reads(pool.windows[self.layer], batch.replay_window if self.layer > c.cut else batch.window)
        selected = selection.reads if c.ratio(self.layer) else None
        heads = self.backend.rotated_latent(q, batch.position, self.frequencies, window, selected, self.attn_sink)
        return linear(linear(heads.view(rows, c.o_groups, -1), self.wo_a), self.wo_b), selection


class Experts:
    def __init__(self, w: Weights, c: DeepseekV41Config, count: int, per_row: int) -> None:
        d, inner = c.hidden_size, c.moe_intermediate_size
        self.routing = per_row, c.norm_topk_prob and per_row > 1, c.routed_scaling_factor
        self.limit = c.swiglu_limit or math.inf
        self.gate, self.bias = w.dense(d, {"gate": count}), w.float32("gate.bias", count)
        routed, shared = w / "experts", w / "shared_experts"
        self.routed = Expert(routed.fp4_experts(count, d, inner, "w1", "w3"), routed.fp4_experts(count, inner, d, "w2"))
        self.shared = Expert(shared.fp8(d, {"w1": inner, "w3": inner}, interleaved=True), shared.fp8(inner, {"w2": d}))

    def __call__(self, x: Tensor) -> Hidden:
        """The terms whose sum is the output."""
        routes = route(x, self.gate, self.bias, *self.routing)
        return experts(x, routes, self.routed, self.shared, self.limit)


def mixer(w: Weights, c: DeepseekV41Config, name: str) -> Mixer:
    outputs, inputs = c.hc_mult * (2 + c.hc_mult), c.hc_mult * c.hidden_size
    fn = w.float32(f"hc_{name}_fn", outputs, inputs, spread=inputs**-0.5)
    base, scale = w.float32(f"hc_{name}_base", outputs), w.float32(f"hc_{name}_scale", 3, mean=0.5)
    return Mixer(fn, base, scale, c.rms_norm_eps, c.hc_eps, c.hc_sinkhorn_iters)


class Layer:
    def __init__(
        self, w: Weights, c: DeepseekV41Config, layer: int, backend: AttentionBackend, experts: int, per_row: int
    ) -> None:
        self.attn, self.ffn = Attention(w / "attn", c, layer, backend), Experts(w / "ffn", c, experts, per_row)
        self.attn_norm, self.ffn_norm = w.norm("attn_norm", c.hidden_size), w.norm("ffn_norm", c.hidden_size)
        self.hc_attn, self.hc_ffn = mixer(w, c, "attn"), mixer(w, c, "ffn")

    def __call__(
        self, X: Tensor, x: Tensor, selection: Selection, next_norm: Norm | None, batch: Batch, pool: DeepseekKVPool
    ) -> tuple[Tensor, Tensor, Tensor, Selection]:
        """A sublayer's `pre` weighs the streams for the next one. Gives X, the next input, and the `pre` behind it."""
        mixing = beside(mixes, X, self.hc_attn)
        y, selection = self.attn(x, selection, batch, pool)
        X, x = blend(X, (y[:, None],), mixing(), self.ffn_norm)
        mixing = beside(mixes, X, self.hc_ffn)
        X, x = blend(X, self.ffn(x), mix := mixing(), next_norm)
        return X, x, mix.pre, selection


class DeepseekV41(Model[DeepseekKVPool]):
    unused_tensors = r"(vision|aligner)\..*|image_.*|.*\.gate\.bias_vl"

    def __init__(self, w: Weights, c: DeepseekV41Config, backend: AttentionBackend) -> None:
        w = replace(w, block=c.quantization_config.weight_block_size)
        self.weights, self.config, self.backend, self.history = w, c, backend, c.engram_max_ngram_size
        classes = token_classes(w, c) if c.engram_layer_ids else torch.empty(0)
        self.embed = w.embedding("embed", c.vocab_size, c.hidden_size)
        self.norm, self.head = w.norm("norm", c.hidden_size), w.dense(c.hidden_size, {"head": c.vocab_size})
        self.engrams = {i: Engram(w / f"layers.{i}.engram", c, i, classes) for i in c.engram_layer_ids}
        self.layers = [
            Layer(w / f"layers.{i}", c, i, backend, c.n_routed_experts, c.num_experts_per_tok)
            for i in range(c.num_hidden_layers)
        ]
        self.input_norms = [layer.attn_norm for layer in self.layers] + [self.norm]
        self.first_stream = torch.eye(1, c.hc_mult, device=w.source.device)

    def create_pool(self, layout: PoolLayout, draft_layers: int) -> DeepseekKVPool:
        return DeepseekKVPool(layout, self.config, len(self.layers) + draft_layers)

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        W, later_layers = self.config.sliding_window, len(self.layers) - 1 - self.config.cut
        rows = {"off": prompt_length, "bounded": W, "exact": max(W, 1 + later_layers * (W - 1))}[mode]
        return max(0, prompt_length - rows)

    def start(self, tokens: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
        """X, x and pre."""
        embedded = F.embedding(tokens, self.embed)
        X = embedded[:, None].repeat(1, self.config.hc_mult, 1)
        return X, normalize(embedded, norm), self.first_stream.expand(len(X), -1)

    def enter(self, layer: int, X: Tensor, x: Tensor, pre: Tensor, taps: list[Tensor], batch: Batch) -> Hidden:
        if layer in self.engrams:
            X = self.engrams[layer](X, batch.tokens)
            x = collapse(X, pre.contiguous(), self.input_norms[layer])
        if layer in self.config.dspark_target_layer_ids:
            taps.append(X.mean(1))
        return X, x

    def run(self, layers: range, hidden: Hidden, batch: Batch, pool: DeepseekKVPool) -> Hidden:
        (X, x, *taps), selection = hidden, Selection()
        for i in layers:
            X, x, pre, selection = self.layers[i](X, x, selection, self.input_norms[i + 1], batch, pool)
            X, x = self.enter(i + 1, X, x, pre, taps, batch)
        return X, x, *taps

    def front(self, batch: Batch, pool: DeepseekKVPool) -> Hidden:
        taps: list[Tensor] = []
        X, x = self.enter(0, *self.start(batch.tokens[:, 0], self.input_norms[0]), taps, batch)
        X, x, *taps = self.run(range(self.config.cut), (X, x, *taps), batch, pool)
        if batch.uses_replay_batch:
            attn = self.layers[self.config.cut].attn
            attn.write_kv(x, attn.project(x)[1], batch, pool)
        return X, x, *taps

    def back(self, hidden: Hidden, batch: Batch, pool: DeepseekKVPool) -> Hidden:
        return self.run(range(self.config.cut, len(self.layers)), hidden, batch, pool)[1:]
