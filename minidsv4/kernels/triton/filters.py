# mypy: allow-untyped-defs, allow-incomplete-defs
"""Top-k, top-p and min-p without a sort.

Top-k and top-p both keep a token if the tokens that rank ahead of it weigh less than a budget. For
top-k each token weighs 1, and for top-p exp((logit - best) / temperature). So each comes down to a
*cutoff*: the lowest logit that stays, and how many of the tokens with just that logit do.

One program has a whole row, and adds in a fixed order. So the result depends on the row alone.
Thread i has the *column* of the places i, i + NUM_THREADS and so on. Tiles are [threads, places in
the column, pivots], with 1 for an axis that they lack.
"""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.online_softmax import LOG2E

INF = tl.constexpr(float("inf"))
NUM_THREADS = tl.constexpr(1024)
DEPTH = tl.constexpr(16)  # of a tile; twice that in the passes that need few registers
NUM_PIVOTS = tl.constexpr(8)


@triton.jit
def _threads():
    return tl.arange(0, NUM_THREADS)[:, None, None]


@triton.jit
def _places(start, depth: tl.constexpr):
    return start + _threads() + tl.arange(0, depth)[None, :, None] * NUM_THREADS


@triton.jit
def _load_tile(row_ptr, start, column_ends, depth: tl.constexpr):
    places = _places(start, depth)
    return tl.load(row_ptr + places, places < column_ends, -INF)


# These reduce a tile axis by axis. Flattening it would send it through shared memory.
@triton.jit
def _max(x):
    return tl.max(tl.max(tl.max(x, 2), 1), 0)


@triton.jit
def _min(x):
    return -_max(-x)


@triton.jit
def _sum(x):
    return tl.sum(tl.sum(tl.sum(x, 2), 1), 0)


@triton.jit
def _weights(logits, best, log2_scale):
    """`log2_scale` is log₂ e / temperature; or None, for tokens that each weigh 1."""
    if log2_scale is None:
        return 1.0
    else:
        return tl.exp2((logits - best) * log2_scale)


@triton.jit
def _pivots(low, high):
    """Evenly spaced. Whatever the rounding, the first is `low` and the last `high`."""
    indices = tl.arange(0, NUM_PIVOTS)[None, None, :]
    pivots = tl.minimum(low + (high - low) * (indices / (NUM_PIVOTS - 1)), high)
    return tl.where(indices == 0, low, tl.where(indices == NUM_PIVOTS - 1, high, pivots))


@triton.jit
def _weigh(row_ptr, end, column_ends, pivots, best, log2_scale):
    """For each pivot, what the logits from it up weigh."""
    sums = tl.zeros((NUM_THREADS, 1, NUM_PIVOTS), tl.float32)
    for start in range(0, end, DEPTH * NUM_THREADS):
        logits = _load_tile(row_ptr, start, column_ends, DEPTH)
        weights = _weights(logits, best, log2_scale)
        sums += tl.sum((logits >= pivots).to(tl.float32) * weights, 1, keep_dims=True)
    return tl.sum(sums, 0, keep_dims=True)


@triton.jit
def _bracket(pivots, weights, budget, low):
    """The two pivots between which the budget runs out. Past the last one comes infinity."""
    floor = tl.maximum(_max(tl.where(weights >= budget, pivots, low)), low)
    ceiling = _min(tl.where(pivots > floor, pivots, INF))
    return floor, ceiling


@triton.jit
def _compact(row_ptr, end, column_ends, floor, ceiling, out_ptr):
    """Keep the logits from `floor` to below `ceiling`. Returns the new column ends and extremes.

    Each thread moves them to the front of its own column, so none needs another's count.
    """
    new_ends = _threads()
    lows = tl.full(new_ends.shape, INF, tl.float32)
    highs = -lows
    for start in range(0, end, DEPTH * NUM_THREADS):
        logits = _load_tile(row_ptr, start, column_ends, DEPTH)
        stays = (logits >= floor) & (logits < ceiling)
        steps = tl.where(stays, NUM_THREADS, 0)
        tl.store(out_ptr + (new_ends + tl.cumsum(steps, 1) - steps), logits, stays)
        new_ends += tl.sum(steps, 1, keep_dims=True)
        lows = tl.minimum(lows, tl.min(tl.where(stays, logits, INF), 1, keep_dims=True))
        highs = tl.maximum(highs, tl.max(tl.where(stays, logits, -INF), 1, keep_dims=True))
    tl.debug_barrier()  # Triton does not promise that the thread which stored a place loads it
    return new_ends, _min(lows), _max(highs)


