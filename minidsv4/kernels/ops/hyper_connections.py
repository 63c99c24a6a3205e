"""Manifold-constrained hyper-connections (mHC): the residual is n = `hc_mult` streams.

`streams` is always [rows, n, hidden], in the activations' type.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from minidsv4.kernels.dispatch import custom_op
from minidsv4.kernels.ops.moe import SublayerOutput, to_float32
from minidsv4.kernels.ops.norm import RMSNorm, rms, rmsnorm


@dataclass(frozen=True)
class Mixer:
    """The float32 weights that make `Mixes`. That of V4's head makes only `pre`."""

    fn: Tensor  # [2n + n², n · hidden]
    base: Tensor  # [2n + n²]
    scale: Tensor  # [3], for pre, post and comb
    norm_eps: float
    eps: float
    sinkhorn_iters: int


@dataclass(frozen=True)
class Mixes:
    """In float32."""

    pre: Tensor  # [rows, n] how much of each stream a sublayer reads
    post: Tensor  # [rows, n] how much of the sublayer's output each stream gets
    comb: Tensor  # [rows, n, n] how much of stream i goes to stream j; doubly stochastic


def _project(streams: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
    flat = streams.flatten(1).float()
    return F.linear(flat, fn) / rms(flat, norm_eps)


@custom_op
def hc_mixes(streams: Tensor, mixer: Mixer) -> Mixes:
    n = streams.shape[1]
    sizes = [n, n, n * n]
    projected = _project(streams, mixer.fn, mixer.norm_eps).split(sizes, 1)
    pre, post, comb = (
        scale * x + base
        for scale, x, base in zip(mixer.scale, projected, mixer.base.split(sizes), strict=True)
    )
    # Sinkhorn's iteration normalises rows and columns in turn. The softmax is its first step.
    comb = comb.view(-1, n, n).softmax(2) + mixer.eps
    comb /= comb.sum(1, keepdim=True).add_(mixer.eps)
    for _ in range(mixer.sinkhorn_iters - 1):
        comb /= comb.sum(2, keepdim=True).add_(mixer.eps)
        comb /= comb.sum(1, keepdim=True).add_(mixer.eps)
    return Mixes(pre.sigmoid() + mixer.eps, 2 * post.sigmoid(), comb)


@custom_op
def hc_pre(streams: Tensor, pre: Tensor, norm: RMSNorm | None) -> Tensor:
    """A sublayer's input [rows, hidden]: Σᵢ preᵢ streamᵢ, normalised."""
    x = (pre[..., None] * streams).sum(1)
    if norm:
        x = rmsnorm(x, norm)
    return x.to(streams.dtype)


@custom_op
def hc_pre_v4(streams: Tensor, mixer: Mixer, norm: RMSNorm | None) -> Tensor:
    """`hc_pre` with the `pre` that the mixer makes of these same streams, as V4 has it."""
    n = streams.shape[1]
    projected = _project(streams, mixer.fn[:n], mixer.norm_eps)
    pre = (mixer.scale[0] * projected + mixer.base[:n]).sigmoid() + mixer.eps
    return hc_pre(streams, pre, norm)


@custom_op
def hc_post(y: SublayerOutput, streams: Tensor, mixes: Mixes) -> Tensor:
    """The new streams, after a sublayer gave y: streamⱼ ← postⱼ y + Σᵢ combᵢⱼ streamᵢ."""
    written = mixes.post[..., None] * to_float32(y)[:, None]
    return (written + mixes.comb.mT @ streams.float()).to(streams.dtype)


@custom_op
def hc_post_pre(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, norm: RMSNorm | None
) -> tuple[Tensor, Tensor]:
    """`hc_post` and the next sublayer's `hc_pre`, in one pass over the streams."""
    streams = hc_post(y, streams, mixes)
    return streams, hc_pre(streams, mixes.pre, norm)


@custom_op
def hc_post_pre_v4(
    y: SublayerOutput, streams: Tensor, mixes: Mixes, next_mixer: Mixer, norm: RMSNorm | None
) -> tuple[Tensor, Tensor]:
    """`hc_post` and the next sublayer's `hc_pre_v4`."""
    streams = hc_post(y, streams, mixes)
    return streams, hc_pre_v4(streams, next_mixer, norm)
