# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Radix select: the k-th largest of a row's scores, found bit by bit without sorting.

Scores are compared as *keys*: uint32 in the same order, with 0 for no score. The items are the
row's first `count` columns or, with `use_shortlist`, the `count` columns that the shortlist names.
"""

import triton
import triton.language as tl


@triton.jit
def load_keys(scores_ptr, shortlist_ptr, use_shortlist, start, count, BLOCK_N: tl.constexpr):
    """The columns and the keys of BLOCK_N items from `start` on."""
    offs = start + tl.arange(0, BLOCK_N)
    columns = tl.load(shortlist_ptr + offs, offs < count, 0) if use_shortlist else offs
    scores = tl.load(scores_ptr + columns, offs < count, 0)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
    # Flip every bit of a negative float, and only the sign bit of a positive one.
    keys = (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)
    return columns, tl.where(offs < count, tl.maximum(keys, 1), 0).to(tl.uint32)


@triton.jit
def count_at_least(threshold, first_keys, scores_ptr, shortlist_ptr, use_shortlist, count):
    """How many keys reach the threshold. `first_keys` are in registers, and usually are all."""
    BLOCK_N: tl.constexpr = first_keys.shape[0]
    reached = (first_keys >= threshold).to(tl.int32)
    for start in range(BLOCK_N, count, BLOCK_N):
        keys = load_keys(scores_ptr, shortlist_ptr, use_shortlist, start, count, BLOCK_N)[1]
        reached += (keys >= threshold).to(tl.int32)
    return tl.sum(reached)


@triton.jit
def find_threshold(first_keys, scores_ptr, shortlist_ptr, use_shortlist, count, K: tl.constexpr):
    """A key that K items reach, and no more but for ties."""
    threshold = tl.zeros((), tl.uint32)
    bit = tl.full((), 0x80000000, tl.uint32)
    num_reaching = count
    while (bit > 0) & (num_reaching > K):
        trial = threshold | bit
        num_reaching_trial = count_at_least(
            trial, first_keys, scores_ptr, shortlist_ptr, use_shortlist, count
        )
        threshold = tl.where(num_reaching_trial >= K, trial, threshold)
        num_reaching = tl.where(num_reaching_trial >= K, num_reaching_trial, num_reaching)
        bit = bit >> 1
    return tl.maximum(threshold, 1).to(tl.uint32)


@triton.jit
def write_shortlist(scores_ptr, shortlist_ptr, count, K: tl.constexpr, BLOCK_N: tl.constexpr):
    """List the columns of a long row that can be among its top K, and return how many they are.

    The row is folded into BLOCK_N maxima. Whatever is below the top K of those cannot win. So the
    row is read twice, and not once for each bit.
    """
    maxima = tl.zeros((BLOCK_N,), tl.uint32)
    for start in tl.range(0, count, BLOCK_N, loop_unroll_factor=2):
        keys = load_keys(scores_ptr, shortlist_ptr, False, start, count, BLOCK_N)[1]
        maxima = tl.maximum(maxima, keys)
    num_maxima = tl.full((), BLOCK_N, tl.int32)
    threshold = find_threshold(maxima, scores_ptr, shortlist_ptr, False, num_maxima, K)

    length = 0
    for start in range(0, count, BLOCK_N):
        columns, keys = load_keys(scores_ptr, shortlist_ptr, False, start, count, BLOCK_N)
        is_listed = keys >= threshold
        tl.store(shortlist_ptr + length + tl.cumsum(is_listed.to(tl.int32)) - 1, columns, is_listed)
        length += tl.sum(is_listed.to(tl.int32))
    tl.debug_barrier()  # threads go on to read what others have listed
    return length
