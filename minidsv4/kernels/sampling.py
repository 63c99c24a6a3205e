"""The one sampling rule: argmax of logits / temperature plus Gumbel noise keyed by (key, position, token)."""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import fused

WORD = 0xFFFFFFFF
NOISE_RANGE = 26  # the noise lies between -2.9 and 22.9
LOGITS_AT_ONCE = 200_000  # so that the temporaries stay in a CPU's cache


def _scramble(x: Tensor) -> Tensor:
    """A bijection of 32-bit words in which each input bit flips half the output."""
    x = ((x ^ x >> 16) * 0x7FEB352D) & WORD
    x = ((x ^ x >> 15) * 0x846CA68B) & WORD
    return x ^ x >> 16


def gumbel(key: Tensor, position: Tensor, token: Tensor) -> Tensor:
    low, high = key[:, None] & WORD, key[:, None] >> 32 & WORD
    row = _scramble(low ^ _scramble(position[:, None].long() + 1))
    bits = _scramble((_scramble(token ^ row) + _scramble(high ^ row)) & WORD)
    # The largest noise comes from the smallest uniforms, where float32 is finest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


@fused
def choose(logits: Tensor, temperature: Tensor, key: Tensor, position: Tensor) -> Tensor:
    """The token for each row's `position`. Temperature 0 is greedy."""
    if not temperature.any():
        return logits.argmax(1)
    parts = zip(
        *(
            x.split(max(1, LOGITS_AT_ONCE // logits.shape[1]))
            for x in (logits, temperature, key, position)
        ),
        strict=True,
    )
    return torch.cat([_draw(*part) for part in parts])


def _draw(logits: Tensor, temperature: Tensor, key: Tensor, position: Tensor) -> Tensor:
    hopeless = logits < logits.amax(1, keepdim=True) - NOISE_RANGE * temperature[:, None]
    (tokens,) = (~hopeless.all(0)).nonzero(as_tuple=True)
    return tokens[
        (logits[:, tokens] + temperature[:, None] * gumbel(key, position, tokens)).argmax(1)
    ]
