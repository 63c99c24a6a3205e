"""DeepSeek-V4.1's forward pass over one whole sequence.

Weights have the checkpoint's names, and are stored [outputs, inputs]. Activations and weights all
have one floating-point type. `positions` and `token_ids` are int64 [tokens].
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.reference.checkpoint import Checkpoint
from minidsv4.reference.engram import Engram, load_token_classes
from minidsv4.reference.ops import (
    Streams,
    apply_rope,
    grouped_linear,
    hc_expand,
    hc_mixes,
    hc_post,
    hc_pre,
    index_scores,
    indices_to_mask,
    rmsnorm,
    rope_frequencies,
    route,
    select_candidates,
    sparse_attention,
    swiglu,
    topk,
    window_mask,
)
from minidsv4.reference.rounding import COMPRESSED, INDEX, WINDOW, round_trip


@dataclass(frozen=True)
class CompressedKV:
    """What a KV source makes, and the layers up to the next source read."""

    kv: Tensor  # [entries, head_dim]
    index_keys: Tensor  # [entries, index_head_dim]


@dataclass(frozen=True)
class Selection:
    """What an index source chooses, and later layers reuse."""

    topk_indices: Tensor  # int64 [tokens, at most index_topk], entries to attend to; -1 pads
    candidates: Tensor | None  # bool [tokens, entries], what later index sources choose among


class Compressor:
    """Pools each group of `ratio` tokens into one entry, and gives that entry its index key."""

    def __init__(
        self, weights: Checkpoint, config: DeepseekV41Config, layer_id: int, rounding: bool
    ) -> None:
        self.ratio = config.compress_ratio(layer_id)
        self.rounding = rounding
        self.wkv = weights.matrix("compressor.wkv", config.head_dim, config.hidden_size)
        if self.ratio > 1:
            self.wgate = weights.matrix("compressor.wgate", config.head_dim, config.hidden_size)
        self.norm = weights.norm("compressor.norm", config.head_dim)
        self.wk = weights.matrix("indexer.wk", config.index_head_dim, config.head_dim)
        self.k_norm = weights.norm("indexer.k_norm", config.index_head_dim)

    def __call__(self, x: Tensor, positions: Tensor, inv_freq: Tensor) -> CompressedKV:
        # An incomplete last group makes no entry.
        num_entries = len(x) // self.ratio
        num_tokens = num_entries * self.ratio
        groups = x[:num_tokens].unflatten(0, (num_entries, self.ratio))
        group_starts = positions[: num_tokens : self.ratio]

        values = F.linear(groups, self.wkv)  # [entries, ratio, head_dim]
        if self.ratio > 1:
            values = values * F.linear(groups, self.wgate).softmax(1)
        latent = rmsnorm(values.sum(1), self.norm)

        kv = apply_rope(latent, group_starts, inv_freq)
        index_keys = rmsnorm(F.linear(latent, self.wk), self.k_norm)
        index_keys = apply_rope(index_keys, group_starts, inv_freq)
        if self.rounding:
            kv = round_trip(kv, COMPRESSED)
            index_keys = round_trip(index_keys, INDEX)
        return CompressedKV(kv, index_keys)


class Indexer:
    """Chooses the compressed entries that each token attends to."""

    def __init__(
        self, weights: Checkpoint, config: DeepseekV41Config, layer_id: int, rounding: bool
    ) -> None:
        self.config = config
        self.layer_id = layer_id
        self.rounding = rounding
        num_heads = config.index_n_heads
        self.wq_b = weights.matrix("wq_b", num_heads * config.index_head_dim, config.q_lora_rank)
        self.weights_proj = weights.matrix("weights_proj", num_heads, config.hidden_size)

    def __call__(
        self,
        x: Tensor,
        q_latent: Tensor,
        positions: Tensor,
        inv_freq: Tensor,
        index_keys: Tensor,
        candidates: Tensor | None,
    ) -> Selection:
        config = self.config
        index_q = F.linear(q_latent, self.wq_b).unflatten(-1, (config.index_n_heads, -1))
        index_q = apply_rope(index_q, positions, inv_freq)
        if self.rounding:
            index_q = round_trip(index_q, INDEX)
        scores = index_scores(index_q, F.linear(x, self.weights_proj), index_keys)

        # An entry is visible from the last token of its group on.
        num_visible = (positions + 1) // config.compress_ratio(self.layer_id)
        visible = torch.arange(len(index_keys), device=x.device) < num_visible[:, None]
        scores = scores.masked_fill(~visible, -torch.inf)

        if self.layer_id == config.candidate_source_layer_id:
            candidates = select_candidates(
                scores, num_visible, config.candidate_block_size, config.candidate_topk_blocks
            )
        elif candidates is not None:
            scores = scores.masked_fill(~candidates, -torch.inf)
        return Selection(topk(scores, config.index_topk), candidates)


class Attention:
    """One softmax over the layer's sliding window and the selected compressed entries."""

    def __init__(
        self, weights: Checkpoint, config: DeepseekV41Config, layer_id: int, rounding: bool
    ) -> None:
        self.config = config
        self.layer_id = layer_id
        self.rounding = rounding
        self.inv_freq = rope_frequencies(config, layer_id, weights.dtype).to(weights.device)

        q_dim = config.num_attention_heads * config.head_dim
        o_dim = config.o_groups * config.o_lora_rank
        self.wq_a = weights.matrix("wq_a", config.q_lora_rank, config.hidden_size)
        self.q_norm = weights.norm("q_norm", config.q_lora_rank)
        self.wq_b = weights.matrix("wq_b", q_dim, config.q_lora_rank)
        self.wkv = weights.matrix("wkv", config.head_dim, config.hidden_size)
        self.kv_norm = weights.norm("kv_norm", config.head_dim)
        self.attn_sink = weights.tensor("attn_sink", config.num_attention_heads)
        self.wo_a = weights.matrix("wo_a", o_dim, q_dim // config.o_groups)
        self.wo_b = weights.matrix("wo_b", config.hidden_size, o_dim)

        self.compressor: Compressor | None = None
        if layer_id in config.kv_source_layer_ids:
            self.compressor = Compressor(weights, config, layer_id, rounding)
        self.indexer: Indexer | None = None
        if layer_id in config.index_source_layer_ids:
            self.indexer = Indexer(weights / "indexer", config, layer_id, rounding)

    def window_kv(self, x: Tensor, positions: Tensor) -> Tensor:
        kv = rmsnorm(F.linear(x, self.wkv), self.kv_norm)  # [tokens, head_dim]
        kv = apply_rope(kv, positions, self.inv_freq)
        return round_trip(kv, WINDOW) if self.rounding else kv

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        compressed: dict[int, CompressedKV],
        selection: Selection | None,
        context_kv: Tensor | None,
    ) -> tuple[Tensor, Selection | None]:
        """A KV source adds its entries to `compressed`, under its layer id.

        Only a draft layer has a `context_kv` [keys, head_dim]: see `dspark.py`.
        """
        config = self.config
        source_id = config.kv_source(self.layer_id)
        if self.compressor:
            compressed[source_id] = self.compressor(x, positions, self.inv_freq)

        q_latent = rmsnorm(F.linear(x, self.wq_a), self.q_norm)  # [tokens, q_lora_rank]
        kv = self.window_kv(x, positions)
        mask = window_mask(positions, positions, config.sliding_window)
        if context_kv is not None:
            # A draft is not causal: every row reads the whole context and the whole block.
            kv = torch.cat([context_kv, kv])
            mask = mask.new_ones(len(x), len(kv))

        if self.indexer:
            index_keys = compressed[source_id].index_keys
            candidates = selection.candidates if selection else None
            selection = self.indexer(x, q_latent, positions, self.inv_freq, index_keys, candidates)
        if config.compress_ratio(self.layer_id):
            assert selection, "every KV source is an index source"
            entries = compressed[source_id].kv
            kv = torch.cat([kv, entries])
            mask = torch.cat([mask, indices_to_mask(selection.topk_indices, len(entries))], dim=1)

        q = F.linear(q_latent, self.wq_b).unflatten(-1, (config.num_attention_heads, -1))
        q = apply_rope(q, positions, self.inv_freq)
        heads = sparse_attention(q, kv, mask, self.attn_sink)  # [tokens, heads, head_dim]
        # The values are the rotated keys. Turning back leaves only their relative positions.
        heads = apply_rope(heads, positions, self.inv_freq, inverse=True)
        y = F.linear(grouped_linear(heads, self.wo_a, config.o_groups), self.wo_b)
        return y, selection


