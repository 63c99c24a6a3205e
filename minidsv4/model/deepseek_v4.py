"""DeepSeek-V4, as what differs from V4.1. Layers share nothing, so the cut is the last and replay is always exact."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Reads
from minidsv4.batch import Batch
from minidsv4.configs.deepseek import DeepseekV4Config, DeepseekV41Config
from minidsv4.kernels.dispatch import beside
from minidsv4.kernels.formats import INDEX, TAILED
from minidsv4.kernels.vectors import Norm, normalize, write
from minidsv4.mem_cache.pools import DeepseekKVPool, Formats
from minidsv4.model import deepseek_v41 as v41
from minidsv4.model.deepseek_v41 import DeepseekV41, Entrance, Layer, Selection, feed_forward, mixer
from minidsv4.model.weights import Weights


class Compressor(v41.Compressor):
    """At ratio 4, groups overlap, and the indexer has a compressor too. Both run as one, with their channels joined."""

    def __init__(self, w: Weights, c: DeepseekV41Config, layer: int) -> None:
        self.layer, self.ratio, self.overlaps = layer, c.ratio(layer), c.selects(layer)
        widths = {"compressor": c.head_dim} | (
            {"indexer.compressor": c.index_head_dim} if self.overlaps else {}
        )
        halves, d, wkv, ape = 1 + self.overlaps, c.hidden_size, [], []
        for name, width in widths.items():
            wkv.append(
                (w / name)
                .dense(d, {"wkv": halves * width, "wgate": halves * width})
                .view(-1, width, d)
            )
            ape.append(
                w.float32(f"{name}.ape", self.ratio, halves * width).view(self.ratio, halves, width)
            )
        self.wkv, self.ape = torch.cat(wkv, 1).flatten(0, 1), torch.cat(ape, 2).flatten(1)
        self.norms = [w.norm(f"{name}.norm", width) for name, width in widths.items()]

    def write(self, x: Tensor, frequencies: Tensor, batch: Batch, pool: DeepseekKVPool) -> None:
        mean, stored = self.averaged(x, batch, pool)
        parts, groups = (
            mean.split([len(norm.weight) for norm in self.norms], 1),
            batch.groups[self.ratio],
        )
        for c, norm, caches in zip(
            parts, self.norms, (pool.entries, pool.index_keys), strict=False
        ):
            write(c[:, None], norm, groups.start, frequencies, caches[self.layer], groups.slot)
        stored()


class Attention(v41.Attention):
    compressor_class = Compressor

    def __init__(
        self, w: Weights, c: DeepseekV41Config, layer: int, backend: AttentionBackend
    ) -> None:
        super().__init__(w, c, layer, backend)
        self.head_norm = Norm(torch.ones(c.head_dim, device=w.source.device), c.rms_norm_eps)

    def queries(self, qr: Tensor) -> Tensor:
        q = super().queries(qr)
        return normalize(q.flatten(0, 1), self.head_norm).view(q.shape)

    def selecting(
        self,
        x: Tensor,
        qr: Tensor,
        earlier: Selection,
        written: Callable[[], None],
        batch: Batch,
        pool: DeepseekKVPool,
    ) -> Callable[[], Selection]:
        if self.compressor and not self.indexer:
            return beside(
                self.every_entry, batch.groups[self.compressor.ratio].visible, batch, pool
            )
        return super().selecting(x, qr, earlier, written, batch, pool)

    def every_entry(self, visible: Tensor, batch: Batch, pool: DeepseekKVPool) -> Selection:
        ratio = self.config.ratio(self.layer)
        most = (
            1 << (batch.longest // ratio).bit_length()
        )  # few sizes, since a backend may plan for each
        entries = torch.arange(most, dtype=torch.int32, device=visible.device)
        slots = pool.translator.entry_reads(
            batch, entries.where(entries < visible[:, None], -1), ratio
        )
        return Selection(Reads(pool.entries[self.layer], slots, visible))


class DeepseekV4(DeepseekV41):
    config: DeepseekV4Config
    unused_tensors = ""
    aliases = DeepseekV41.aliases | {  # as transformers saves them
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
    tap_offset = 1

    def layer(self, w: Weights, index: int) -> Layer:
        c, (count, per_row), by_token = self.config, self.config.experts(index), None
        if index in c.hashed_layers:
            bias, shape = w.empty(count, dtype=torch.float32).zero_(), (c.vocab_size, per_row)
            by_token = w.fill(
                w.empty(*shape, dtype=torch.long),
                "ffn.gate.tid2eid",
                *shape,
                kind="integer",
                spread=count,
            )
        else:
            bias = w.float32("ffn.gate.bias", count)
        ffn = replace(feed_forward(w / "ffn", c, index, bias, normalized=True), by_token=by_token)
        return Layer(w, c, Attention(w / "attn", c, index, self.backend), ffn, own_pre=True)

    def exit(self, w: Weights, norm: Norm | None) -> Entrance:
        return Entrance(norm, mixer(w, self.config, "head", scales=1))

    def formats(self) -> Formats:
        entries = replace(
            TAILED, tail=self.config.qk_rope_head_dim, tail_bytes=self.weights.dtype.itemsize
        )
        return Formats(entries, entries, replace(INDEX, hadamard=True))
