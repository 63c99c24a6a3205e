"""DeepSeek-V4, as what differs from V4.1.

Layers share no entries, so the cut is the last layer and replay is always exact. There is no
Engram. No `pre` is carried: whatever reads the streams makes its own weights from them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minidsv4.batch import Batch, CompressionGroups
from minidsv4.kernels.ops.attention import SparseKV
from minidsv4.kernels.ops.compressor import pool_groups
from minidsv4.kernels.ops.hyper_connections import Mixer
from minidsv4.kernels.ops.kv_cache import write_entries
from minidsv4.kernels.ops.linear import linear
from minidsv4.kernels.ops.moe import Routes, route
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.ops.paging import PageTable
from minidsv4.kernels.ops.quantization import INDEX_FORMAT, V4_KV_FORMAT
from minidsv4.kernels.ops.rope import rmsnorm_rope
from minidsv4.mem_cache.pools import DeepseekKVPool, KVFormats
from minidsv4.model import deepseek_v41 as v41
from minidsv4.model.base import BackOutput
from minidsv4.model.footprint import LookedUp
from minidsv4.model.layers.compressor import BaseCompressor
from minidsv4.model.layers.hyper_connections import Streams, hc_mixes, hc_post, hc_pre_v4
from minidsv4.model.layers.indexer import INDEXER_STREAM, Selection, Selector
from minidsv4.model.layers.moe import MoE


def kv_formats(qk_rope_head_dim: int, dtype: torch.dtype) -> KVFormats:
    """An entry's rotated channels stay in the activations' `dtype`."""
    entries = replace(V4_KV_FORMAT, tail=qk_rope_head_dim, tail_bytes=dtype.itemsize)
    return KVFormats(entries, entries, replace(INDEX_FORMAT, hadamard=True))


@dataclass(eq=False)
class Compressor(BaseCompressor):
    """At ratio 4, groups overlap, and the index keys come from a second compressor.

    The two then run as one, with the keys' channels behind the entries'.
    """

    ape: Tensor  # float32 [ratio, state channels], added to the gates
    norm: RMSNorm
    index_norm: RMSNorm | None  # at ratio 4

    def compress(
        self,
        kv_and_gate: Tensor,
        positions: Tensor,
        groups: CompressionGroups,
        states: Tensor,
        state_table: PageTable,
    ) -> tuple[Tensor, Tensor]:
        overlap = self.index_norm is not None
        return pool_groups(kv_and_gate, positions, groups, states, state_table, self.ape, overlap)

    def write_groups(self, latent: Tensor, groups: CompressionGroups, pool: DeepseekKVPool) -> None:
        head_dim = len(self.norm.weight)
        positions = groups.start_positions
        slots = groups.entry_slots
        entries = pool.compressed_kv[self.layer_id]
        write_entries(latent[:, :head_dim], self.norm, positions, self.inv_freq, entries, slots)
        if self.index_norm:
            keys = latent[:, head_dim:]
            index_keys = pool.index_keys[self.layer_id]
            write_entries(keys, self.index_norm, positions, self.inv_freq, index_keys, slots)


@dataclass(eq=False)
class SelectAll(Selector):
    """At ratio 128 there is no indexer, and a row attends to every visible entry.

    Those have the same slots in every layer, so only the first looks them up.
    """

    layer_id: int
    ratio: int

    def __call__(
        self, x: Tensor, q_latent: Tensor, earlier: Selection, batch: Batch, pool: DeepseekKVPool
    ) -> Selection:
        num_visible = batch.groups[self.ratio].num_visible
        slots = earlier.all_slots
        if slots is None:
            with INDEXER_STREAM.fork(num_visible):
                slots = self._visible_slots(num_visible, batch, pool)
        selected = SparseKV(pool.compressed_kv[self.layer_id], slots, num_visible)
        return Selection(selected, all_slots=slots)

    def _visible_slots(self, num_visible: Tensor, batch: Batch, pool: DeepseekKVPool) -> Tensor:
        # A power of two, since a backend may have to plan for each size.
        max_entries = 1 << (batch.shape.max_seq_len // self.ratio).bit_length()
        entries = torch.arange(max_entries, dtype=torch.int32, device=num_visible.device)
        entries = entries.where(entries < num_visible[:, None], -1)
        return pool.translator.entry_read_slots(batch.request_indices, entries, self.ratio)


@dataclass(eq=False)
class Attention(v41.Attention):
    head_norm: RMSNorm  # its weights are ones

    def project_queries(self, q_latent: Tensor, batch: Batch) -> Tensor:
        q = linear(q_latent, self.wq_b).unflatten(1, (-1, self.config.head_dim))
        return rmsnorm_rope(q, self.head_norm, batch.positions, self.inv_freq)


@dataclass(eq=False)
class HashMoE(MoE):
    """In the first layers the token names its experts. Their weights still come from the gate."""

    tid2eid: LookedUp[Tensor]  # int64 [vocabulary, topk]

    def route(self, x: Tensor, token_ids: Tensor) -> Routes:
        return route(x, self.router, self.tid2eid[token_ids])


class Block(v41.Block):
    def __call__(
        self,
        streams: Streams,
        selection: Selection,
        batch: Batch,
        pool: DeepseekKVPool,
        writes_kv: bool = True,
    ) -> tuple[Streams, Selection]:
        x = hc_pre_v4(streams, self.hc_attn, self.attn_norm)
        mixes = hc_mixes(streams, self.hc_attn)
        y, selection = self.attn(x, selection, batch, pool, writes_kv)
        streams = hc_post(y, streams, mixes)

        x = hc_pre_v4(streams, self.hc_ffn, self.ffn_norm)
        mixes = hc_mixes(streams, self.hc_ffn)
        streams = hc_post(self.ffn(x, batch), streams, mixes)
        if self.on_output:
            self.on_output(streams.values, batch)
        return streams, selection

    def write_kv(self, streams: Streams, batch: Batch, pool: DeepseekKVPool) -> None:
        self.attn.write_kv(hc_pre_v4(streams, self.hc_attn, self.attn_norm), batch, pool)


@dataclass(eq=False)
class DeepseekV4(v41.DeepseekV41):
    """A tap is a layer's output here, not its input."""

    hc_head: Mixer

    def front(
        self, batch: Batch, pool: DeepseekKVPool, uses_replay_batch: bool
    ) -> v41.StreamsAtCut:
        streams = Streams.from_embedding(self.embed(batch.token_ids), self.config.hc_mult)
        selection = Selection()
        taps = []
        for layer_id, layer in enumerate(self.layers[:-1]):
            streams, selection = layer(streams, selection, batch, pool)
            if layer_id in self.tap_layer_ids:
                taps.append(streams.values.mean(1))
        if uses_replay_batch:
            self.layers[-1].write_kv(streams, batch, pool)
        return v41.StreamsAtCut(tuple(taps), streams.values, streams.pre)

    def back(
        self, state: v41.StreamsAtCut, batch: Batch, pool: DeepseekKVPool, uses_replay_batch: bool
    ) -> BackOutput:
        streams, _ = self.run_cut_layer(state, batch, pool, uses_replay_batch)
        hidden_states = hc_pre_v4(streams, self.hc_head, self.norm)
        taps = (streams.values.mean(1),) if self.config.cut in self.tap_layer_ids else ()
        return BackOutput(hidden_states, taps)
