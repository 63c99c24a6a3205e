"""DeepSeek-V4.1 as it is served. `minidsv4/reference/` has the same steps under the same names.

What is new here is the batch of rows, the cache, and ranks. Each rank has some of the heads, and
computes the KV entries and the selection whole. x is a sublayer's input [rows, hidden], and y its
output. Weights have the checkpoint's names. Some of the reference's steps are one operation here:

    reference                          here
    rmsnorm(hc_pre(streams), norm)     hc_pre(streams, norm)
    rmsnorm, apply_rope, round_trip    write_entries, which also stores the entry
    a mask over all entries            the slots to read, in `SparseKV`
    apply_rope(inverse=True)           merge_and_inverse_rope, which also ends a split-KV attention
    grouped_linear                     linear, of an input with an axis for the groups
"""

from dataclasses import dataclass

from torch import Tensor

from minidsv4.attention.base import AttentionBackend
from minidsv4.batch import Batch, Hook
from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.configs.options import ReplayMode
from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.ops.attention import SparseKV, merge_and_inverse_rope
from minidsv4.kernels.ops.hyper_connections import Mixer
from minidsv4.kernels.ops.kv_cache import rmsnorm_and_write_entries
from minidsv4.kernels.ops.linear import linear
from minidsv4.kernels.ops.norm import RMSNorm, rmsnorm
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.ops.rope import apply_rope
from minidsv4.mem_cache.pools import DeepseekKVPool, KVFormats, PoolLayout
from minidsv4.model.base import BackOutput, CutState, Model
from minidsv4.model.layers.compressor import BaseCompressor
from minidsv4.model.layers.engram import Engram
from minidsv4.model.layers.hyper_connections import Streams, hc_mixes, hc_post, hc_pre
from minidsv4.model.layers.indexer import Selection, Selector, sparse_attention
from minidsv4.model.layers.moe import MoE


