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
LOG2E = tl.constexpr(1.4426950408889634)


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
    products = tl.where(visible, dot(q, keys.T), -float("inf"))
    new_max = tl.maximum(row_max, tl.max(products, 1) * softmax_scale)
    # The GPU's exponential is in base 2. So written, a score costs one multiply-add before it.
    probs = tl.exp2(products * (softmax_scale * LOG2E) - (new_max * LOG2E)[:, None])
    rescale = tl.exp(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(probs, 1)
    acc = dot(probs.to(q.dtype), values, acc * rescale[:, None])
    return new_max, row_sum, acc


@triton.jit
def merge_attention(row_max, row_sum, acc, other_max, other_sum, other_acc):
    """Take in the softmax over other keys.

    The multiply-adds are spelled out, so that they round alike wherever this is inlined.
    """
    new_max = tl.maximum(row_max, other_max)
    factor = tl.exp(row_max - new_max)
    other_factor = tl.exp(other_max - new_max)
    row_sum = tl.fma(row_sum, factor, other_sum * other_factor)
    acc = tl.fma(acc, factor[:, None].broadcast_to(acc.shape), other_acc * other_factor[:, None])
    return new_max, row_sum, acc
