"""The model's operations, as functions of their arguments alone.

Every function also takes leading batch dimensions and lets gradients pass, for `training/`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor  # [channels]
    eps: float


def rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def rmsnorm(x: Tensor, norm: RMSNorm) -> Tensor:
    return norm.weight * (x / rms(x, norm.eps))


def topk(scores: Tensor, k: int) -> Tensor:
    """Indices [..., at most k] of the best scores, best first, with -1 for a score of -inf.

    Ties go to the lower index, which `torch.topk` does not promise.
    """
    ranked, indices = scores.sort(dim=-1, descending=True, stable=True)
    return indices.masked_fill(ranked == -torch.inf, -1)[..., :k]


def indices_to_mask(indices: Tensor, size: int) -> Tensor:
    """A mask [..., size] that is true at `indices` [..., k]. An index of -1 marks nothing."""
    mask = indices.new_zeros(*indices.shape[:-1], 1 + size, dtype=torch.bool)
    return mask.scatter(-1, 1 + indices, True)[..., 1:]


# Hyper-connections


@dataclass(frozen=True)
class Streams:
    """What takes the place of the residual stream."""

    values: Tensor  # [tokens, hc_mult, hidden]
    pre: Tensor  # [tokens, hc_mult], the weights with which the next sublayer reads the values


@dataclass(frozen=True)
class Mixer:
    """One sublayer's `hc_*` tensors. With n = hc_mult, it makes n + n + n² mixing weights."""

    fn: Tensor  # [2n + n², n · hidden]
    base: Tensor  # [2n + n²]
    scale: Tensor  # [3], one each for pre, post and comb
    norm_eps: float
    hc_eps: float
    sinkhorn_iters: int


@dataclass(frozen=True)
class Mixes:
    pre: Tensor  # [tokens, hc_mult], for the sublayer after this one
    post: Tensor  # [tokens, hc_mult], how much of the sublayer's output each stream receives
    comb: Tensor  # [tokens, hc_mult, hc_mult], from old streams (rows) to new ones (columns)


def hc_expand(embeddings: Tensor, hc_mult: int) -> Streams:
    """Copies `embeddings` [tokens, hidden] to every stream. The first sublayer reads stream 0."""
    values = torch.stack([embeddings] * hc_mult, dim=-2)
    pre = embeddings.new_zeros(values.shape[:-1])
    pre[..., 0] = 1
    return Streams(values, pre)


def hc_mixes(streams: Streams, mixer: Mixer) -> Mixes:
    hc_mult = streams.pre.shape[-1]
    sizes = [hc_mult, hc_mult, hc_mult * hc_mult]
    flat = streams.values.flatten(-2)
    pre, post, comb = (F.linear(flat, mixer.fn) / rms(flat, mixer.norm_eps)).split(sizes, -1)
    pre_base, post_base, comb_base = mixer.base.split(sizes)

    pre = torch.sigmoid(mixer.scale[0] * pre + pre_base) + mixer.hc_eps
    post = 2 * torch.sigmoid(mixer.scale[1] * post + post_base)
    comb = (mixer.scale[2] * comb + comb_base).unflatten(-1, (hc_mult, hc_mult))

    # Sinkhorn's iteration makes comb nearly doubly stochastic. The softmax is its first row step.
    comb = comb.softmax(-1) + mixer.hc_eps
    comb = comb / (comb.sum(-2, keepdim=True) + mixer.hc_eps)
    for _ in range(mixer.sinkhorn_iters - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + mixer.hc_eps)
        comb = comb / (comb.sum(-2, keepdim=True) + mixer.hc_eps)
    return Mixes(pre, post, comb)


def hc_pre(streams: Streams) -> Tensor:
    """Collapses the streams to [tokens, hidden], with the weights that they carry."""
    return (streams.pre[..., None] * streams.values).sum(-2)


def hc_post(y: Tensor, streams: Streams, mixes: Mixes) -> Streams:
    """Mixes the streams, and adds a sublayer's output `y` [tokens, hidden] to each."""
    values = mixes.comb.mT @ streams.values + mixes.post[..., None] * y[..., None, :]
    return Streams(values, mixes.pre)


# Attention


