"""The gate through which Engram writes to the streams."""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.norm import rms


@custom_op
def engram_gate(streams: Tensor, keys_and_value: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add the value to each of the streams [rows, n, hidden], as far as it agrees with its key.

    `keys_and_value` is [rows, n + 1, hidden], and `weight` float32 [n, hidden].
    """
    _, n, hidden_size = streams.shape
    queries = streams.float()
    keys, value = keys_and_value.float().split([n, 1], 1)
    dot = (queries * weight * keys).sum(2, keepdim=True)
    score = dot / (rms(queries, eps) * rms(keys, eps) * hidden_size**0.5)
    root = score.abs().clamp(min=1e-6).sqrt()
    gate = torch.where(score < 0, -root, root).sigmoid()
    return (queries + gate * value).to(streams.dtype)
