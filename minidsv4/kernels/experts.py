"""Routed experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.linear import SMALL_WEIGHT_BYTES, Gating, expanded, linear_float32, swiglu


@dataclass(frozen=True)
class Router:
    """Scores are √softplus of the gate's logits, and the bias only sways the choice; or the softmax of their sum."""

    gate: Tensor
    bias: Tensor
    per_row: int
    own: range  # the experts that this rank holds
    softmax: bool = False
    normalized: bool = True
    factor: float = 1.0


@dataclass(frozen=True)
class Routes:
    """Pair number `row * per_row + i` is a row with its i-th expert."""

    weight: Tensor  # [rows, per_row] float32; 0 for another rank's expert
    count: Tensor  # [own experts] how many pairs each has
    pairs: Tensor  # [own experts, most] those pairs, in any order; the rest is undefined
    share: float  # of the rows, that an expert gets on average


@fused
def route(x: Tensor, router: Router, given: Tensor | None = None) -> Routes:
    """`given` [rows, per_row] names the experts in place of their scores, maybe one twice."""
    logits, own = (
        linear_float32(x, router.gate),
        torch.arange(router.own.start, router.own.stop, device=x.device),
    )
    score = (logits + router.bias).softmax(1) if router.softmax else F.softplus(logits).sqrt()
    merit = (logits if router.softmax else score) + router.bias
    chosen = (
        merit.sort(descending=True, stable=True).indices[:, : router.per_row]
        if given is None
        else given
    )
    weight = score.gather(1, chosen)
    if router.normalized:
        weight = weight / (weight.sum(1, keepdim=True) + 1e-20)
    member = chosen.flatten() == own[:, None]
    pairs = member.sort(descending=True, stable=True).indices[
        :, : len(x) if given is None else None
    ]
    weight = weight * router.factor * member.any(0).view(weight.shape)
    return Routes(
        weight, member.sum(1).int(), pairs.int().contiguous(), router.per_row / len(router.gate)
    )


class Expert(NamedTuple):
    """Or a stack of them."""

    gate_up: Packed  # their rows interleaved
    down: Packed
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def _through(x: Tensor, weights: Packed, biases: Tensor | None, expert: int) -> Tensor:
    matrix = (
        expanded(weights)[expert]
        if weights.nbytes <= SMALL_WEIGHT_BYTES
        else weights[expert].unpack()
    )
    return F.linear(x, matrix, None if biases is None else biases[expert].float())


@fused
def experts(x: Tensor, routes: Routes, stack: Expert, gating: Gating, settled: bool) -> Tensor:
    """Each pair's output [rows, per_row, width], undefined for another rank's expert.

    The routes are `settled` if another product has run since they were made.
    """
    rows, per_row = routes.weight.shape
    y = x.new_empty(rows * per_row, stack.down.data.shape[1])
    for expert, count in enumerate(routes.count.tolist()):
        if count:
            pairs = routes.pairs[expert, :count]
            hidden = swiglu(
                _through(x[pairs // per_row].float(), stack.gate_up, stack.gate_up_bias, expert),
                gating,
            )
            y[pairs] = _through(hidden, stack.down, stack.down_bias, expert).to(x.dtype)
    return y.view(rows, per_row, -1)