class Expert:
    def __init__(self, weights: Checkpoint, config: DeepseekV41Config) -> None:
        self.limit = config.swiglu_limit
        self.w1 = weights.matrix("w1", config.moe_intermediate_size, config.hidden_size)
        self.w3 = weights.matrix("w3", config.moe_intermediate_size, config.hidden_size)
        self.w2 = weights.matrix("w2", config.hidden_size, config.moe_intermediate_size)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(swiglu(F.linear(x, self.w1), F.linear(x, self.w3), self.limit), self.w2)


class MoE:
    def __init__(self, weights: Checkpoint, config: DeepseekV41Config, layer_id: int) -> None:
        self.config = config
        num_experts = config.num_experts(layer_id)
        self.top_k = config.experts_per_token(layer_id)
        self.gate = weights.matrix("gate", num_experts, config.hidden_size)
        self.gate_bias = weights.tensor("gate.bias", num_experts)
        self.experts = [Expert(weights / f"experts.{i}", config) for i in range(num_experts)]
        self.shared_experts = Expert(weights / "shared_experts", config)

    def __call__(self, x: Tensor) -> Tensor:
        router_logits = F.linear(x, self.gate)
        topk_ids, topk_weights = route(router_logits, self.gate_bias, self.top_k, self.config)
        y = self.shared_experts(x)
        for expert_id, expert in enumerate(self.experts):
            rows, choices = torch.where(topk_ids == expert_id)
            y[rows] += topk_weights[rows, choices, None] * expert(x[rows])
        return y


