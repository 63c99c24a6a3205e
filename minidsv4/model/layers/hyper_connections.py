"""Hyper-connections as the model calls them. `kernels/ops/hyper_connections.py` defines each.

Two things make them fast, and neither changes a value. A sublayer's mixes are not needed until it
ends, so they are computed alongside it. And `hc_post` is put off until the streams are next read,
so that it can share one pass over them with the next `hc_pre`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.ops import hyper_connections as ops
from minidsv4.kernels.ops.hyper_connections import Mixer, Mixes
from minidsv4.kernels.ops.moe import SublayerOutput
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.side_stream import SideStream

SUBLAYER_STREAM = SideStream()  # for work that nothing needs until `hc_post`, which joins it


@dataclass(frozen=True)
class _PendingPost:
    y: SublayerOutput
    mixes: Mixes


class Streams:
    """The residual streams, and the weights with which the next sublayer reads them."""

    def __init__(self, values: Tensor, pre: Tensor, pending: _PendingPost | None = None) -> None:
        self._values = values  # before the pending `hc_post`, if there is one
        self._pending = pending
        self.pre = pre  # float32 [rows, hc_mult]

    @staticmethod
    def from_embedding(embedding: Tensor, hc_mult: int) -> "Streams":
        """Every stream starts as the embedding [rows, hidden], and only the first is read."""
        pre = torch.zeros(len(embedding), hc_mult, device=embedding.device)
        pre[:, 0].fill_(1)
        return Streams(embedding[:, None].repeat(1, hc_mult, 1), pre)

    @property
    def values(self) -> Tensor:
        """[rows, hc_mult, hidden]. Reading this runs a pending `hc_post`, unfused."""
        pending = self._take_pending()
        if pending:
            self._values = ops.hc_post(pending.y, self._values, pending.mixes)
        return self._values

    def _take_pending(self) -> _PendingPost | None:
        pending = self._pending
        self._pending = None
        return pending


def hc_pre(streams: Streams, norm: RMSNorm | None = None) -> Tensor:
    """A sublayer's input [rows, hidden]: the streams weighed by their `pre`, and normalised."""
    pending = streams._take_pending()
    if not pending:
        return ops.hc_pre(streams.values, streams.pre, norm)
    streams._values, x = ops.hc_post_pre(pending.y, streams._values, pending.mixes, norm)
    return x


def hc_pre_v4(streams: Streams, mixer: Mixer, norm: RMSNorm | None = None) -> Tensor:
    """`hc_pre` with the weights that the mixer makes of these same streams."""
    pending = streams._take_pending()
    if not pending:
        return ops.hc_pre_v4(streams.values, mixer, norm)
    streams._values, x = ops.hc_post_pre_v4(pending.y, streams._values, pending.mixes, mixer, norm)
    return x


def hc_mixes(streams: Streams, mixer: Mixer) -> Mixes:
    """Only `hc_post` may read the result, since it is what waits for it."""
    values = streams.values
    with SUBLAYER_STREAM.fork(values):
        return ops.hc_mixes(values, mixer)


def hc_post(y: SublayerOutput, streams: Streams, mixes: Mixes) -> Streams:
    """The streams after a sublayer gave y. They carry its `pre` to the next.

    Nothing is computed yet: whatever reads them first does that.
    """
    SUBLAYER_STREAM.join()
    return Streams(streams.values, mixes.pre, _PendingPost(y, mixes))
