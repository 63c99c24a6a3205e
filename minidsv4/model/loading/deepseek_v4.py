"""DeepSeek-V4's tensors, as what differs from V4.1's."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from minidsv4.configs.deepseek_v4 import INDEXED_RATIO, DeepseekV4Config
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.model import deepseek_v41 as v41
from minidsv4.model.deepseek_v4 import (
    Attention,
    Block,
    Compressor,
    DeepseekV4,
    HashMoE,
    SelectAll,
    kv_formats,
)
from minidsv4.model.layers.indexer import Selector
from minidsv4.model.layers.moe import MoE
from minidsv4.model.loading.deepseek_v41 import DeepseekV41Loader
from minidsv4.model.loading.sources import TensorSpec
from minidsv4.model.loading.weights import WeightLoader


class DeepseekV4Loader(DeepseekV41Loader):
    config: DeepseekV4Config

    aliases: ClassVar = DeepseekV41Loader.aliases | {  # as transformers saves them
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }
    unused_tensors = ()

    def load_model(self, layers: list[v41.Block]) -> DeepseekV4:
        formats = kv_formats(self.config.qk_rope_head_dim, self.weights.dtype)
        model = replace(super().load_model(layers), kv_formats=formats)
        hc_head = self.load_mixer(self.root, "hc_head", only_pre=True)
        return DeepseekV4(**vars(model), hc_head=hc_head)

    def load_block(self, loader: WeightLoader, layer_id: int) -> Block:
        return Block(**vars(super().load_block(loader, layer_id)))

    def load_attention(self, loader: WeightLoader, layer_id: int) -> Attention:
        attention = super().load_attention(loader, layer_id)
        ones = torch.ones(self.config.head_dim, device=loader.device)
        return Attention(**vars(attention), head_norm=RMSNorm(ones, loader.norm_eps))

    def load_compressor(
        self, loader: WeightLoader, layer_id: int, inv_freq: Tensor
    ) -> Compressor | None:
        config = self.config
        ratio = config.compress_ratio(layer_id)
        if not ratio:
            return None
        widths = {"compressor": config.head_dim}
        num_halves = 1
        index_norm = None
        if ratio == INDEXED_RATIO:
            widths["indexer.compressor"] = config.index_head_dim
            num_halves = 2  # a position gives one half to its own group, and one to the next
            index_norm = loader.rmsnorm("indexer.compressor.norm", config.index_head_dim)

        # The two compressors' channels are joined within each half, of values and gates alike.
        weights = []
        apes = []
        for name, width in widths.items():
            channels = num_halves * width
            projections = {f"{name}.wkv": channels, f"{name}.wgate": channels}
            weight = loader.linear_unquantized(config.hidden_size, projections)
            weights.append(weight.view(2 * num_halves, width, config.hidden_size))
            ape = loader.float32(f"{name}.ape", ratio, channels)
            apes.append(ape.view(ratio, num_halves, width))
        return Compressor(
            layer_id=layer_id,
            ratio=ratio,
            inv_freq=inv_freq,
            wkv_wgate=torch.cat(weights, 1).flatten(0, 1),
            ape=torch.cat(apes, 2).flatten(1),
            norm=loader.rmsnorm("compressor.norm", config.head_dim),
            index_norm=index_norm,
        )

    def load_indexer(
        self, loader: WeightLoader, layer_id: int, inv_freq: Tensor
    ) -> Selector | None:
        ratio = self.config.compress_ratio(layer_id)
        if ratio > INDEXED_RATIO:
            return SelectAll(layer_id, ratio)
        return super().load_indexer(loader, layer_id, inv_freq)

    def load_moe(self, loader: WeightLoader, layer_id: int) -> MoE:
        config = self.config
        num_experts = config.num_experts(layer_id)
        if layer_id not in config.hash_layer_ids:
            bias = loader.float32("gate.bias", num_experts)
            return self.load_experts(loader, layer_id, bias, renormalize=True)
        shape = (config.vocab_size, config.experts_per_token(layer_id))
        spec = TensorSpec("gate.tid2eid", shape, "integer", bound=num_experts)
        tid2eid = loader.read(spec, torch.int64)
        no_bias = torch.zeros(num_experts, device=loader.device)
        moe = self.load_experts(loader, layer_id, no_bias, renormalize=True)
        return HashMoE(**vars(moe), tid2eid=tid2eid)
