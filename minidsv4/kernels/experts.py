"""Routed experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.formats import Packed
from minidsv4.kernels.linear import SMALL_WEIGHT_BYTES, expanded, linear, linear_float32, swiglu


@dataclass(frozen=True)
class Routes:
    """Pair number `row * per_row + i` is a row with its i-th expert."""

    weight: Tensor  # [rows, per_row] float32
    count: Tensor  # [experts] how many pairs each expert has
    pairs: Tensor  # [experts, rows] those pairs, in any order; the rest is undefined


@fused
def route(x: Tensor, gate: Tensor, bias: Tensor, per_row: int, normalized: bool, factor: float) -> Routes:
    score = F.softplus(linear_float32(x, gate)).sqrt()
    chosen = (score + bias).sort(descending=True, stable=True).indices[:, :per_row]
    weight = score.gather(1, chosen)
    if normalized:
        weight = weight / (weight.sum(1, keepdim=True) + 1e-20)
    member = chosen.flatten() == torch.arange(len(bias), device=bias.device)[:, None]
    pairs = member.sort(descending=True, stable=True).indices[:, : len(x)]
    return Routes(weight * factor, member.sum(1).int(), pairs.int().contiguous())


class Expert(NamedTuple):
    """Or a stack of them."""

    gate_up: Packed  # their rows interleaved
    down: Packed


def _matrix(weights: Packed, expert: int) -> Tensor:
    return expanded(weights)[expert] if weights.nbytes <= SMALL_WEIGHT_BYTES else weights[expert].unpack()


@fused
def experts(x: Tensor, routes: Routes, routed: Expert, shared: Expert, limit: float) -> tuple[Tensor, Tensor]:
    """The chosen FP4 experts' weighted outputs [rows, per_row, width], and the shared one's [rows, 1, width]."""
    rows, per_row = routes.weight.shape
    y = x.new_empty(rows * per_row, x.shape[1], dtype=torch.float32)
    for expert, count in enumerate(routes.count.tolist()):
        if count:
            pairs = routes.pairs[expert, :count]
            hidden = swiglu(F.linear(x[pairs // per_row].float(), _matrix(routed.gate_up, expert)), limit)
            y[pairs] = F.linear(hidden, _matrix(routed.down, expert))
    y = y.view(rows, per_row, -1) * routes.weight[..., None]
    return y.to(x.dtype), linear(linear(x, shared.gate_up, limit), shared.down)[:, None]
