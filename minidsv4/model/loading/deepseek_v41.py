"""DeepSeek-V4.1's tensors.

Ranks share out the heads with their output groups, the routed experts, the shared expert's
channels, Engram's columns and the vocabulary. Every rank has all of the rest.
"""

import math
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.kernels.ops.hyper_connections import Mixer
from minidsv4.kernels.ops.linear import SwiGLU
from minidsv4.kernels.ops.moe import ExpertWeights, Router
from minidsv4.kernels.ops.quantization import COMPRESSED_FORMAT, INDEX_FORMAT, WINDOW_FORMAT
from minidsv4.mem_cache.pools import KVFormats
from minidsv4.model.deepseek_v41 import Attention, Block, DeepseekV41
from minidsv4.model.layers.compressor import BaseCompressor, Compressor
from minidsv4.model.layers.engram import Engram
from minidsv4.model.layers.indexer import Indexer, Selector
from minidsv4.model.layers.moe import MoE
from minidsv4.model.layers.rope import rope_inv_freq
from minidsv4.model.loading.base import ModelLoader
from minidsv4.model.loading.engram import load_engram, load_token_classes
from minidsv4.model.loading.weights import WeightLoader, load_vocab

EXPERTS_LOADED_AT_ONCE = 16  # into an expert cache, beside which a whole layer's may not fit


