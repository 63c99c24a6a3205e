"""Seeded routings for random weights, which by themselves choose experts almost uniformly.

Each is a stream of experts [requests, tokens, layers, topk], for the engine's `--routing-trace`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from minidsv4.offload.locality import LRU_HIT_RATES

ExpertIds = NDArray[np.int32]

# These are fitted to the other figures of the traces that `LRU_HIT_RATES` comes from. With two more
# points on that curve, six consecutive tokens touch as many experts as there.
FITTED_HIT_RATES = {0.025: 0.40, 0.05: 0.56}
# The log popularity is spread · z + skew · z² for a normal z, which gives the most used experts
# their share of the choices.
POPULARITY_SPREADS = {128: 0.64, 384: 0.43}  # by the number of experts
POPULARITY_SKEW = 0.06


@dataclass(frozen=True)
class RoutingShape:
    num_layers: int
    num_experts: int  # in each layer
    topk: int

    @property
    def total_experts(self) -> int:
        return self.num_layers * self.num_experts


class Routing(ABC):
    label: ClassVar[str]  # for printed results

    def __init__(self, shape: RoutingShape, num_requests: int, seed: int = 0) -> None:
        self.shape = shape
        self.num_requests = num_requests
        self.rng = np.random.default_rng(seed)

    def take(self, num_tokens: int) -> ExpertIds:
        """The next tokens' experts: [requests, tokens, layers, topk]."""
        return np.stack([self._next_token() for _ in range(num_tokens)], 1).astype(np.int32)

    @abstractmethod
    def _next_token(self) -> NDArray[np.integer]:
        """[requests, layers, topk], distinct along the last axis."""


class ConstantRouting(Routing):
    """Every token of every request takes the same experts, so a cache always hits."""

    label = "constant routing"

    def _next_token(self) -> NDArray[np.integer]:
        return np.tile(np.arange(self.shape.topk), (self.num_requests, self.shape.num_layers, 1))


class UniformRouting(Routing):
    """Tokens choose independently, so a cache hits as often as its share of the experts."""

    label = "uniform routing"

    def _next_token(self) -> NDArray[np.integer]:
        shape = self.shape
        scores = self.rng.random((self.num_requests, shape.num_layers, shape.num_experts))
        return scores.argpartition(shape.topk - 1)[..., : shape.topk]


class SyntheticRouting(Routing):
    """Recency and popularity, for any number of experts.

    For each request and layer, the experts form a stack with the most recently used on top, and a
    cache holds the top of it. The points of the published curve cut the stack into bands. A choice
    takes each band as often as that band adds hits, so the curve holds by construction.
    Within the band it goes by popularity, which all requests have in common.
    """

    label = "synthetic routing"

    def __init__(self, shape: RoutingShape, num_requests: int, seed: int = 0) -> None:
        super().__init__(shape, num_requests, seed)
        num_experts = shape.num_experts
        curve = {0.0: 0.0} | FITTED_HIT_RATES | LRU_HIT_RATES | {1.0: 1.0}
        depths = np.unique([round(share * num_experts) for share in curve])
        hit_rates = np.interp(depths / num_experts, list(curve), list(curve.values()))
        self._band_starts = depths[:-1]
        self._band_sizes = np.diff(depths)
        self._band_probabilities = np.diff(hit_rates)

        by_layer = np.tile(_popularities(num_experts), (1, shape.num_layers, 1))
        popularity = self.rng.permuted(by_layer, axis=-1)
        self._popularity = popularity.repeat(num_requests, 0)  # [requests, layers, experts]
        # The time since an expert's last use, had it been chosen by popularity alone.
        ages = self.rng.exponential(1 / self._popularity)
        self._stacks = ages.argsort()  # [requests, layers, depth] of experts

    def _next_token(self) -> NDArray[np.integer]:
        weights = np.take_along_axis(self._popularity, self._stacks, -1)
        for _ in range(self.shape.topk):
            np.put_along_axis(weights, self._draw_depth(weights), 0, -1)
        # The chosen experts have lost their weight. They go on top, and all keep their order.
        new_order = (weights > 0).argsort(kind="stable")
        self._stacks = np.take_along_axis(self._stacks, new_order, -1)
        return self._stacks[..., : self.shape.topk]

    def _draw_depth(self, weights: NDArray[np.float64]) -> NDArray[np.intp]:
        """From weights [requests, layers, depth] to one depth for each stack."""
        band_weights = np.add.reduceat(weights, self._band_starts, -1)
        scales = self._band_probabilities / np.where(band_weights > 0, band_weights, 1)
        cumulative = (weights * scales.repeat(self._band_sizes, -1)).cumsum(-1)
        totals = cumulative[..., -1:]
        thresholds = self.rng.random(totals.shape) * totals
        return (cumulative > thresholds).argmax(-1, keepdims=True)


def _popularities(num_experts: int) -> NDArray[np.float64]:
    spread = np.interp(num_experts, list(POPULARITY_SPREADS), list(POPULARITY_SPREADS.values()))
    z = np.array([NormalDist().inv_cdf((rank + 0.5) / num_experts) for rank in range(num_experts)])
    popularities: NDArray[np.float64] = np.exp(spread * z + POPULARITY_SKEW * z**2)
    return popularities
