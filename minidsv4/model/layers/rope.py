"""The frequencies of the rotary position embedding."""

import math

import torch
from torch import Tensor

from minidsv4.configs.llama import Llama3Scaling
from minidsv4.configs.model import Yarn


def rope_inv_freq(rope_dim: int, theta: float, yarn: Yarn | None = None) -> Tensor:
    """float32 [rope_dim / 2]: the angle by which each pair of channels turns in one position."""
    pair = torch.arange(rope_dim // 2, dtype=torch.float32)
    inv_freq = 1 / theta ** (2 * pair / rope_dim)
    if yarn is None:
        return inv_freq

    def pair_that_turns(times: float) -> float:
        """The pair that makes so many full turns over the context that the model was trained on."""
        wavelength = yarn.original_max_position_embeddings / (2 * math.pi * times)
        return rope_dim * math.log(wavelength) / (2 * math.log(theta))

    low = pair_that_turns(yarn.beta_fast)
    high = pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rope_dim - 1)
    # Fast pairs stay as they are, slow ones are stretched by the factor, and a ramp lies between.
    ramp = ((pair - low) / max(high - low, 0.001)).clamp(0, 1)
    return inv_freq * (1 - ramp) + inv_freq / yarn.factor * ramp


def llama3_inv_freq(inv_freq: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Like YaRN, but the ramp is linear in a pair's turns over the original context."""
    turns = inv_freq * scaling.original_max_position_embeddings / (2 * math.pi)
    span = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / span).clamp(0, 1)
    return inv_freq * kept + inv_freq / scaling.factor * (1 - kept)


def yarn_mscale(yarn: Yarn | None) -> float:
    """What YaRN multiplies queries and keys by. DeepSeek's models do without."""
    if yarn is None:
        return 1.0
    return yarn.attention_factor or 1 + 0.1 * math.log(max(yarn.factor, 1))