class Block:
    def __init__(
        self, weights: Checkpoint, config: DeepseekV41Config, layer_id: int, rounding: bool
    ) -> None:
        self.hc_attn = weights.mixer("hc_attn")
        self.attn_norm = weights.norm("attn_norm", config.hidden_size)
        self.attn = Attention(weights / "attn", config, layer_id, rounding)
        self.hc_ffn = weights.mixer("hc_ffn")
        self.ffn_norm = weights.norm("ffn_norm", config.hidden_size)
        self.ffn = MoE(weights / "ffn", config, layer_id)

    def __call__(
        self,
        streams: Streams,
        positions: Tensor,
        compressed: dict[int, CompressedKV],
        selection: Selection | None,
        context_kv: Tensor | None = None,
    ) -> tuple[Streams, Selection | None]:
        x = rmsnorm(hc_pre(streams), self.attn_norm)  # [tokens, hidden]
        mixes = hc_mixes(streams, self.hc_attn)
        y, selection = self.attn(x, positions, compressed, selection, context_kv)
        streams = hc_post(y, streams, mixes)

        x = rmsnorm(hc_pre(streams), self.ffn_norm)
        mixes = hc_mixes(streams, self.hc_ffn)
        y = self.ffn(x)
        streams = hc_post(y, streams, mixes)
        return streams, selection


@dataclass(frozen=True)
class ReferenceOutput:
    """Row 0 is position `replay_start`, but for the streams up to the cut, which begin at 0."""

    logits: Tensor  # [rows, vocab_size]
    streams: list[Streams]  # after each layer
    taps: Tensor  # [rows, len(dspark_target_layer_ids), hidden], what DSpark reads
    replay_start: int


class Transformer:
    def __init__(self, weights: Checkpoint, config: DeepseekV41Config, rounding: bool) -> None:
        self.config = config
        self.embed = weights.matrix("embed", config.vocab_size, config.hidden_size)
        self.layers = [
            Block(weights / f"layers.{layer_id}", config, layer_id, rounding)
            for layer_id in range(config.num_hidden_layers)
        ]
        self.engrams: dict[int, Engram] = {}
        if config.engram_layer_ids:
            token_classes = load_token_classes(weights.folder, config).to(weights.device)
            for layer_id in config.engram_layer_ids:
                engram_weights = weights / f"layers.{layer_id}.engram"
                self.engrams[layer_id] = Engram(engram_weights, config, layer_id, token_classes)
        self.norm = weights.norm("norm", config.hidden_size)
        self.head = weights.matrix("head", config.vocab_size, config.hidden_size)

    def __call__(self, token_ids: Tensor, replay_start: int) -> ReferenceOutput:
        """With a `replay_start` of 0 this is the plain model. `replay.py` gives the others."""
        config = self.config
        positions = torch.arange(len(token_ids), device=token_ids.device)
        streams = hc_expand(self.embed[token_ids], config.hc_mult)
        compressed: dict[int, CompressedKV] = {}
        selection: Selection | None = None
        streams_after_layer = []
        taps = self.embed.new_empty(len(token_ids) - replay_start, 0, config.hidden_size)

        for layer_id, block in enumerate(self.layers):
            if layer_id in self.engrams:
                streams = self.engrams[layer_id](streams, token_ids, positions)
            if layer_id in config.dspark_target_layer_ids:
                tap = streams.values[positions >= replay_start].mean(1, keepdim=True)
                taps = torch.cat([taps, tap], dim=1)
            streams, selection = block(streams, positions, compressed, selection)
            streams_after_layer.append(streams)
            if layer_id == config.cut:
                assert selection, "the cut is a KV source, and so an index source"
                positions = positions[replay_start:]
                streams, selection = drop_rows_before(replay_start, streams, selection)

        logits = F.linear(rmsnorm(hc_pre(streams), self.norm), self.head)
        return ReferenceOutput(logits, streams_after_layer, taps, replay_start)


def drop_rows_before(
    replay_start: int, streams: Streams, selection: Selection
) -> tuple[Streams, Selection]:
    """The cut. Later layers never see the dropped rows, so their windows stop at `replay_start`.

    They still read the compressed entries of the whole sequence, which are all made by now.
    """
    rows = slice(replay_start, None)
    candidates = None if selection.candidates is None else selection.candidates[rows]
    return (
        Streams(streams.values[rows], streams.pre[rows]),
        Selection(selection.topk_indices[rows], candidates),
    )
