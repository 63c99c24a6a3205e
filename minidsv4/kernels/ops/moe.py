"""Mixture of experts: routing, and the experts' GEMMs.

A *pair* is a row with one of its experts: pair `row * topk + i` has the row's i-th expert.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.linear import (
    MAX_REMEMBERED_BYTES,
    SwiGLU,
    dequantize_weight,
    linear_float32,
    swiglu,
)
from minidsv4.kernels.ops.quantization import QuantizedTensor


@dataclass(frozen=True)
class Router:
    """With sqrtsoftplus the bias sways only the choice. With softmax it is part of the logits."""

    gate: Tensor  # [experts, hidden]
    bias: Tensor  # float32 [experts]
    topk: int
    local_experts: range  # those that this rank holds
    scoring: Literal["sqrtsoftplus", "softmax"]
    renormalize: bool = True  # whether a row's weights are divided by their sum
    scaling_factor: float = 1.0


@dataclass(frozen=True)
class Routes:
    local_ids: Tensor  # int32 [rows, topk] the experts, counted from this rank's first
    topk_weights: Tensor  # float32 [rows, topk]; 0 for another rank's expert
    counts: Tensor  # int32 [local experts] the pairs that each has
    pairs: Tensor  # int32 [local experts, capacity] those pairs in any order, then anything
    density: float  # topk / experts: the share of the rows that an expert gets on average


@dataclass(frozen=True)
class ExpertWeights:
    """One expert; or a stack of them, with a first axis more."""

    gate_up: QuantizedTensor  # [2 · intermediate, hidden], gate and up rows alternating
    down: QuantizedTensor  # [hidden, intermediate]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    # int32 [experts]: each one's index in `gate_up` and `down`, if those are a cache. The biases
    # are always in the experts' order.
    slots: Tensor | None = None


@dataclass(frozen=True)
class MoEOutput:
    """shared + Σᵢ topk_weightsᵢ routedᵢ. The sum is left to the kernel that reads it next."""

    routed: Tensor  # [rows, topk, hidden]; anything, NaN included, where the weight is 0
    topk_weights: Tensor  # float32 [rows, topk]
    shared: Tensor | None  # [rows, hidden]

    @property
    def is_cuda(self) -> bool:
        return self.routed.is_cuda


SublayerOutput = Tensor | MoEOutput  # stands for [rows, hidden]


def to_float32(y: SublayerOutput) -> Tensor:
    if isinstance(y, Tensor):
        return y.float()
    weights = y.topk_weights[..., None]
    total = (y.routed.float().where(weights != 0, 0) * weights).sum(1)
    return total if y.shared is None else y.shared + total


@custom_op
def moe_sum(y: MoEOutput) -> Tensor:
    """[rows, hidden], in the activations' type."""
    return to_float32(y).to(y.routed.dtype)


@custom_op
def route(x: Tensor, router: Router, topk_ids: Tensor | None = None) -> Routes:
    """Choose the experts of x [rows, hidden]. Of equal scores the earlier expert wins.

    `topk_ids`, int64 [rows, topk], names them instead, and may name one twice.
    """
    logits = linear_float32(x, router.gate)
    if router.scoring == "softmax":
        biased = logits + router.bias
        scores = biased.softmax(1)
    else:
        scores = F.softplus(logits).sqrt()
        biased = scores + router.bias

    capacity = len(x) if topk_ids is None else topk_ids.numel()
    if topk_ids is None:
        topk_ids = biased.sort(descending=True, stable=True).indices[:, : router.topk]
    topk_weights = scores.gather(1, topk_ids)
    if router.renormalize:
        topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)

    local = torch.arange(router.local_experts.start, router.local_experts.stop, device=x.device)
    has_pair = topk_ids.flatten() == local[:, None]  # [local experts, pairs]
    is_local = has_pair.any(0).view(topk_ids.shape)
    pairs = has_pair.sort(descending=True, stable=True).indices[:, :capacity]
    return Routes(
        local_ids=(topk_ids - router.local_experts.start).int(),
        topk_weights=topk_weights * router.scaling_factor * is_local,
        counts=has_pair.sum(1).int(),
        pairs=pairs.int().contiguous(),
        density=router.topk / len(router.gate),
    )


def _expert_linear(
    x: Tensor, stack: QuantizedTensor, biases: Tensor | None, expert: int, slots: Tensor | None
) -> Tensor:
    if slots is not None:  # a cache changes, so it must not be remembered
        weight = stack[int(slots[expert])].dequantize()
    elif stack.nbytes <= MAX_REMEMBERED_BYTES:
        weight = dequantize_weight(stack)[expert]
    else:
        weight = stack[expert].dequantize()
    return F.linear(x, weight, None if biases is None else biases[expert].float())


@custom_op
def fused_experts(
    x: Tensor,
    routes: Routes,
    routed: ExpertWeights,
    activation: SwiGLU,
    gemms_since_routing: int = 0,
) -> Tensor:
    """Each pair of x [rows, hidden] through its local expert: `MoEOutput.routed`.

    As in `linear`, the kernels round bfloat16 rows to FP8. `gemms_since_routing` changes no
    value: see `Routing` in `kernels/gemm.py`.
    """
    num_rows, topk = routes.topk_weights.shape
    routed_out = x.new_empty(num_rows * topk, routed.down.data.shape[1])
    for expert, count in enumerate(routes.counts.tolist()):
        if not count:
            continue
        pairs = routes.pairs[expert, :count]
        inputs = x[pairs // topk].float()
        gate_up = _expert_linear(inputs, routed.gate_up, routed.gate_up_bias, expert, routed.slots)
        intermediate = swiglu(gate_up, activation)
        down = _expert_linear(intermediate, routed.down, routed.down_bias, expert, routed.slots)
        routed_out[pairs] = down.to(x.dtype)
    return routed_out.view(num_rows, topk, -1)
