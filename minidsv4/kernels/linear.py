"""Projections."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused, runs_kernels
from minidsv4.kernels.formats import Packed, fold_scales

SMALL_WEIGHT_BYTES = 1 << 20


def expanded(weight: Packed) -> Tensor:
    """A weight in float32. Small ones are kept, as unpacking would be most of a small model's step."""
    return _kept(weight) if weight.nbytes <= SMALL_WEIGHT_BYTES else weight.unpack()


_kept = functools.lru_cache(maxsize=256)(Packed.unpack)


def prepare(weight: Packed, dtype: torch.dtype) -> Packed:
    """An FP8 weight as `linear` reads it fastest. The float32 path keeps the checkpoint's exact values."""
    return fold_scales(weight) if runs_kernels(weight.data) and dtype == torch.bfloat16 else weight


@fused
def swiglu(x: Tensor, limit: float) -> Tensor:
    """Of (gate, up) pairs in adjacent channels. `limit` may be infinite."""
    gate, up = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return (F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).to(x.dtype)


@fused
def linear(x: Tensor, weight: Packed, swiglu_limit: float | None = None) -> Tensor:
    """x [rows, in] through an FP8 weight [out, in], then through SwiGLU if a limit is given.

    With x [rows, groups, in], each group goes through its own share of the weight's rows.
    """
    matrix = expanded(weight)
    if x.dim() == 2:
        y = F.linear(x.float(), matrix)
    else:
        y = torch.einsum("rgi,goi->rgo", x.float(), matrix.unflatten(0, (x.shape[1], -1))).flatten(1)
    return (y if swiglu_limit is None else swiglu(y, swiglu_limit)).to(x.dtype)


def dense(x: Tensor, weight: Tensor) -> Tensor:
    """Through an unquantised weight. On a CPU, oneDNN can be twice as fast as the BLAS that PyTorch would call."""
    if (
        x.is_cpu
        and x.dtype == torch.float32
        and weight.nbytes > SMALL_WEIGHT_BYTES
        and torch.backends.mkldnn.is_available()
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


@fused
def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    """Through an unquantised weight, without rounding the result."""
    return dense(x.float(), weight.float())
