"""The way into and out of a cache. `positions` and `inv_freq` are as in `rope.py`."""

import torch
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.norm import RMSNorm, rmsnorm
from minidsv4.kernels.ops.quantization import UNQUANTIZED, QuantizedTensor, quantize
from minidsv4.kernels.ops.rope import apply_rope


def hadamard(x: Tensor) -> Tensor:
    """x [..., width] times the matrix Mᵢⱼ = (−1)^popcount(i AND j) / √width."""
    width = x.shape[-1]
    for _ in range(width.bit_length() - 1):
        even = x[..., 0::2]
        odd = x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x * width**-0.5


@custom_op
def rope_and_quantize(
    x: Tensor, positions: Tensor, inv_freq: Tensor, like: QuantizedTensor
) -> QuantizedTensor:
    """Rotate x [rows, heads, head_dim], and round it as the vectors of `like` are rounded."""
    x = apply_rope(x.to(torch.float32, copy=True), positions, inv_freq)
    if like.format == UNQUANTIZED:
        return QuantizedTensor.unquantized(x.to(like.data.dtype))
    return quantize(hadamard(x) if like.format.hadamard else x, like.format)


@custom_op
def write_entries(
    x: Tensor,
    norm: RMSNorm | None,
    positions: Tensor,
    inv_freq: Tensor,
    cache: QuantizedTensor,
    slots: Tensor,
) -> None:
    """Normalise, rotate and round x [rows, width] into the cache, at the integer `slots` [rows]."""
    if norm:
        x = rmsnorm(x.float(), norm)
    entries = rope_and_quantize(x[:, None], positions, inv_freq, like=cache)
    cache.data[slots] = entries.data[:, 0]
    cache.scale[slots] = entries.scale[:, 0]


@custom_op
def rmsnorm_and_write_entries(
    q_latent: Tensor,
    q_norm: RMSNorm,
    kv: Tensor,
    kv_norm: RMSNorm,
    positions: Tensor,
    inv_freq: Tensor,
    cache: QuantizedTensor,
    slots: Tensor,
) -> Tensor:
    """`write_entries` of kv, and the normalised q_latent: all that follows their projection."""
    write_entries(kv, kv_norm, positions, inv_freq, cache, slots)
    return rmsnorm(q_latent, q_norm)


@custom_op
def gather_entries(slots: Tensor, cache: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """The dequantised entries [..., width] at the integer `slots` [...]; zeros for slot -1."""
    entries = cache[slots.clamp(min=0)].dequantize()
    return entries.masked_fill_(slots.unsqueeze(-1) < 0, 0).to(dtype)


@custom_op
def rope_and_cache(
    qkv: Tensor, positions: Tensor, inv_freq: Tensor, mscale: float, cache: Tensor, slots: Tensor
) -> Tensor:
    """For grouped-query attention: rotate queries and keys, and cache keys and values.

    qkv is [rows, heads + 2 · kv_heads, head_dim], and is overwritten. The cache is
    [slots, 2, kv_heads, head_dim]. Queries and keys are also multiplied by YaRN's `mscale`.
    Returns the queries [rows, heads, head_dim], as a view of qkv.
    """
    num_kv_heads = cache.shape[2]
    queries_and_keys = qkv[:, :-num_kv_heads]
    queries_and_keys.copy_(apply_rope(queries_and_keys.float(), positions, inv_freq) * mscale)
    keys_and_values = qkv[:, -2 * num_kv_heads :].unflatten(1, (2, num_kv_heads))
    cache[slots] = keys_and_values.to(cache.dtype)
    return qkv[:, : -2 * num_kv_heads]
