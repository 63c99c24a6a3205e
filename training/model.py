"""V4.1 over batches of whole sequences, built from the reference's functions.

It differs from `minidsv4/reference/model.py` where training needs it to. Weights and cache entries
are rounded with straight-through gradients, the indexers have a loss, and replay is a mask, since
each sequence has its own start. Activations are [batch, tokens, ...].
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.reference import ops
from minidsv4.reference.engram import NgramHasher, add_gated_value
from minidsv4.reference.model import CompressedKV, Selection
from minidsv4.reference.ops import Mixer, RMSNorm, Streams
from minidsv4.reference.rounding import COMPRESSED, INDEX, WINDOW, BlockFormat, round_trip
from training.parameters import Parameters, Storage, straight_through

MASKED = -1e30  # Unlike -inf, this gives no NaN where a whole row is masked.


@dataclass
class Auxiliary:
    """What trains the parts that the main loss has no gradient for."""

    index_loss: Tensor | float = 0.0
    # The number of tokens that each expert got, by the name of the layer's `gate.bias`.
    expert_loads: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class ForwardState:
    """What the layers of one forward pass share."""

    positions: Tensor  # [batch, tokens]
    window_mask: Tensor  # bool [batch, tokens, keys]
    context: Tensor | None = None  # the drafter's [batch, seq_len, hidden]; its keys come first
    compressed: CompressedKV | None = None
    selection: Selection | None = None
    auxiliary: Auxiliary = field(default_factory=Auxiliary)


@dataclass(frozen=True)
class ModelOutput:
    """Logits and taps mean something only from each sequence's replay start on."""

    logits: Tensor  # [batch, tokens, vocab_size]
    taps: Tensor  # [batch, tokens, num_taps · hidden]
    auxiliary: Auxiliary


@dataclass(frozen=True)
class DraftOutput:
    logits: Tensor  # [batch, anchors, dspark_block_size, vocab_size]
    confidence: Tensor  # [batch, anchors, dspark_block_size], before the sigmoid
    auxiliary: Auxiliary


