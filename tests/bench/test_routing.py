"""The benchmark's routings, against the published figures and a simulated cache."""

import functools
from collections import OrderedDict

import numpy as np
import pytest

from minidsv4.bench.offload.routing import RoutingShape, SyntheticRouting, UniformRouting

# From published traces of the released V4.1-Flash, in per cent.
CACHED_SHARES = [7, 13, 20, 26, 33, 39, 52]
LRU_HITS = [59, 72, 81, 86, 89, 92, 95]
FIXED_SET_HITS = [43, 57, 67, 75, 81, 86, 93]
SIX_TOKEN_LRU_HITS = [36, 55, 68, 76, 82, 87, 93]
CHOICES_OF_THE_MOST_USED = {10: 51, 25: 73, 50: 92}

NUM_LAYERS = 6
WARM_UP_TOKENS = 180
# Experts and topk of V4.1, V4, V4.1 as the benchmark's host holds it, and gpt-oss-120b.
SIZES = [(384, 6), (256, 6), (160, 6), (128, 4)]


@functools.cache
def synthetic_trace(num_experts, topk):
    (trace,) = SyntheticRouting(RoutingShape(NUM_LAYERS, num_experts, topk), 1).take(1200)
    return trace


def lru_hits(trace, num_experts, shares, tokens_per_step=1):
    """In per cent. All layers share the cache, and a layer looks up a step's experts at once."""
    keys = trace + num_experts * np.arange(NUM_LAYERS)[:, None]
    steps = keys.reshape(-1, tokens_per_step, *keys.shape[1:]).swapaxes(1, 2)
    lookups = [set(lookup) for lookup in steps.reshape(len(steps) * NUM_LAYERS, -1).tolist()]
    num_warm_up = WARM_UP_TOKENS // tokens_per_step * NUM_LAYERS
    hits = []
    for share in shares:
        cache = OrderedDict()
        num_slots = round(share / 100 * num_experts * NUM_LAYERS)
        found = []
        for lookup in lookups:
            found.append(len(cache.keys() & lookup))
            for key in lookup:
                cache[key] = None
                cache.move_to_end(key)
            while len(cache) > num_slots:
                cache.popitem(last=False)
        hits.append(100 * sum(found[num_warm_up:]) / sum(map(len, lookups[num_warm_up:])))
    return hits


def choices_of_the_most_used(trace, num_experts, share):
    counts = [np.bincount(layer.ravel(), minlength=num_experts) for layer in trace.swapaxes(0, 1)]
    most_used = np.sort(counts)[:, -round(share / 100 * num_experts) :]
    return 100 * most_used.sum() / trace.size


@pytest.mark.parametrize(("num_experts", "topk"), SIZES)
def test_the_synthetic_routing_hits_as_published(num_experts, topk):
    trace = synthetic_trace(num_experts, topk)
    assert lru_hits(trace, num_experts, CACHED_SHARES) == pytest.approx(LRU_HITS, abs=3)

    published = dict(zip(CACHED_SHARES, FIXED_SET_HITS, strict=True)) | CHOICES_OF_THE_MOST_USED
    shares = {share: choices_of_the_most_used(trace, num_experts, share) for share in published}
    assert shares == pytest.approx(published, abs=3)


def test_six_tokens_of_the_released_width_are_as_local_as_published():
    trace = synthetic_trace(384, 6)
    hits = lru_hits(trace, 384, CACHED_SHARES, tokens_per_step=6)
    assert hits == pytest.approx(SIX_TOKEN_LRU_HITS, abs=3)
    blocks = trace.swapaxes(0, 1).reshape(-1, 6 * 6)
    assert np.mean([len(set(block)) for block in blocks.tolist()]) == pytest.approx(22, abs=1)


def test_the_uniform_routing_hits_as_often_as_the_share_cached():
    (trace,) = UniformRouting(RoutingShape(NUM_LAYERS, 160, 6), 1).take(600)
    assert lru_hits(trace, 160, [22]) == pytest.approx([22], abs=2)


@pytest.mark.parametrize("routing_class", [SyntheticRouting, UniformRouting])
@pytest.mark.parametrize(("num_experts", "topk"), [(130, 6), (8, 2), (4, 4), (2, 1)])
def test_a_routing_is_a_seeded_stream_of_distinct_experts(routing_class, num_experts, topk):
    shape = RoutingShape(3, num_experts, topk)
    trace = routing_class(shape, num_requests=2, seed=5).take(40)
    assert trace.shape == (2, 40, 3, topk)
    assert 0 <= trace.min() <= trace.max() < num_experts
    assert (np.diff(np.sort(trace)) > 0).all()

    again = routing_class(shape, num_requests=2, seed=5)
    assert np.array_equal(np.concatenate([again.take(15), again.take(25)], 1), trace)
    if topk < num_experts:
        assert not np.array_equal(np.sort(trace[0]), np.sort(trace[1]))
        assert not np.array_equal(routing_class(shape, num_requests=2, seed=6).take(40), trace)
