"""gpt-oss's tensors: Llama's, with attention sinks, and with experts that ranks share out."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.configs.llama import GptOssConfig
from minidsv4.kernels.ops.linear import SwiGLU
from minidsv4.kernels.ops.moe import ExpertWeights, Router
from minidsv4.kernels.ops.quantization import MXFP4, UNQUANTIZED, QuantizedTensor
from minidsv4.kernels.sizes import cdiv
from minidsv4.model.layers.moe import MoE
from minidsv4.model.llama import Attention
from minidsv4.model.loading.llama import LlamaLoader
from minidsv4.model.loading.sources import TensorSpec
from minidsv4.model.loading.weights import WeightLoader, scales_spec, values_spec


def _padded(size: int) -> int:
    """The kernels take channels 128 at a time, and the release has 2,880. The padding is zeros."""
    return cdiv(size, 128) * 128


class GptOssLoader(LlamaLoader):
    config: GptOssConfig

    def load_attention(self, loader: WeightLoader, layer_id: int) -> Attention:
        attn_sink = loader.column_parallel().float32("sinks", self.config.num_attention_heads)
        return replace(super().load_attention(loader, layer_id), attn_sink=attn_sink)

    def load_ffn(self, loader: WeightLoader, layer_id: int) -> MoE:
        config = self.config
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        num_experts = config.num_local_experts
        gate = loader.linear_unquantized(hidden_size, {"router": num_experts})
        router = Router(
            gate=F.pad(gate, (0, _padded(hidden_size) - hidden_size)),
            bias=loader.float32("router.bias", num_experts),
            topk=config.num_experts_per_tok,
            local_experts=loader.tp.shard(num_experts),
            scoring="softmax",
        )

        experts = loader.scope("experts").column_parallel()  # their first axis counts experts
        gate_up, gate_up_bias = self._load_stack(
            experts,
            "gate_up_proj",
            in_features=hidden_size,
            out_features=2 * intermediate_size,
            padded_out_features=2 * _padded(intermediate_size),
        )
        down, down_bias = self._load_stack(
            experts,
            "down_proj",
            in_features=intermediate_size,
            out_features=hidden_size,
            padded_out_features=_padded(hidden_size),
        )
        unpadded_expert = QuantizedTensor.empty(
            (3 * intermediate_size, hidden_size), down.format, loader.dtype, torch.device("meta")
        )
        routed = ExpertWeights(gate_up, down)
        cache = self.expert_cache.layers[layer_id] if self.expert_cache else None
        if cache:
            cache.load([routed])
            routed = cache.weights
        return MoE(
            router=router,
            routed=replace(routed, gate_up_bias=gate_up_bias, down_bias=down_bias),
            shared=None,
            activation=SwiGLU(config.swiglu_limit, config.swiglu_alpha, up_shift=1.0),
            tp=loader.tp,
            expert_bytes=unpadded_expert.nbytes,
            cache=cache,
        )

    def _load_stack(
        self,
        loader: WeightLoader,
        name: str,
        in_features: int,
        out_features: int,
        padded_out_features: int,
    ) -> tuple[QuantizedTensor, Tensor]:
        """One projection of this rank's experts, padded, and its bias."""
        num_experts = self.config.num_local_experts
        bias = loader.float32(f"{name}_bias", num_experts, out_features)
        bias = F.pad(bias, (0, padded_out_features - out_features)).to(loader.dtype)

        shape = (len(bias), padded_out_features, _padded(in_features))
        format = MXFP4 if self.config.quantization_config else UNQUANTIZED
        stack = QuantizedTensor.empty(shape, format, loader.dtype, loader.device)
        data = stack.data.zero_()[:, :out_features]
        scale = stack.scale.zero_()[:, :out_features]
        if format == UNQUANTIZED:  # stored as [experts, in, out]
            spec = TensorSpec(name, (num_experts, in_features, out_features), std=in_features**-0.5)
            loader.read_into(data[..., :in_features].mT, spec)
            return stack, bias

        # Stored in blocks of 32 values, which are 16 bytes.
        num_blocks = in_features // 32
        blocks_shape = (num_experts, out_features, num_blocks)
        blocks = data[..., : num_blocks * 16].unflatten(2, (num_blocks, 16))
        loader.read_into(blocks, values_spec(f"{name}_blocks", (*blocks_shape, 16), "e2m1"))
        spec = scales_spec(f"{name}_scales", blocks_shape, "e2m1", in_features)
        loader.read_into(scale[..., :num_blocks], spec)
        return stack, bias
