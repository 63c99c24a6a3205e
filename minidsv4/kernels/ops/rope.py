"""Rotary position embedding, on adjacent pairs (2i, 2i + 1) of a vector's last channels.

`positions` is int64 [rows], and `inv_freq` float32 [pairs]: pair i turns by position · inv_freq[i].
"""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.norm import RMSNorm, rmsnorm


@custom_op
def apply_rope(x: Tensor, positions: Tensor, inv_freq: Tensor, inverse: bool = False) -> Tensor:
    """Rotate x [rows, heads, head_dim] in place, and return it."""
    angles = positions[:, None, None] * inv_freq
    rotation = torch.complex(angles.cos(), -angles.sin() if inverse else angles.sin())
    rope_channels = x[..., -2 * len(inv_freq) :]
    pairs = torch.view_as_complex(rope_channels.float().unflatten(-1, (-1, 2)).contiguous())
    rope_channels.copy_(torch.view_as_real(pairs * rotation).flatten(-2))
    return x


@custom_op
def rmsnorm_rope(x: Tensor, norm: RMSNorm, positions: Tensor, inv_freq: Tensor) -> Tensor:
    """Normalise each head of x [rows, heads, head_dim], then rotate it."""
    normalized = rmsnorm(x.float().flatten(0, 1), norm).view(x.shape)
    return apply_rope(normalized, positions, inv_freq).to(x.dtype)
