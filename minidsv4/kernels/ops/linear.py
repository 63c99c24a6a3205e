"""Projections. A weight is [out, in], as in the checkpoints."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.quantization import QuantizedTensor, fold_scales

MAX_REMEMBERED_BYTES = 1 << 20
MIN_ONEDNN_BYTES = 1 << 20

_dequantize_once = functools.lru_cache(maxsize=256)(QuantizedTensor.dequantize)


def dequantize_weight(weight: QuantizedTensor) -> Tensor:
    """Small weights are remembered, as dequantising would be most of a small model's step."""
    if weight.nbytes <= MAX_REMEMBERED_BYTES:
        return _dequantize_once(weight)
    return weight.dequantize()


def forget_dequantized_weights() -> None:
    """After weights were changed in place."""
    _dequantize_once.cache_clear()


def prepare_weight(weight: QuantizedTensor, dtype: torch.dtype) -> QuantizedTensor:
    """An FP8 weight as `linear` reads it fastest, for activations of `dtype`.

    The CPU and float32 keep the checkpoint's exact values.
    """
    if weight.nbytes and not weight.data.is_cpu and dtype == torch.bfloat16:
        return fold_scales(weight)
    return weight


@dataclass(frozen=True)
class SwiGLU:
    """gate · σ(alpha · gate) · (up + up_shift), with gate at most `limit`, and up within ±limit."""

    limit: float = math.inf
    alpha: float = 1.0
    up_shift: float = 0.0


@custom_op
def swiglu(x: Tensor, activation: SwiGLU) -> Tensor:
    """From x [rows, 2 · width], whose adjacent channels are (gate, up), to [rows, width]."""
    gate, up = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return (gate * (activation.alpha * gate).sigmoid() * (up + activation.up_shift)).to(x.dtype)


@custom_op
def linear(x: Tensor, weight: QuantizedTensor, activation: SwiGLU | None = None) -> Tensor:
    """From x [rows, in] to [rows, out] in x's type, and then through the activation.

    With x [rows, groups, in], each group goes through its own share of the weight's rows.
    The kernels round a bfloat16 x to FP8: see "Rounding" in docs/performance.md.
    """
    matrix = dequantize_weight(weight)
    if x.dim() == 2:
        y = F.linear(x.float(), matrix)
    else:
        by_group = matrix.unflatten(0, (x.shape[1], -1))
        y = torch.einsum("rgi,goi->rgo", x.float(), by_group).flatten(1)
    if activation:
        y = swiglu(y, activation)
    return y.to(x.dtype)


@custom_op
def linear_unquantized(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """From x [rows, in] to [rows, out]. All have the activations' type."""
    # On a CPU, oneDNN can be twice as fast as the BLAS that PyTorch would call.
    suits_onednn = x.is_cpu and x.dtype == torch.float32 and weight.nbytes > MIN_ONEDNN_BYTES
    if suits_onednn and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@custom_op
def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    """`linear_unquantized`, but the result stays in float32."""
    return linear_unquantized(x.float(), weight.float())
