"""The one sampling rule: the argmax of logits / temperature plus Gumbel noise.

The noise is a hash of (seed, position, token id), so it does not depend on the batch, and the
drafter can draw the very noise that the model will.
"""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op

UINT32_MASK = 0xFFFFFFFF
NOISE_RANGE = 26  # the noise lies between -2.9 and 22.9
LOGITS_AT_ONCE = 200_000  # so that the temporaries stay in a CPU's cache


def _hash32(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, held in int64, in which each input bit flips half the output."""
    x = ((x ^ x >> 16) * 0x7FEB352D) & UINT32_MASK
    x = ((x ^ x >> 15) * 0x846CA68B) & UINT32_MASK
    return x ^ x >> 16


def gumbel_noise(seeds: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """float32 [rows, tokens], for `token_ids` [tokens]."""
    seed_low = seeds[:, None] & UINT32_MASK
    seed_high = seeds[:, None] >> 32 & UINT32_MASK
    row_hash = _hash32(seed_low ^ _hash32(positions[:, None].long() + 1))
    bits = _hash32((_hash32(token_ids ^ row_hash) + _hash32(seed_high ^ row_hash)) & UINT32_MASK)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    # With 1 - u in place of u, the largest noise comes from where float32 is finest.
    exponential = -(-uniform).log1p()
    return -exponential.log()


@custom_op
def gumbel_sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """The token, int64 [rows], for each of the `positions`. Temperature 0 is greedy.

    `logits` is float32 [rows, vocabulary], `temperature` float32 [rows], the rest int64 [rows].
    """
    if not temperature.any():
        return logits.argmax(1)
    rows_at_once = max(1, LOGITS_AT_ONCE // logits.shape[1])
    chunks = [x.split(rows_at_once) for x in (logits, temperature, seeds, positions)]
    return torch.cat([_sample(*chunk) for chunk in zip(*chunks, strict=True)])


@custom_op
def sample_next_tokens(
    logits: Tensor, temperature: Tensor, seeds: Tensor, request_indices: Tensor, positions: Tensor
) -> Tensor:
    """The token that follows each row. Here `temperature` and `seeds` are by request."""
    return gumbel_sample(
        logits, temperature[request_indices], seeds[request_indices], positions + 1
    )


def _sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    # Hashing is most of the work, so leave out the tokens that no noise could lift to the top.
    temperature = temperature[:, None]
    out_of_reach = logits < logits.amax(1, keepdim=True) - NOISE_RANGE * temperature
    (token_ids,) = (~out_of_reach.all(0)).nonzero(as_tuple=True)
    noisy = logits[:, token_ids] + temperature * gumbel_noise(seeds, positions, token_ids)
    return token_ids[noisy.argmax(1)]