class Model:
    def __init__(
        self, config: DeepseekV41Config, token_classes: Tensor, params: Parameters
    ) -> None:
        self.config = config
        self.params = params
        self.rounds_caches = False
        self.inv_freqs = [
            ops.rope_frequencies(config, layer_id, torch.float32).to(params.device)
            for layer_id in range(config.num_hidden_layers + config.num_nextn_predict_layers)
        ]
        self.hashers = {
            layer_id: NgramHasher(config, layer_id, token_classes.to(params.device))
            for layer_id in config.engram_layer_ids
        }

    def linear(self, x: Tensor, name: str, outputs: int, storage: Storage = "fp8") -> Tensor:
        return F.linear(x, self.params.get(f"{name}.weight", storage, outputs, x.shape[-1]))

    def rmsnorm(self, x: Tensor, name: str) -> Tensor:
        weight = self.params.get(f"{name}.weight", "bfloat16", x.shape[-1], mean=1, std=0)
        return ops.rmsnorm(x, RMSNorm(weight, self.config.rms_norm_eps))

    def rounded(self, x: Tensor, block_format: BlockFormat) -> Tensor:
        if not self.rounds_caches:
            return x
        return straight_through(x, round_trip(x.detach(), block_format))

    def compressor(self, x: Tensor, name: str, layer_id: int, positions: Tensor) -> CompressedKV:
        config = self.config
        ratio = config.compress_ratio(layer_id)
        groups = x.unflatten(1, (-1, ratio))
        group_starts = positions[:, ::ratio]
        values = self.linear(groups, f"{name}.compressor.wkv", config.head_dim, "bfloat16")
        if ratio > 1:
            gates = self.linear(groups, f"{name}.compressor.wgate", config.head_dim, "bfloat16")
            values = values * gates.softmax(2)
        latent = self.rmsnorm(values.sum(2), f"{name}.compressor.norm")
        kv = ops.apply_rope(latent, group_starts, self.inv_freqs[layer_id])

        # The indexer's loss must not train the rest of the model.
        keys = self.linear(latent.detach(), f"{name}.indexer.wk", config.index_head_dim, "bfloat16")
        keys = self.rmsnorm(keys, f"{name}.indexer.k_norm")
        keys = ops.apply_rope(keys, group_starts, self.inv_freqs[layer_id])
        return CompressedKV(self.rounded(kv, COMPRESSED), self.rounded(keys, INDEX))

    def indexer(
        self, x: Tensor, q_latent: Tensor, q: Tensor, name: str, layer_id: int, state: ForwardState
    ) -> Selection:
        config = self.config
        num_heads = config.index_n_heads
        assert state.compressed
        index_q = self.linear(q_latent, f"{name}.wq_b", num_heads * config.index_head_dim)
        index_q = index_q.unflatten(-1, (num_heads, -1))
        index_q = ops.apply_rope(index_q, state.positions, self.inv_freqs[layer_id])
        index_q = self.rounded(index_q, INDEX)
        head_weights = self.linear(x, f"{name}.weights_proj", num_heads, "bfloat16")
        scores = ops.index_scores(index_q, head_weights, state.compressed.index_keys)

        num_visible = (state.positions + 1) // config.compress_ratio(layer_id)
        visible = torch.arange(scores.shape[-1], device=x.device) < num_visible[..., None]
        state.auxiliary.index_loss += index_loss(scores, visible, q, state.compressed.kv.detach())

        scores = scores.detach().masked_fill(~visible, -torch.inf)
        candidates = state.selection.candidates if state.selection else None
        if layer_id == config.candidate_source_layer_id:
            candidates = ops.select_candidates(
                scores, num_visible, config.candidate_block_size, config.candidate_topk_blocks
            )
        elif candidates is not None:
            scores = scores.masked_fill(~candidates, -torch.inf)
        return Selection(ops.topk(scores, config.index_topk), candidates)

    def window_kv(self, x: Tensor, name: str, layer_id: int, positions: Tensor) -> Tensor:
        kv = self.rmsnorm(self.linear(x, f"{name}.wkv", self.config.head_dim), f"{name}.kv_norm")
        return self.rounded(ops.apply_rope(kv, positions, self.inv_freqs[layer_id]), WINDOW)

    def attention(self, x: Tensor, name: str, layer_id: int, state: ForwardState) -> Tensor:
        config = self.config
        num_heads = config.num_attention_heads
        q_dim = num_heads * config.head_dim
        inv_freq = self.inv_freqs[layer_id]

        q_latent = self.linear(x, f"{name}.wq_a", config.q_lora_rank)
        q_latent = self.rmsnorm(q_latent, f"{name}.q_norm")
        q = self.linear(q_latent, f"{name}.wq_b", q_dim).unflatten(-1, (num_heads, -1))
        q = ops.apply_rope(q, state.positions, inv_freq)

        kv = self.window_kv(x, name, layer_id, state.positions)
        mask = state.window_mask
        if state.context is not None:
            context_positions = torch.arange(state.context.shape[1], device=x.device)[None]
            context_kv = self.window_kv(state.context, name, layer_id, context_positions)
            kv = torch.cat([context_kv, kv], dim=1)

        if layer_id in config.kv_source_layer_ids:
            state.compressed = self.compressor(x, name, layer_id, state.positions)
        if layer_id in config.index_source_layer_ids:
            state.selection = self.indexer(
                x.detach(), q_latent.detach(), q.detach(), f"{name}.indexer", layer_id, state
            )
        if config.compress_ratio(layer_id):
            assert state.compressed and state.selection
            entries = state.compressed.kv
            selected = ops.indices_to_mask(state.selection.topk_indices, entries.shape[1])
            kv = torch.cat([kv, entries], dim=1)
            mask = torch.cat([mask, selected], dim=2)

        attn_sink = self.params.get(f"{name}.attn_sink", "float32", num_heads, std=0)
        heads = ops.sparse_attention(q, kv, mask, attn_sink)
        heads = ops.apply_rope(heads, state.positions, inv_freq, inverse=True)
        o_dim = config.o_groups * config.o_lora_rank
        wo_a = self.params.get(f"{name}.wo_a.weight", "fp8", o_dim, q_dim // config.o_groups)
        o_latent = ops.grouped_linear(heads, wo_a, config.o_groups)
        return self.linear(o_latent, f"{name}.wo_b", config.hidden_size)

    def moe(self, x: Tensor, name: str, layer_id: int, auxiliary: Auxiliary) -> Tensor:
        """Every expert runs on every token, which at this size is faster than sorting tokens."""
        config = self.config
        hidden_size = config.hidden_size
        inner_size = config.moe_intermediate_size
        num_experts = config.num_experts(layer_id)
        top_k = config.experts_per_token(layer_id)

        router_logits = self.linear(x, f"{name}.gate", num_experts, "bfloat16")
        bias = self.params.get(f"{name}.gate.bias", "float32", num_experts, std=0)
        topk_ids, topk_weights = ops.route(router_logits, bias, top_k, config)
        expert_weights = torch.zeros_like(router_logits).scatter(-1, topk_ids, topk_weights)
        is_chosen = ops.indices_to_mask(topk_ids, num_experts)
        auxiliary.expert_loads[f"{name}.gate.bias"] = is_chosen.sum((0, 1)).float()

        def stacked(matrix: str, *shape: int) -> Tensor:
            return self.params.get(
                f"{name}.experts.{{}}.{matrix}.weight", "fp4", num_experts, *shape
            )

        gate = torch.einsum("btd,eid->btei", x, stacked("w1", inner_size, hidden_size))
        up = torch.einsum("btd,eid->btei", x, stacked("w3", inner_size, hidden_size))
        routed = ops.swiglu(gate, up, config.swiglu_limit) * expert_weights[..., None]

        shared_gate = self.linear(x, f"{name}.shared_experts.w1", inner_size)
        shared_up = self.linear(x, f"{name}.shared_experts.w3", inner_size)
        shared = ops.swiglu(shared_gate, shared_up, config.swiglu_limit)

        y = torch.einsum("btei,edi->btd", routed, stacked("w2", hidden_size, inner_size))
        return y + self.linear(shared, f"{name}.shared_experts.w2", hidden_size)

    def mixer(self, name: str) -> Mixer:
        config = self.config
        hc_mult = config.hc_mult
        # The initial comb is near the identity, so at first each stream mostly keeps to itself.
        comb_base = 4 * torch.eye(hc_mult).flatten()
        base = torch.cat([-torch.ones(hc_mult), torch.zeros(hc_mult), comb_base])
        return Mixer(
            fn=self.params.get(f"{name}_fn", "float32", len(base), hc_mult * config.hidden_size),
            base=self.params.get(f"{name}_base", "float32", len(base), mean=base),
            scale=self.params.get(f"{name}_scale", "float32", 3, mean=0.1, std=0),
            norm_eps=config.rms_norm_eps,
            hc_eps=config.hc_eps,
            sinkhorn_iters=config.hc_sinkhorn_iters,
        )

    def block(self, streams: Streams, name: str, layer_id: int, state: ForwardState) -> Streams:
        mixes = ops.hc_mixes(streams, self.mixer(f"{name}.hc_attn"))
        x = self.rmsnorm(ops.hc_pre(streams), f"{name}.attn_norm")
        y = self.attention(x, f"{name}.attn", layer_id, state)
        streams = ops.hc_post(y, streams, mixes)

        mixes = ops.hc_mixes(streams, self.mixer(f"{name}.hc_ffn"))
        x = self.rmsnorm(ops.hc_pre(streams), f"{name}.ffn_norm")
        y = self.moe(x, f"{name}.ffn", layer_id, state.auxiliary)
        return ops.hc_post(y, streams, mixes)

    def engram(self, streams: Streams, token_ids: Tensor, layer_id: int) -> Streams:
        config = self.config
        name = f"layers.{layer_id}.engram"
        hasher = self.hashers[layer_id]
        table_shape = hasher.num_rows, config.engram_head_dim
        table = self.params.get(f"{name}.embed.weight", "table", *table_shape, std=0.02)
        weight_shape = config.hc_mult, config.hidden_size
        q_weight = self.params.get(f"{name}.q_weight", "bfloat16", *weight_shape, mean=1, std=0)
        k_weight = self.params.get(f"{name}.k_weight", "bfloat16", *weight_shape, mean=1, std=0)

        embeddings = F.embedding(hasher(token_ids), table).flatten(-2)
        kv = self.linear(embeddings, f"{name}.wkv", (config.hc_mult + 1) * config.hidden_size)
        return add_gated_value(streams, kv, q_weight * k_weight, config.rms_norm_eps)

    def embed(self, token_ids: Tensor) -> Streams:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        embed = self.params.get("embed.weight", "bfloat16", *shape, std=1)
        return ops.hc_expand(F.embedding(token_ids, embed), config.hc_mult)

    def head(self, x: Tensor) -> Tensor:
        return self.linear(x, "head", self.config.vocab_size, "bfloat16")

    def __call__(self, token_ids: Tensor, replay_start: Tensor) -> ModelOutput:
        """Every ratio must divide the length of `token_ids`. `replay_start` is [batch]."""
        config = self.config
        positions = torch.arange(token_ids.shape[1], device=token_ids.device).expand_as(token_ids)
        state = ForwardState(
            positions, ops.window_mask(positions, positions, config.sliding_window)
        )
        streams = self.embed(token_ids)
        taps = []
        for layer_id in range(config.num_hidden_layers):
            if layer_id in config.engram_layer_ids:
                streams = self.engram(streams, token_ids, layer_id)
            if layer_id in config.dspark_target_layer_ids:
                taps.append(streams.values.mean(-2))
            streams = self.block(streams, f"layers.{layer_id}", layer_id, state)
            if layer_id == config.cut:
                is_replayed = positions >= replay_start[:, None]
                state.window_mask = state.window_mask & is_replayed[:, None, :]
        logits = self.head(self.rmsnorm(ops.hc_pre(streams), "norm"))
        return ModelOutput(logits, torch.cat(taps, dim=-1), state.auxiliary)

    def draft(self, token_ids: Tensor, taps: Tensor, anchors: Tensor) -> DraftOutput:
        """The drafts after each of the positions in `anchors` [batch, anchors].

        The Markov head is teacher-forced: it reads the sequence's tokens, not the proposals.
        """
        config = self.config
        block_size = config.dspark_block_size
        device = token_ids.device

        # A sequence's blocks run as one list of rows. Each reads its anchor's window and its block.
        positions = (anchors[..., None] + 1 + torch.arange(block_size, device=device)).flatten(1)
        row_anchors = anchors.repeat_interleave(block_size, dim=1)
        context_positions = torch.arange(token_ids.shape[1], device=device)
        context_mask = ops.window_mask(row_anchors, context_positions, config.sliding_window)
        block_ids = torch.arange(positions.shape[1], device=device) // block_size
        block_mask = (block_ids[:, None] == block_ids).expand(len(token_ids), -1, -1)
        context = self.linear(taps, "mtp.0.main_proj", config.hidden_size)
        context = self.rmsnorm(context, "mtp.0.main_norm")
        state = ForwardState(positions, torch.cat([context_mask, block_mask], dim=2), context)

        true_ids = token_ids.gather(1, positions).unflatten(1, (-1, block_size))
        input_ids = torch.full_like(true_ids, config.dspark_noise_token_id)
        input_ids[..., 0] = true_ids[..., 0]
        streams = self.embed(input_ids.flatten(1))
        for i in range(config.num_nextn_predict_layers):
            streams = self.block(streams, f"mtp.{i}", config.num_hidden_layers + i, state)
        hidden_states = ops.hc_pre(streams).unflatten(1, (-1, block_size))

        last = f"mtp.{config.num_nextn_predict_layers - 1}"
        markov_shape = config.vocab_size, config.dspark_markov_rank
        markov_embed = self.params.get(
            f"{last}.markov_head.embed.weight", "bfloat16", *markov_shape
        )
        markov = F.embedding(true_ids, markov_embed)
        logits = self.head(self.rmsnorm(hidden_states, f"{last}.norm"))
        markov_logits = self.linear(
            markov, f"{last}.markov_head.head", config.vocab_size, "bfloat16"
        )
        features = torch.cat([hidden_states, markov], dim=-1)
        confidence = self.linear(features, f"{last}.confidence_head.proj", 1, "bfloat16")
        return DraftOutput(logits + markov_logits, confidence.squeeze(-1), state.auxiliary)


def index_loss(scores: Tensor, visible: Tensor, q: Tensor, entries: Tensor) -> Tensor:
    """A choice has no gradient, so an indexer learns to predict its layer's attention instead.

    This is the cross-entropy of `scores` [batch, tokens, entries] against the attention of `q`
    over all `visible` entries, averaged over the heads.
    """
    attention = torch.einsum("bthd,bed->bthe", q, entries) * q.shape[-1] ** -0.5
    attention = attention.masked_fill(~visible[:, :, None], MASKED).softmax(-1)
    target = attention.mean(2) * visible
    logprobs = scores.masked_fill(~visible, MASKED).log_softmax(-1)
    return -(target * logprobs).sum(-1).mean()