class DeepseekV41Loader(ModelLoader[DeepseekV41Config]):
    aliases: ClassVar = {
        r"markov_head\.markov_w1": "markov_head.embed",
        r"markov_head\.markov_w2": "markov_head.head",
    }
    unused_tensors: ClassVar[tuple[str, ...]] = (  # for images
        r"(vision|aligner)\..*",
        r"image_.*",
        r".*\.gate\.bias_vl",
    )

    @property
    def root(self) -> WeightLoader:
        quantization = self.config.quantization_config
        block = quantization.weight_block_size if quantization else None
        return replace(self.weights, fp8_block=block)

    def load_layer(self, layer_id: int) -> Block:
        return self.load_block(self.root.scope(f"layers.{layer_id}"), layer_id)

    def load_model(self, layers: list[Block]) -> DeepseekV41:
        config = self.config
        embed, head = load_vocab(self.root, config, "embed", "head")
        return DeepseekV41(
            embed=embed,
            head=head,
            config=config,
            engrams=self.load_engrams(),
            layers=layers,
            norm=self.root.rmsnorm("norm", config.hidden_size),
            kv_formats=KVFormats(WINDOW_FORMAT, COMPRESSED_FORMAT, INDEX_FORMAT),
            tap_layer_ids=config.dspark_target_layer_ids if self.with_drafter else [],
        )

    def load_engrams(self) -> dict[int, Engram]:
        if not self.config.engram_layer_ids:
            return {}
        classes = load_token_classes(self.root, self.config, self.tokenizer_folder)
        engrams = {}
        for layer_id in self.config.engram_layer_ids:
            loader = self.root.scope(f"layers.{layer_id}.engram")
            engrams[layer_id] = load_engram(
                loader, self.config, layer_id, classes, self.engram_memory, self.max_rows
            )
        return engrams

    def load_block(self, loader: WeightLoader, layer_id: int) -> Block:
        return Block(
            attn=self.load_attention(loader.scope("attn"), layer_id),
            ffn=self.load_moe(loader.scope("ffn"), layer_id),
            attn_norm=loader.rmsnorm("attn_norm", self.config.hidden_size),
            ffn_norm=loader.rmsnorm("ffn_norm", self.config.hidden_size),
            hc_attn=self.load_mixer(loader, "hc_attn"),
            hc_ffn=self.load_mixer(loader, "hc_ffn"),
        )

    def load_mixer(self, loader: WeightLoader, name: str, only_pre: bool = False) -> Mixer:
        config = self.config
        n = config.hc_mult
        inputs = n * config.hidden_size
        outputs = n if only_pre else 2 * n + n * n
        return Mixer(
            fn=loader.float32(f"{name}_fn", outputs, inputs, std=inputs**-0.5),
            base=loader.float32(f"{name}_base", outputs),
            scale=loader.float32(f"{name}_scale", 1 if only_pre else 3, mean=0.5),
            norm_eps=config.rms_norm_eps,
            eps=config.hc_eps,
            sinkhorn_iters=config.hc_sinkhorn_iters,
        )

    def load_attention(self, loader: WeightLoader, layer_id: int) -> Attention:
        config = self.config
        heads = loader.column_parallel()
        q_size = config.num_attention_heads * config.head_dim
        o_size = config.o_groups * config.o_lora_rank
        latents = {"wq_a": config.q_lora_rank, "wkv": config.head_dim}
        inv_freq = self.inv_freq(layer_id).to(loader.device)
        return Attention(
            config=config,
            layer_id=layer_id,
            backend=self.backend,
            tp=loader.tp,
            inv_freq=inv_freq,
            wq_a_wkv=loader.linear(config.hidden_size, latents),
            q_norm=loader.rmsnorm("q_norm", config.q_lora_rank),
            kv_norm=loader.rmsnorm("kv_norm", config.head_dim),
            wq_b=heads.linear(config.q_lora_rank, {"wq_b": q_size}),
            attn_sink=heads.float32("attn_sink", config.num_attention_heads),
            wo_a=heads.linear(q_size // config.o_groups, {"wo_a": o_size}),
            wo_b=loader.row_parallel().linear(o_size, {"wo_b": config.hidden_size}),
            compressor=self.load_compressor(loader, layer_id, inv_freq),
            indexer=self.load_indexer(loader, layer_id, inv_freq),
        )

    def inv_freq(self, layer_id: int) -> Tensor:
        """A layer with compressed entries uses their frequencies for its window too."""
        config = self.config
        rope_dim = config.qk_rope_head_dim
        if config.compress_ratio(layer_id):
            return rope_inv_freq(rope_dim, config.compress_rope_theta, config.rope_scaling)
        return rope_inv_freq(rope_dim, config.rope_theta)

    def load_compressor(
        self, loader: WeightLoader, layer_id: int, inv_freq: Tensor
    ) -> BaseCompressor | None:
        config = self.config
        if layer_id not in config.kv_source_layer_ids:
            return None
        ratio = config.compress_ratio(layer_id)
        projections = {"compressor.wkv": config.head_dim}
        if ratio > 1:
            projections["compressor.wgate"] = config.head_dim
        return Compressor(
            layer_id=layer_id,
            ratio=ratio,
            inv_freq=inv_freq,
            wkv_wgate=loader.linear_unquantized(config.hidden_size, projections),
            norm=loader.rmsnorm("compressor.norm", config.head_dim),
            wk=loader.linear_unquantized(config.head_dim, {"indexer.wk": config.index_head_dim}),
            k_norm=loader.rmsnorm("indexer.k_norm", config.index_head_dim),
        )

    def load_indexer(
        self, loader: WeightLoader, layer_id: int, inv_freq: Tensor
    ) -> Selector | None:
        config = self.config
        if layer_id not in config.index_source_layer_ids:
            return None
        loader = loader.scope("indexer")
        num_heads = config.index_n_heads
        return Indexer(
            config=config,
            layer_id=layer_id,
            inv_freq=inv_freq,
            wq_b=loader.linear(config.q_lora_rank, {"wq_b": num_heads * config.index_head_dim}),
            weights_proj=loader.linear_unquantized(config.hidden_size, {"weights_proj": num_heads}),
        )

    def load_moe(self, loader: WeightLoader, layer_id: int) -> MoE:
        bias = loader.float32("gate.bias", self.config.num_experts(layer_id))
        renormalize = self.config.norm_topk_prob and self.config.experts_per_token(layer_id) > 1
        return self.load_experts(loader, layer_id, bias, renormalize)

    def load_experts(
        self, loader: WeightLoader, layer_id: int, bias: Tensor, renormalize: bool
    ) -> MoE:
        config = self.config
        hidden_size = config.hidden_size
        intermediate_size = config.moe_intermediate_size
        num_experts = config.num_experts(layer_id)
        local_experts = loader.tp.shard(num_experts)
        router = Router(
            gate=loader.linear_unquantized(hidden_size, {"gate": num_experts}),
            bias=bias,
            topk=config.experts_per_token(layer_id),
            local_experts=local_experts,
            scoring="sqrtsoftplus",
            renormalize=renormalize,
            scaling_factor=config.routed_scaling_factor,
        )
        experts = loader.scope("experts")

        def load_stacks(ids: range) -> ExpertWeights:
            return ExpertWeights(
                gate_up=experts.expert_stack(ids, hidden_size, intermediate_size, ["w1", "w3"]),
                down=experts.expert_stack(ids, intermediate_size, hidden_size, ["w2"]),
            )

        cache = self.expert_cache.layers[layer_id] if self.expert_cache else None
        if cache:
            starts = range(0, len(local_experts), EXPERTS_LOADED_AT_ONCE)
            cache.load(load_stacks(local_experts[i : i + EXPERTS_LOADED_AT_ONCE]) for i in starts)
        routed = cache.weights if cache else load_stacks(local_experts)
        return MoE(
            router=router,
            routed=routed,
            shared=self.load_shared_expert(loader.scope("shared_experts")),
            activation=SwiGLU(limit=config.swiglu_limit or math.inf),
            tp=loader.tp,
            expert_bytes=routed.gate_up[0].nbytes + routed.down[0].nbytes,
            cache=cache,
        )

    def load_shared_expert(self, loader: WeightLoader) -> ExpertWeights | None:
        """Ranks take whole pieces of its channels, so a rank may get none."""
        hidden_size = self.config.hidden_size
        intermediate_size = self.config.moe_intermediate_size
        # The kernels take channels 128 at a time, and a piece must not split a block of scales.
        piece_size = math.lcm(128, loader.fp8_block[1] if loader.fp8_block else 1)
        num_pieces = intermediate_size // math.gcd(intermediate_size, piece_size)
        gate_and_up = {"w1": intermediate_size, "w3": intermediate_size}
        gate_up = loader.column_parallel(num_pieces).linear(
            hidden_size, gate_and_up, interleave=True
        )
        down = loader.row_parallel(num_pieces).linear(intermediate_size, {"w2": hidden_size})
        return ExpertWeights(gate_up, down) if len(gate_up.data) else None
