"""The frequencies by which positions turn a vector's pairs of channels."""

import math

import torch
from torch import Tensor

from minidsv4.configs.model import Yarn


def frequencies(channels: int, theta: float, yarn: Yarn | None = None) -> Tensor:
    pair = torch.arange(channels // 2, dtype=torch.float32)
    plain = 1 / theta ** (2 * pair / channels)
    if yarn is None:
        return plain
    fast, slow = (
        channels
        * math.log(yarn.original_max_position_embeddings / (2 * math.pi * turns))
        / (2 * math.log(theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    low, high = max(fast, 0), min(slow, channels - 1)
    stretched = ((pair - low) / max(high - low, 0.001)).clamp(0, 1)
    return plain * (1 - stretched) + plain / yarn.factor * stretched


def magnitude(yarn: Yarn | None) -> float:
    """What YaRN scales queries and keys by. DeepSeek's models do without."""
    return 1.0 if yarn is None else yarn.attention_factor or 1 + 0.1 * math.log(max(yarn.factor, 1))
