"""DeepSeek-V4.1. Attribute names are the checkpoint's; X is a row's n streams, x a sublayer's input.

Ranks divide the heads, with their output groups. Each computes the entries and the selection whole.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Reads
from minidsv4.batch import Batch
from minidsv4.configs.deepseek import DeepseekV41Config
from minidsv4.configs.options import ReplayMode
from minidsv4.kernels.dispatch import beside
from minidsv4.kernels.experts import Expert, Router
from minidsv4.kernels.formats import COMPRESSED, INDEX, WINDOW, Packed
from minidsv4.kernels.groups import average
from minidsv4.kernels.indexer import Candidates, select
from minidsv4.kernels.linear import Gating, linear, linear_float32
from minidsv4.kernels.streams import Mixer, blend, collapse, collapse_by, mixes
from minidsv4.kernels.vectors import Norm, normalize, write
from minidsv4.mem_cache.pools import DeepseekKVPool, Formats, PoolLayout
from minidsv4.mem_cache.translator import Space
from minidsv4.model.base import Hidden, Model
from minidsv4.model.engram import Engram, token_classes
from minidsv4.model.experts import Experts
from minidsv4.model.rotary import frequencies
from minidsv4.model.vocabulary import Vocabulary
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

    ape: Tensor | None = None
    overlaps = False

    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int) -> None:
        self.layer, self.ratio, D = layer, c.ratio(layer), c.head_dim
        self.wkv = (w / "compressor").dense(
            c.hidden_size, {"wkv": D, "wgate": D} if self.ratio > 1 else {"wkv": D}
        )
        self.norm = w.norm("compressor.norm", D)
        self.wk = w.dense(D, {"indexer.wk": c.index_head_dim})
        self.k_norm = w.norm("indexer.k_norm", c.index_head_dim)

    def averaged(
        self, x: Tensor, batch: Batch, pool: DeepseekKVPool
    ) -> tuple[Tensor, Callable[[], object]]:
        """Also gives a wait for the states of unfinished groups to be stored."""
        raw, groups = linear_float32(x, self.wkv), batch.groups[self.ratio]
        if self.ratio == 1:
            return raw, lambda: None
        kept, pages = pool.states[self.layer], pool.translator.states(batch.request, pool.ring)
        c, states = average(
            raw.view(len(x), 2, -1),
            self.ratio,
            self.ape,
            self.overlaps,
            batch.position,
            groups,
            kept,
            pages,
        )
        return c, beside(Tensor.index_put_, kept, (groups.state_slot,), states)

    def write(self, x: Tensor, frequencies: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        mean, stored = self.averaged(x, batch, pool)
        c, groups = normalize(mean, self.norm), batch.groups[self.ratio]
        write(c[:, None], None, groups.start, frequencies, pool.entries[self.layer], groups.slot)
        key = linear_float32(c.to(x.dtype), self.wk)
        write(
            key[:, None],
            self.k_norm,
            groups.start,
            frequencies,
            pool.index_keys[self.layer],
            groups.slot,
        )
        stored()


class Indexer:
    """Chooses the compressed entries that each row attends to."""

    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int) -> None:
        self.config, self.layer = c, layer
        self.wq_b = w.projection(c.q_lora_rank, {"wq_b": c.index_n_heads * c.index_head_dim})
        self.weights_proj = w.dense(c.hidden_size, {"weights_proj": c.index_n_heads})

    def select(
        self, x: Tensor, queries: Tensor, frequencies: Tensor, among: Candidates | None,
        keys_written: Callable[[], None], batch: Batch, pool: DeepseekKVPool,
    ) -> Selection:  # fmt: skip
        c = self.config
        ratio, source = c.ratio(self.layer), c.kv_source(self.layer)
        keys, shape = pool.index_keys[source], (len(x), c.index_n_heads, c.index_head_dim)
        u = Packed.empty(shape, keys.format, keys.data.dtype, x.device)
        write(queries.view(shape), None, batch.position, frequencies, u, None)
        w = linear_float32(x, self.weights_proj)  # its constant factor would not change the order
        pages, visible = (
            pool.translator.pages(Space.FULL, batch.request, ratio),
            batch.groups[ratio].visible,
        )
        forms = (
            (c.candidate_topk_blocks, c.candidate_block_size)
            if self.layer == c.candidate_source_layer_id
            else None
        )
        keys_written()
        entries, formed = select(
            w, u, keys, pages, visible, batch.longest // ratio, c.index_topk, among, forms
        )
        slots = pool.translator.entry_reads(batch, entries, ratio)
        return Selection(Reads(pool.entries[source], slots, visible), formed or among)


class Attention:
    compressor_class = Compressor

    def __init__(
        self, w: Weights, c: DeepseekV41Config, layer: int, backend: AttentionBackend
    ) -> None:
        d, D, H, heads = c.hidden_size, c.head_dim, c.num_attention_heads, w.divided(0)
        rank, inner = c.q_lora_rank, c.o_groups * c.o_lora_rank
        self.config, self.layer, self.backend, self.ranks = c, layer, backend, w.ranks
        self.wq_a_wkv = w.projection(d, {"wq_a": rank, "wkv": D})
        self.q_norm, self.kv_norm = w.norm("q_norm", rank), w.norm("kv_norm", D)
        self.wq_b, self.attn_sink = (
            heads.projection(rank, {"wq_b": H * D}),
            heads.float32("attn_sink", H),
        )
        self.wo_a = heads.projection(H * D // c.o_groups, {"wo_a": inner})
        self.wo_b = w.divided(1).projection(inner, {"wo_b": d})
        self.compressor = (
            self.compressor_class(w, c, layer) if layer in c.kv_source_layer_ids else None
        )
        self.indexer = (
            Indexer(w / "indexer", c, layer) if layer in c.index_source_layer_ids else None
        )
        self.frequencies = layer_frequencies(c, layer).to(w.source.device)

    def project(self, x: Tensor) -> Hidden:
        return tuple(
            linear(x, self.wq_a_wkv).split([self.config.q_lora_rank, self.config.head_dim], 1)
        )

    def write_kv(
        self, x: Tensor, batch: Batch, pool: DeepseekKVPool
    ) -> tuple[Tensor, Callable[[], None]]:
        """Gives `wq_a` x, which the same product makes, and a wait for the compressor."""
        done = (
            beside(self.compressor.write, x, self.frequencies, batch, pool)
            if self.compressor
            else lambda: None
        )
        qa, kv = self.project(x)
        write(
            kv[:, None],
            self.kv_norm,
            batch.position,
            self.frequencies,
            pool.windows[self.layer],
            batch.window_slot,
        )
        return qa, done

    def queries(self, qr: Tensor) -> Tensor:
        return linear(qr, self.wq_b).view(len(qr), -1, self.config.head_dim)

    def selecting(
        self,
        x: Tensor,
        qr: Tensor,
        earlier: Selection,
        written: Callable[[], None],
        batch: Batch,
        pool: DeepseekKVPool,
    ) -> Callable[[], Selection]:
        if not self.indexer:
            return lambda: earlier
        queries = linear(qr, self.indexer.wq_b)
        return beside(
            self.indexer.select,
            x,
            queries,
            self.frequencies,
            earlier.candidates,
            written,
            batch,
            pool,
        )

    def __call__(
        self, x: Tensor, selection: Selection, batch: Batch, pool: DeepseekKVPool
    ) -> tuple[Tensor, Selection]:
        c = self.config
        front_wrote = self.layer == c.cut and batch.uses_replay_batch  # for all rows
        qa, written = (
            (self.project(x)[0], lambda: None) if front_wrote else self.write_kv(x, batch, pool)
        )
        qr = normalize(qa, self.q_norm)
        selecting = self.selecting(x, qr, selection, written, batch, pool)
        q, selection, _ = self.queries(qr), selecting(), written()
        window = Reads(
            pool.windows[self.layer], batch.replay_window if self.layer > c.cut else batch.window
        )
        selected = selection.reads if c.ratio(self.layer) else None
        heads = self.backend.rotated_latent(
            q, batch.position, self.frequencies, window, selected, self.attn_sink
        )
        groups = heads.view(len(x), c.o_groups // self.ranks.world_size, -1)
        return self.ranks.all_reduce(linear(linear(groups, self.wo_a), self.wo_b)), selection


def feed_forward(
    w: Weights, c: DeepseekV41Config, layer: int, bias: Tensor, normalized: bool
) -> Experts:
    (count, per_row), d, inner = c.experts(layer), c.hidden_size, c.moe_intermediate_size
    own, stacks, shared = w.ranks.shard(count), w / "experts", w / "shared_experts"
    router = Router(
        w.dense(d, {"gate": count}), bias, per_row, own, False, normalized, c.routed_scaling_factor
    )
    routed = Expert(stacks.experts(own, d, inner, "w1", "w3"), stacks.experts(own, inner, d, "w2"))
    # Ranks take whole blocks, of a size that suits the kernels.
    pieces = inner // math.gcd(inner, math.lcm(128, w.block[1] if w.block else 1))
    gate_up = shared.divided(0, pieces).projection(d, {"w1": inner, "w3": inner}, interleaved=True)
    down = shared.divided(1, pieces).projection(inner, {"w2": d})
    gating, size = (
        Gating(c.swiglu_limit or math.inf),
        routed.gate_up[0].nbytes + routed.down[0].nbytes,
    )
    return Experts(
        router, routed, gating, w.ranks, size, Expert(gate_up, down) if len(gate_up.data) else None
    )


def mixer(w: Weights, c: DeepseekV41Config, name: str, scales: int = 3) -> Mixer:
    """With one scale, it makes `pre` alone."""
    outputs, inputs = c.hc_mult * (2 + c.hc_mult if scales == 3 else 1), c.hc_mult * c.hidden_size
    fn = w.float32(f"hc_{name}_fn", outputs, inputs, spread=inputs**-0.5)
    base, scale = (
        w.float32(f"hc_{name}_base", outputs),
        w.float32(f"hc_{name}_scale", scales, mean=0.5),
    )
    return Mixer(fn, base, scale, c.rms_norm_eps, c.hc_eps, c.hc_sinkhorn_iters)


class Entrance(NamedTuple):
    """How a sublayer or a head reads the streams: weighed by the `pre` of the sublayer before, or by its `own`."""

    norm: Norm | None
    own: Mixer | None = None

    def read(self, X: Tensor, pre: Tensor) -> Tensor:
        return collapse_by(X, self.own, self.norm) if self.own else collapse(X, pre, self.norm)


class Layer:
    def __init__(
        self, w: Weights, c: DeepseekV41Config, attn: Attention, ffn: Experts, own_pre: bool
    ) -> None:
        self.attn, self.ffn, self.hc_attn, self.hc_ffn = (
            attn,
            ffn,
            mixer(w, c, "attn"),
            mixer(w, c, "ffn"),
        )
        self.entrance = Entrance(
            w.norm("attn_norm", c.hidden_size), self.hc_attn if own_pre else None
        )
        self.ffn_entrance = Entrance(
            w.norm("ffn_norm", c.hidden_size), self.hc_ffn if own_pre else None
        )

    def __call__(
        self,
        X: Tensor,
        x: Tensor,
        selection: Selection,
        following: Entrance,
        batch: Batch,
        pool: DeepseekKVPool,
    ) -> tuple[Tensor, Tensor, Tensor, Selection]:
        """Gives X, the following input, and the last `pre`."""
        mixing = beside(mixes, X, self.hc_attn)
        y, selection = self.attn(x, selection, batch, pool)
        X, x = blend(X, y, None, mixing(), *self.ffn_entrance)
        mixing = beside(mixes, X, self.hc_ffn)
        common, terms = self.ffn(x, batch.tokens[:, 0])
        assert common is not None
        X, x = blend(X, common, terms, mix := mixing(), *following)
        return X, x, mix.pre, selection


class DeepseekV41(Model[DeepseekKVPool]):
    unused_tensors = r"(vision|aligner)\..*|image_.*|.*\.gate\.bias_vl"
    aliases: ClassVar = {
        r"markov_head\.markov_w1": "markov_head.embed",
        r"markov_head\.markov_w2": "markov_head.head",
    }
    tap_offset = 0  # a tap is the input of the layer that many after the one named

    def __init__(self, w: Weights, c: DeepseekV41Config, backend: AttentionBackend) -> None:
        w = replace(
            w, block=c.quantization_config.weight_block_size if c.quantization_config else None
        )
        self.weights, self.config, self.backend, self.history = (
            w,
            c,
            backend,
            c.engram_max_ngram_size,
        )
        classes = token_classes(w, c) if c.engram_layer_ids else torch.empty(0)
        self.vocabulary = Vocabulary(w, c, "embed", "head")
        self.engrams = {
            i: Engram(w / f"layers.{i}.engram", c, i, classes) for i in c.engram_layer_ids
        }
        self.layers = [self.layer(w / f"layers.{i}", i) for i in range(c.num_hidden_layers)]
        self.entrances = [layer.entrance for layer in self.layers] + [
            self.exit(w, w.norm("norm", c.hidden_size))
        ]
        self.first_stream = torch.eye(1, c.hc_mult, device=w.source.device)

    def layer(self, w: Weights, index: int) -> Layer:
        c, (count, per_row) = self.config, self.config.experts(index)
        ffn = feed_forward(
            w / "ffn", c, index, w.float32("ffn.gate.bias", count), c.norm_topk_prob and per_row > 1
        )
        return Layer(w, c, Attention(w / "attn", c, index, self.backend), ffn, own_pre=False)

    def exit(self, w: Weights, norm: Norm | None) -> Entrance:
        """A head's."""
        return Entrance(norm)

    def formats(self) -> Formats:
        return Formats(WINDOW, COMPRESSED, INDEX)

    def create_pool(self, layout: PoolLayout, draft_layers: int) -> DeepseekKVPool:
        compressors = (layer.attn.compressor for layer in self.layers)
        channels = {own.layer: len(own.wkv) // 2 for own in compressors if own}
        return DeepseekKVPool(
            layout, self.config, len(self.layers) + draft_layers, self.formats(), channels
        )

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        W, later_layers = self.config.sliding_window, len(self.layers) - 1 - self.config.cut
        rows = {"off": prompt_length, "bounded": W, "exact": max(W, 1 + later_layers * (W - 1))}[
            mode
        ]
        return max(0, prompt_length - rows)

    def start(self, tokens: Tensor, entrance: Entrance) -> tuple[Tensor, Tensor, Tensor]:
        """X, x and pre."""
        X = self.vocabulary.embedded(tokens)[:, None].repeat(1, self.config.hc_mult, 1)
        pre = self.first_stream.repeat(len(X), 1)
        return X, entrance.read(X, pre), pre

    def run(self, layers: range, hidden: Hidden, batch: Batch, pool: DeepseekKVPool) -> Hidden:
        """Ends at the input of the layer after them. Layer -1 is the embedding."""
        fetched = {
            i: beside(own.fetch, batch.tokens) for i, own in self.engrams.items() if i - 1 in layers
        }
        (X, x, *taps), selection = hidden or (batch.tokens, batch.tokens), Selection()
        for i in layers:
            if i < 0:
                X, x, pre = self.start(batch.tokens[:, 0], self.entrances[0])
            else:
                X, x, pre, selection = self.layers[i](
                    X, x, selection, self.entrances[i + 1], batch, pool
                )
            if i + 1 in fetched:
                X = self.engrams[i + 1](X, fetched[i + 1]())
                x = self.entrances[i + 1].read(X, pre.contiguous())
            if i + 1 - self.tap_offset in self.config.dspark_target_layer_ids:
                taps.append(X.mean(1))
        return X, x, *taps

    def front(self, batch: Batch, pool: DeepseekKVPool) -> Hidden:
        hidden = self.run(range(-1, self.config.cut), (), batch, pool)
        if batch.uses_replay_batch:
            _, written = self.layers[self.config.cut].attn.write_kv(hidden[1], batch, pool)
            written()
        return hidden

    def back(self, hidden: Hidden, batch: Batch, pool: DeepseekKVPool) -> Hidden:
        return self.run(range(self.config.cut, len(self.layers)), hidden, batch, pool)[1:]