@triton.jit
def _find_cutoff(logits_ptr, scratch_ptr, vocab_size, budget, low, high, best, log2_scale):
    """The cutoff's logit, from `low` to `high`; what weighs ahead of it; how many tokens have it.

    As in quickselect, each round weighs the candidates against pivots, and keeps those between the
    two where the budget runs out. Only the first reads the whole row. No round keeps both
    extremes, so the search ends.
    """
    candidates_ptr = logits_ptr
    end = vocab_size
    column_ends = tl.full((NUM_THREADS, 1, 1), vocab_size, tl.int32)
    weight_ahead = 0.0
    is_open = tl.full((), True, tl.int1)
    while is_open:
        pivots = _pivots(low, high)
        weights = weight_ahead + _weigh(candidates_ptr, end, column_ends, pivots, best, log2_scale)
        floor, ceiling = _bracket(pivots, weights, budget, low)
        weight_ahead = _max(tl.where(pivots > floor, weights, weight_ahead))

        column_ends, low, high = _compact(
            candidates_ptr, end, column_ends, floor, ceiling, scratch_ptr
        )
        candidates_ptr = scratch_ptr
        end = _max(column_ends - _threads())
        low = low if end > 0 else floor  # rounding can leave no candidate
        is_open = low < high
    return low, weight_ahead, _sum((column_ends - _threads()) // NUM_THREADS)


@triton.jit
def _find_last_tie(logits_ptr, vocab_size, cutoff, max_ties):
    """The last token with the cutoff's logit that has fewer than `max_ties` such before it."""
    # Find its tile by counting, and then its place there by halving.
    start = -DEPTH * NUM_THREADS
    num_before = 0
    is_tie = tl.zeros((NUM_THREADS, DEPTH, 1), tl.int32)
    num_in_tile = 0
    while (num_before + num_in_tile < max_ties) & (start < vocab_size):
        start += DEPTH * NUM_THREADS
        num_before += num_in_tile
        is_tie = (_load_tile(logits_ptr, start, vocab_size, DEPTH) == cutoff).to(tl.int32)
        num_in_tile = _sum(is_tie)

    token_ids = _places(start, DEPTH)
    last_tie = start
    step = DEPTH * NUM_THREADS // 2
    while step > 0:
        if num_before + _sum(tl.where(token_ids < last_tie + step, is_tie, 0)) < max_ties:
            last_tie += step
        step //= 2
    return last_tie


# Wider loads would give a thread neighbouring places, and not a column.
@triton.jit(
    do_not_specialize=["vocab_size"], do_not_specialize_on_alignment=["logits_ptr", "out_ptr"]
)
def filter_kernel(
    logits_ptr,
    stride_logits,
    vocab_size,
    temperature_ptr,
    top_k_ptr,
    top_p_ptr,
    min_p_ptr,
    stride_settings,
    out_ptr,
):
    """Grid (rows). Until the end, the row of the output is the search's scratch."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride_logits
    out_ptr += row * vocab_size
    log2_scale = LOG2E / tl.maximum(tl.load(temperature_ptr + row * stride_settings), 1e-20)
    top_k = tl.load(top_k_ptr + row * stride_settings)
    top_p = tl.load(top_p_ptr + row * stride_settings)
    min_p = tl.load(min_p_ptr + row * stride_settings)

    lows = tl.full((NUM_THREADS, 1, 1), INF, tl.float32)
    highs = -lows
    for start in range(0, vocab_size, 2 * DEPTH * NUM_THREADS):
        logits = _load_tile(logits_ptr, start, vocab_size, 2 * DEPTH)
        lows = tl.minimum(lows, tl.min(tl.where(logits > -INF, logits, INF), 1, keep_dims=True))
        highs = tl.maximum(highs, tl.max(logits, 1, keep_dims=True))
    best = _max(highs)

    cutoff = _min(lows)
    num_ties = 0
    max_ties = INF  # of the tokens at the cutoff, so many stay
    if top_k < vocab_size:
        cutoff, num_ahead, num_ties = _find_cutoff(
            logits_ptr, out_ptr, vocab_size, top_k, cutoff, best, best, None
        )
        max_ties = top_k - num_ahead

    if top_p < 1:
        # The pass for the total also narrows the search, so that few candidates need to be moved.
        pivots = _pivots(cutoff, best)
        weights = _weigh(logits_ptr, vocab_size, vocab_size, pivots, best, log2_scale)
        num_dropped_ties = tl.maximum(num_ties - max_ties, 0)
        budget = top_p * (_max(weights) - num_dropped_ties * _weights(cutoff, best, log2_scale))
        low, high = _bracket(pivots, weights, budget, cutoff)
        p_cutoff, weight_ahead, num_ties = _find_cutoff(
            logits_ptr, out_ptr, vocab_size, budget, low, tl.minimum(high, best), best, log2_scale
        )
        p_max_ties = (budget - weight_ahead) / _weights(p_cutoff, best, log2_scale)
        max_ties = p_max_ties if p_cutoff > cutoff else tl.minimum(max_ties, p_max_ties)
        cutoff = p_cutoff

    max_ties = tl.maximum(max_ties, 1)  # so the best token stays
    last_tie = vocab_size
    if num_ties - 1 >= max_ties:
        last_tie = _find_last_tie(logits_ptr, vocab_size, cutoff, max_ties)

    tl.debug_barrier()  # the scratch is free
    for start in range(0, vocab_size, 2 * DEPTH * NUM_THREADS):
        token_ids = _places(start, 2 * DEPTH)
        logits = _load_tile(logits_ptr, start, vocab_size, 2 * DEPTH)
        is_dropped = (logits < cutoff) | ((logits == cutoff) & (token_ids > last_tie))
        is_dropped |= _weights(logits, best, log2_scale) < min_p
        tl.store(out_ptr + token_ids, tl.where(is_dropped, -INF, logits), token_ids < vocab_size)


def apply_filters(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    num_rows, vocab_size = logits.shape
    assert temperature.stride(0) == top_k.stride(0) == top_p.stride(0) == min_p.stride(0)
    out = logits.new_empty(num_rows, vocab_size)
    launch(
        filter_kernel,
        (num_rows,),
        logits_ptr=logits,
        stride_logits=logits.stride(0),
        vocab_size=vocab_size,
        temperature_ptr=temperature,
        top_k_ptr=top_k,
        top_p_ptr=top_p,
        min_p_ptr=min_p,
        stride_settings=temperature.stride(0),
        out_ptr=out,
        num_warps=NUM_THREADS.value // 32,
    )
    return out
