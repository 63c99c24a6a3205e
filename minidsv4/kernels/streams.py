"""Hyper-connections: a token's state is n streams X [rows, n, d], which sublayers read and write by mixing."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import fused
from minidsv4.kernels.vectors import Norm, Terms, normalize, rms, sum_of


@dataclass(frozen=True)
class Mixer:
    fn: Tensor  # [2n + n², n·d]
    base: Tensor
    scale: Tensor
    norm_eps: float
    eps: float
    sinkhorn_iters: int


class Mixes(NamedTuple):
    pre: Tensor  # [rows, n]
    post: Tensor  # [rows, n]
    comb: Tensor  # [rows, n, n]


@fused
def mixes(X: Tensor, mixer: Mixer) -> Mixes:
    n, v, e = X.shape[1], X.flatten(1).float(), mixer.eps
    m = (F.linear(v, mixer.fn) / rms(v, mixer.norm_eps)).split([n, n, n * n], 1)
    pre, post, comb = (
        s * x + b for s, x, b in zip(mixer.scale, m, mixer.base.split([n, n, n * n]), strict=True)
    )
    comb = comb.view(-1, n, n).softmax(2) + e
    for axis in [1] + [2, 1] * (mixer.sinkhorn_iters - 1):
        comb /= comb.sum(axis, keepdim=True).add_(e)
    return Mixes(pre.sigmoid() + e, 2 * post.sigmoid(), comb)


@fused
def collapse(X: Tensor, pre: Tensor, norm: Norm | None) -> Tensor:
    """Σᵢ preᵢ Xᵢ, normalised."""
    x = (pre[..., None] * X).sum(1)
    return (normalize(x, norm) if norm else x).to(X.dtype)


@fused
def collapse_by(X: Tensor, mixer: Mixer, norm: Norm | None) -> Tensor:
    """`collapse` with the mixer's own `pre`, for which the first n of its outputs are enough."""
    n, v = X.shape[1], X.flatten(1).float()
    m = F.linear(v, mixer.fn[:n]) / rms(v, mixer.norm_eps)
    return collapse(X, (mixer.scale[0] * m + mixer.base[:n]).sigmoid() + mixer.eps, norm)


@fused
def blend(
    X: Tensor,
    y: Tensor,
    terms: Terms | None,
    mix: Mixes,
    norm: Norm | None,
    by: Mixer | None = None,
) -> tuple[Tensor, Tensor]:
    """Xⱼ ← postⱼ (y + terms) + Σᵢ combᵢⱼ Xᵢ. Also gives the new streams' collapse: the next sublayer's input."""
    X = (mix.post[..., None] * sum_of(y, terms)[:, None] + mix.comb.mT @ X.float()).to(X.dtype)
    return X, collapse_by(X, by, norm) if by else collapse(X, mix.pre, norm)


@fused
def add_gated(X: Tensor, keys_and_value: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Add Engram's value to each stream, as far as the stream agrees with its key."""
    x, (keys, value) = X.float(), keys_and_value.float().split([X.shape[1], 1], 1)
    t = (x * weight * keys).sum(2, keepdim=True) / (
        rms(x, eps) * rms(keys, eps) * X.shape[2] ** 0.5
    )
    root = t.abs().clamp(min=1e-6).sqrt()
    return (x + torch.where(t < 0, -root, root).sigmoid() * value).to(X.dtype)
