# mypy: allow-untyped-defs, allow-incomplete-defs
"""FlashAttention's online softmax. For each query it keeps, in float32:

- `row_max`, the largest score so far;
- `row_sum`, Σ exp(score - row_max);
- `acc`, Σ exp(score - row_max) · value.
"""

import triton
import triton.language as tl

from minidsv4.kernels.triton.dot import dot

NO_SCORE = tl.constexpr(-1e30)  # finite, because exp(-inf - -inf) is NaN


@triton.jit
def load_sink(attn_sink_ptr, heads, mask):
    """The first `row_max`: the attention sink is one more score, whose value is zero."""
    return tl.maximum(tl.load(attn_sink_ptr + heads, mask, NO_SCORE), NO_SCORE)


@triton.jit
def initial_row_sum(sink):
    """Without a sink it is tiny but not 0, so that a query with no keys gives zeros."""
    return tl.where(sink > NO_SCORE, 1.0, 1e-30)


@triton.jit
def attend_tile(q, keys, values, visible, softmax_scale, row_max, row_sum, acc):
    """Take in keys and values [keys, head_dim], where `visible` [queries, keys] allows."""
    scores = tl.where(visible, dot(q, keys.T) * softmax_scale, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    probs = tl.exp(scores - new_max[:, None])
    rescale = tl.exp(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(probs, 1)
    acc = dot(probs.to(q.dtype), values, acc * rescale[:, None])
    return new_max, row_sum, acc
