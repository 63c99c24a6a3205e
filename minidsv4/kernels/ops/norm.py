"""RMSNorm, computed in float32 whatever the activations' type."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.moe import SublayerOutput, to_float32


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor  # float32 [width]
    eps: float


def rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


@custom_op
def rmsnorm(x: Tensor, norm: RMSNorm) -> Tensor:
    """x [rows, width]; the result has its shape and type."""
    values = x.float()
    return (norm.weight * (values / rms(values, norm.eps))).to(x.dtype)


@custom_op
def fused_add_rmsnorm(
    y: SublayerOutput, residual: Tensor, norm: RMSNorm, pad_to: int = 0
) -> tuple[Tensor, Tensor]:
    """Add y to the residual [rows, hidden]. Channels that y has beyond those are padding.

    Returns the normalised sum, with zeros up to `pad_to` channels, and the sum: the new residual.
    """
    hidden_size = residual.shape[1]
    residual = (residual + to_float32(y)[:, :hidden_size]).to(residual.dtype)
    padding = max(0, pad_to - hidden_size)
    return F.pad(rmsnorm(residual, norm), (0, padding)), residual