@dataclass(eq=False)
class Attention:
    config: DeepseekV41Config
    layer_id: int
    backend: AttentionBackend
    tp: TensorParallelGroup
    inv_freq: Tensor
    wq_a_wkv: QuantizedTensor  # both read x, so they are one GEMM
    q_norm: RMSNorm
    kv_norm: RMSNorm
    wq_b: QuantizedTensor
    attn_sink: Tensor
    wo_a: QuantizedTensor
    wo_b: QuantizedTensor
    compressor: BaseCompressor | None  # at a KV source
    indexer: Selector | None  # at an index source

    def __call__(
        self, x: Tensor, selection: Selection, batch: Batch, pool: DeepseekKVPool, writes_kv: bool
    ) -> tuple[Tensor, Selection]:
        config = self.config
        if writes_kv and self.compressor:
            self.compressor(x, batch, pool)
        q_latent, kv = self.project_latents(x)
        if writes_kv:
            q_latent = self.norm_q_and_write_window_kv(q_latent, kv, batch, pool)
        else:
            q_latent = rmsnorm(q_latent, self.q_norm)

        if self.indexer:
            selection = self.indexer(x, q_latent, selection, batch, pool)
        q = self.project_queries(q_latent, batch)  # [rows, heads, head_dim]

        # A layer after the cut has entries only from the replay start on.
        is_after_cut = self.layer_id > config.cut
        window_slots = batch.replay_window_read_slots if is_after_cut else batch.window_read_slots
        window = SparseKV(pool.window_kv[self.layer_id], window_slots)
        selected = selection.kv if config.compress_ratio(self.layer_id) else None
        splits = sparse_attention(self.backend, q, window, selected, self.attn_sink)
        heads = merge_and_inverse_rope(splits, batch.positions, self.inv_freq)  # as q

        head_groups = heads.view(len(x), config.o_groups // self.tp.world_size, -1)
        y = linear(linear(head_groups, self.wo_a), self.wo_b)
        return self.tp.all_reduce(y), selection

    def write_kv(self, x: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        """Write all that the layer caches, and attend to nothing."""
        if self.compressor:
            self.compressor.write(x, batch, pool)
        q_latent, kv = self.project_latents(x)  # q_latent is wasted, but saves a weight layout
        self.norm_q_and_write_window_kv(q_latent, kv, batch, pool)

    def project_latents(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """q_latent [rows, q_lora_rank] and kv [rows, head_dim], before their norms."""
        sizes = [self.config.q_lora_rank, self.config.head_dim]
        q_latent, kv = linear(x, self.wq_a_wkv).split(sizes, 1)
        return q_latent, kv

    def norm_q_and_write_window_kv(
        self, q_latent: Tensor, kv: Tensor, batch: Batch, pool: DeepseekKVPool
    ) -> Tensor:
        cache = pool.window_kv[self.layer_id]
        slots = batch.window_write_slots
        return rmsnorm_and_write_entries(
            q_latent, self.q_norm, kv, self.kv_norm, batch.positions, self.inv_freq, cache, slots
        )

    def project_queries(self, q_latent: Tensor, batch: Batch) -> Tensor:
        q = linear(q_latent, self.wq_b).unflatten(1, (-1, self.config.head_dim))
        return apply_rope(q, batch.positions, self.inv_freq)


@dataclass(eq=False)
class Block:
    attn: Attention
    ffn: MoE
    attn_norm: RMSNorm
    ffn_norm: RMSNorm
    hc_attn: Mixer
    hc_ffn: Mixer
    on_output: Hook | None = None

    def __call__(
        self,
        streams: Streams,
        selection: Selection,
        batch: Batch,
        pool: DeepseekKVPool,
        writes_kv: bool = True,
    ) -> tuple[Streams, Selection]:
        # `hc_pre` comes first, so that it can share a kernel with the `hc_post` before it.
        x = hc_pre(streams, self.attn_norm)
        mixes = hc_mixes(streams, self.hc_attn)
        y, selection = self.attn(x, selection, batch, pool, writes_kv)
        streams = hc_post(y, streams, mixes)

        x = hc_pre(streams, self.ffn_norm)
        mixes = hc_mixes(streams, self.hc_ffn)
        streams = hc_post(self.ffn(x, batch), streams, mixes)
        if self.on_output:
            self.on_output(streams.values, batch)
        return streams, selection

    def write_kv(self, streams: Streams, batch: Batch, pool: DeepseekKVPool) -> None:
        """The cut-layer KV write."""
        self.attn.write_kv(hc_pre(streams, self.attn_norm), batch, pool)


@dataclass(frozen=True)
class StreamsAtCut(CutState):
    """The cut layer's input. No selection crosses the cut, since that layer makes its own."""

    values: Tensor  # [rows, hc_mult, hidden]
    pre: Tensor  # float32 [rows, hc_mult]


@dataclass(eq=False)
class DeepseekV41(Model[DeepseekKVPool, StreamsAtCut]):
    config: DeepseekV41Config
    layers: list[Block]
    engrams: dict[int, Engram]  # by layer
    norm: RMSNorm
    kv_formats: KVFormats
    tap_layer_ids: list[int]  # none unless DSpark is on

    def front(self, batch: Batch, pool: DeepseekKVPool, uses_replay_batch: bool) -> StreamsAtCut:
        cut = self.config.cut
        ngrams = self.lookup_ngrams(range(cut + 1), batch)
        streams = Streams.from_embedding(self.embed(batch.token_ids), self.config.hc_mult)
        selection = Selection()
        taps: list[Tensor] = []
        for layer_id in range(cut):
            streams = self.add_engram_and_tap(layer_id, streams, ngrams, taps)
            streams, selection = self.layers[layer_id](streams, selection, batch, pool)

        streams = self.add_engram_and_tap(cut, streams, ngrams, taps)
        if uses_replay_batch:
            self.layers[cut].write_kv(streams, batch, pool)
        return StreamsAtCut(tuple(taps), streams.values, streams.pre)

    def back(
        self, state: StreamsAtCut, batch: Batch, pool: DeepseekKVPool, uses_replay_batch: bool
    ) -> BackOutput:
        later_layer_ids = range(self.config.cut + 1, len(self.layers))
        ngrams = self.lookup_ngrams(later_layer_ids, batch)
        streams, selection = self.run_cut_layer(state, batch, pool, uses_replay_batch)
        taps: list[Tensor] = []
        for layer_id in later_layer_ids:
            streams = self.add_engram_and_tap(layer_id, streams, ngrams, taps)
            streams, selection = self.layers[layer_id](streams, selection, batch, pool)
        return BackOutput(hc_pre(streams, self.norm), tuple(taps))

    def run_cut_layer(
        self, state: StreamsAtCut, batch: Batch, pool: DeepseekKVPool, uses_replay_batch: bool
    ) -> tuple[Streams, Selection]:
        layer = self.layers[self.config.cut]
        if not uses_replay_batch:
            return layer(Streams(state.values, state.pre), Selection(), batch, pool)
        # `front` has written this layer's KV for all rows, and only the replay rows go on.
        streams = Streams(state.values[batch.row_indices], state.pre[batch.row_indices])
        return layer(streams, Selection(), batch, pool, writes_kv=False)

    def lookup_ngrams(self, layer_ids: range, batch: Batch) -> dict[int, Tensor]:
        """Engram's embeddings, by layer. They depend on the tokens alone."""
        return {
            layer_id: engram.lookup(batch.token_history)
            for layer_id, engram in self.engrams.items()
            if layer_id in layer_ids
        }

    def add_engram_and_tap(
        self, layer_id: int, streams: Streams, ngrams: dict[int, Tensor], taps: list[Tensor]
    ) -> Streams:
        """What comes before a layer. A tap is the layer's input, and is appended to `taps`."""
        if layer_id in self.engrams:
            streams = self.engrams[layer_id](streams, ngrams[layer_id])
        if layer_id in self.tap_layer_ids:
            taps.append(streams.values.mean(1))
        return streams

    def replay_start(self, mode: ReplayMode, prompt_length: int) -> int:
        if mode == "off":
            return 0
        window = self.config.sliding_window
        num_rows = window  # DSpark needs the taps of a whole window
        if mode == "exact":
            # Each layer after the cut lets a row see window - 1 positions further back.
            num_later_layers = len(self.layers) - 1 - self.config.cut
            num_rows = max(window, 1 + num_later_layers * (window - 1))
        return max(0, prompt_length - num_rows)

    @property
    def token_history_length(self) -> int:
        return self.config.engram_max_ngram_size

    def create_pool(self, layout: PoolLayout, num_draft_layers: int) -> DeepseekKVPool:
        state_channels = {
            layer_id: layer.attn.compressor.state_channels
            for layer_id, layer in enumerate(self.layers)
            if layer.attn.compressor
        }
        num_layers = len(self.layers) + num_draft_layers
        return DeepseekKVPool(layout, self.config, num_layers, self.kv_formats, state_channels)
