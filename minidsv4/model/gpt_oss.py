"""gpt-oss: Llama's stack with window layers between the full ones, sinks, and experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.attention.base import AttentionBackend
from minidsv4.configs.llama import GptOssConfig
from minidsv4.kernels.experts import Expert, Router
from minidsv4.kernels.formats import FP4_WEIGHT, PLAIN, Packed
from minidsv4.kernels.linear import Gating
from minidsv4.model.experts import Experts
from minidsv4.model.llama import Attention, Layer, Llama
from minidsv4.model.weights import Weights


def padded(width: int) -> int:
    """The kernels take channels 128 at a time, and the release has 2,880."""
    return -(-width // 128) * 128


def projection(
    w: Weights, c: GptOssConfig, name: str, inputs: int, outputs: int, rows: int
) -> tuple[Packed, Tensor]:
    """Of this rank's experts, with zeros up to so many `rows` and to the padded inputs; and its bias."""
    count, own, format = (
        c.num_local_experts,
        w.divided(0),
        FP4_WEIGHT if c.quantization_config else PLAIN,
    )
    bias = F.pad(own.float32(f"{name}_bias", count, outputs), (0, rows - outputs)).to(w.dtype)
    stack = Packed.empty((len(bias), rows, padded(inputs)), format, w.dtype, w.source.device)
    data, scale = stack.data.zero_()[:, :outputs], stack.scale.zero_()[:, :outputs]
    if format == PLAIN:
        own.fill(data[..., :inputs].mT, name, count, inputs, outputs, spread=inputs**-0.5)
    else:
        blocks = count, outputs, inputs // 32
        own.fill_bytes(
            data[..., : inputs // 2].unflatten(2, (-1, 16)),
            f"{name}_blocks",
            *blocks,
            16,
            kind="e2m1",
        )
        own.fill_bytes(
            scale[..., : inputs // 32],
            f"{name}_scales",
            *blocks,
            kind="e8m0",
            width=inputs,
            of="e2m1",
        )
    return stack, bias


def feed_forward(w: Weights, c: GptOssConfig) -> Experts:
    d, inner, count = c.hidden_size, c.intermediate_size, c.num_local_experts
    gate, bias = (
        F.pad(w.dense(d, {"router": count}), (0, padded(d) - d)),
        w.float32("router.bias", count),
    )
    gate_up, gate_up_bias = projection(
        w / "experts", c, "gate_up_proj", d, 2 * inner, 2 * padded(inner)
    )
    down, down_bias = projection(w / "experts", c, "down_proj", inner, d, padded(d))
    return Experts(
        Router(gate, bias, c.num_experts_per_tok, w.ranks.shard(count), softmax=True),
        Expert(gate_up, down, gate_up_bias, down_bias),
        Gating(c.swiglu_limit, c.swiglu_alpha, shift=1.0),
        w.ranks,
        Packed.empty((3 * inner, d), down.format, w.dtype, torch.device("meta")).nbytes,
    )


class GptOss(Llama):
    config: GptOssConfig

    def layer(self, w: Weights, index: int, backend: AttentionBackend) -> Layer:
        c = self.config
        attn = Attention(w / "self_attn", c, index, backend, sinks=True)
        return Layer(w, c.hidden_size, attn, feed_forward(w / "mlp", c), padded(c.hidden_size))