def rope_frequencies(config: DeepseekV41Config, layer_id: int, dtype: torch.dtype) -> Tensor:
    """A layer's `inv_freq` [qk_rope_head_dim / 2]. Only layers that compress use YaRN."""
    rope_dim = config.qk_rope_head_dim
    pairs = torch.arange(rope_dim // 2, dtype=dtype)
    if config.compress_ratio(layer_id) == 0:
        return 1 / config.rope_theta ** (2 * pairs / rope_dim)

    theta = config.compress_rope_theta
    yarn = config.rope_scaling

    def pair_that_turns(turns: float) -> float:
        wavelength = yarn.original_max_position_embeddings / turns
        return rope_dim * math.log(wavelength / (2 * math.pi)) / (2 * math.log(theta))

    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), rope_dim - 1)
    ramp = ((pairs - low) / max(high - low, 0.001)).clamp(0, 1)
    inv_freq = 1 / theta ** (2 * pairs / rope_dim)
    return inv_freq * (1 - ramp) + inv_freq / yarn.factor * ramp


def apply_rope(x: Tensor, positions: Tensor, inv_freq: Tensor, inverse: bool = False) -> Tensor:
    """Rotates the last channels of `x` [tokens, dim] or [tokens, heads, dim] in adjacent pairs."""
    angles = positions[..., None] * inv_freq
    if inverse:
        angles = -angles
    if x.dim() > angles.dim():
        angles = angles[..., None, :]  # All heads turn alike.
    cos, sin = angles.cos(), angles.sin()

    rope_dim = 2 * len(inv_freq)
    even, odd = x[..., -rope_dim:].unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1)
    return torch.cat([x[..., :-rope_dim], rotated.flatten(-2)], dim=-1)


def window_mask(positions: Tensor, kv_positions: Tensor, window: int) -> Tensor:
    """[tokens, keys]: each token reads itself and the `window` - 1 positions before it."""
    distance = positions[..., :, None] - kv_positions[..., None, :]
    return (distance >= 0) & (distance < window)


def index_scores(index_q: Tensor, head_weights: Tensor, index_keys: Tensor) -> Tensor:
    """[tokens, entries], from [tokens, heads, dim], [tokens, heads] and [entries, dim]."""
    num_heads, head_dim = index_q.shape[-2:]
    products = torch.einsum("...thd,...ed->...the", index_q, index_keys)
    head_weights = head_weights * (num_heads * head_dim) ** -0.5
    return (head_weights[..., None] * products.relu()).sum(-2)


def select_candidates(
    scores: Tensor, num_visible: Tensor, block_size: int, num_blocks: int
) -> Tensor:
    """A mask [tokens, entries] of each token's best blocks, always with its newest among them.

    A token sees the first `num_visible` [tokens] entries. Its other `scores` are -inf.
    """
    num_entries = scores.shape[-1]
    is_newest = torch.arange(num_entries, device=scores.device) == num_visible[..., None] - 1
    scores = scores.masked_fill(is_newest, torch.inf)
    scores = F.pad(scores, (0, -num_entries % block_size), value=-torch.inf)
    block_scores = scores.unflatten(-1, (-1, block_size)).amax(-1)
    blocks = indices_to_mask(topk(block_scores, num_blocks), block_scores.shape[-1])
    return blocks.repeat_interleave(block_size, dim=-1)[..., :num_entries]


def sparse_attention(q: Tensor, kv: Tensor, mask: Tensor, attn_sink: Tensor) -> Tensor:
    """Attends from `q` [tokens, heads, dim] to the `kv` [keys, dim] in `mask` [tokens, keys].

    An entry is both key and value, for all heads. `attn_sink` [heads] joins the softmax as one
    more score, which has no value.
    """
    scores = torch.einsum("...thd,...kd->...thk", q, kv) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~mask[..., None, :], -torch.inf)
    sink = attn_sink[:, None].expand(*scores.shape[:-1], 1)
    probs = torch.cat([scores, sink], dim=-1).softmax(-1)
    return torch.einsum("...thk,...kd->...thd", probs[..., :-1], kv)


def grouped_linear(heads: Tensor, weight: Tensor, num_groups: int) -> Tensor:
    """Each group of `heads` [tokens, heads, dim] goes through its share of the weight's rows."""
    groups = heads.flatten(-2).unflatten(-1, (num_groups, -1))
    weights = weight.unflatten(0, (num_groups, -1))
    return torch.einsum("...gi,goi->...go", groups, weights).flatten(-2)


# Experts


def route(
    router_logits: Tensor, bias: Tensor, top_k: int, config: DeepseekV41Config
) -> tuple[Tensor, Tensor]:
    """`topk_ids` and `topk_weights` [tokens, top_k], from `router_logits` [tokens, experts]."""
    scores = F.softplus(router_logits).sqrt()
    topk_ids = topk(scores + bias, top_k)  # The bias balances the load, and is not in the weights.
    topk_weights = scores.gather(-1, topk_ids)
    if config.norm_topk_prob and top_k > 1:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    return topk_ids, topk_weights * config.routed_scaling_factor


def swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """A `limit` of 0 clamps nothing."""
    if limit:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return F.silu(gate) * up
