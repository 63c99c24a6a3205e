"""Projections."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.formats import Packed, fold_scales

SMALL_WEIGHT_BYTES = 1 << 20


def expanded(weight: Packed) -> Tensor:
    """A weight in float32. Small ones are kept, as unpacking would be most of a small model's step."""
    return _kept(weight) if weight.nbytes <= SMALL_WEIGHT_BYTES else weight.unpack()


_kept = functools.lru_cache(maxsize=256)(Packed.unpack)


def prepare(weight: Packed, dtype: torch.dtype) -> Packed:
    """An FP8 weight as `linear` reads it fastest. The CPU and float32 keep the checkpoint's exact values."""
    return (
        fold_scales(weight)
        if weight.nbytes and not weight.data.is_cpu and dtype == torch.bfloat16
        else weight
    )


class Gating(NamedTuple):
    """SwiGLU: g σ(slope · g) (u + shift), with the gate g at most `limit`, and u within ±`limit`."""

    limit: float = math.inf
    slope: float = 1.0
    shift: float = 0.0


@fused
def swiglu(x: Tensor, gating: Gating) -> Tensor:
    """Of (gate, up) pairs in adjacent channels."""
    (gate, up), (limit, slope, shift) = x.float().unflatten(-1, (-1, 2)).unbind(-1), gating
    gate = gate.clamp(max=limit)
    return (gate * (slope * gate).sigmoid() * (up.clamp(-limit, limit) + shift)).to(x.dtype)


@fused
def linear(x: Tensor, weight: Packed, gating: Gating | None = None) -> Tensor:
    """x [rows, in] through a weight [out, in], then through SwiGLU if `gating` is given.

    With x [rows, groups, in], each group goes through its own share of the weight's rows.
    """
    matrix = expanded(weight)
    if x.dim() == 2:
        y = F.linear(x.float(), matrix)
    else:
        y = torch.einsum("rgi,goi->rgo", x.float(), matrix.unflatten(0, (x.shape[1], -1))).flatten(
            1
        )
    return (swiglu(y, gating) if gating else y).to(x.dtype)


@fused
def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Through an unquantised weight. On a CPU, oneDNN can be twice as fast as the BLAS that PyTorch would call."""
    if (
        x.is_cpu
        and x.dtype == torch.float32
        and weight.nbytes > SMALL_WEIGHT_BYTES
        and torch.backends.mkldnn.is_available()
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@fused
def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    """Through an unquantised weight, without rounding the result."""
    return dense(x.float(), weight.float())
