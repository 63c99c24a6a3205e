"""How often real text returns to the same experts."""

import numpy as np

# From published traces of the released V4.1-Flash, not measured here: the hit rate of a cache that
# evicts the least recently used expert, by the share of the experts that it holds.
LRU_HIT_RATES = {0.07: 0.59, 0.13: 0.72, 0.20: 0.81, 0.26: 0.86, 0.33: 0.89, 0.39: 0.92, 0.52: 0.95}


def expected_hit_rate(cached_share: float) -> float:
    """The curve is concave, so the straight lines to its two ends underestimate it."""
    curve = {0.0: 0.0} | LRU_HIT_RATES | {1.0: 1.0}
    return float(np.interp(cached_share, list(curve), list(curve.values())))
