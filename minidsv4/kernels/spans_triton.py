# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.launch_triton import begin, cdiv, launch, padded


@triton.jit(do_not_specialize=["stride", "replay"])
def _rows_of(plan, length, out, stride, replay, SPANS: tl.constexpr):
    index, span = begin(), tl.arange(0, triton.next_power_of_2(SPANS))
    line, rows = (
        tl.load(plan + span, span < SPANS, 0),
        tl.load(plan + SPANS + span, span < SPANS, 0),
    )
    own = rows - replay * tl.load(plan + 2 * SPANS + span, span < SPANS, 0)
    from_end = tl.cumsum(own) - index
    mine = (from_end > 0) & (from_end <= own)
    tl.store(out + index, tl.sum(tl.where(mine, line, 0)))
    tl.store(
        out + stride + index,
        tl.sum(tl.where(mine, tl.load(length + line, mine, 0) + rows - from_end, 0)),
    )
    tl.store(out + 2 * stride + index, tl.sum(tl.where(mine, tl.cumsum(rows) - from_end, 0)))


def rows_of(plan: Tensor, length: Tensor, size: int, replay: bool) -> Tensor:
    out = plan.new_empty(3, size + size % 2)  # each stays aligned, as the compiled kernels expect
    launch(
        _rows_of, (size,), plan, length, out, out.stride(0), int(replay), plan.shape[1], num_warps=1
    )
    return out[:, :size]


@triton.jit(do_not_specialize=["stride", "count"])
def _recent_tokens(tokens, stride, line, position, out, count, HISTORY: tl.constexpr):
    item = begin() * 128 + tl.arange(0, 128)
    earlier = tl.load(position + item // HISTORY, item < count, -1) - item % HISTORY
    token = tl.load(
        tokens + tl.load(line + item // HISTORY, item < count, 0) * stride + earlier,
        earlier >= 0,
        -1,
    )
    tl.store(out + item, token, item < count)


def recent_tokens(tokens: Tensor, line: Tensor, position: Tensor, history: int) -> Tensor:
    out = tokens.new_empty(len(line), history)
    launch(
        _recent_tokens,
        (cdiv(out.numel(), 128),),
        tokens,
        tokens.stride(0),
        line,
        position,
        out,
        out.numel(),
        history,
    )
    return out


@triton.jit(do_not_specialize=["stride"])
def _accept(chosen, plan, tokens, stride, length, out, SPANS: tl.constexpr, MOST: tl.constexpr):
    span, other, k = begin(), tl.arange(0, triton.next_power_of_2(SPANS)), tl.arange(0, MOST)
    first = tl.sum(
        tl.load(plan + SPANS + other, other < span, 0)
        - tl.load(plan + 3 * SPANS + other, other < span, 0)
    )
    line, unsampled = tl.load(plan + span), tl.load(plan + 3 * SPANS + span)
    sampled, start = tl.load(plan + SPANS + span) - unsampled, tl.load(length + line) + unsampled
    places, choices = (
        tokens + line * stride + start + k + 1,
        tl.load(chosen + first + k, k < sampled, -1),
    )
    kept = tl.min(
        tl.where((k < sampled) & (choices != tl.load(places, k < sampled, 0)), k + 1, sampled)
    )
    tl.store(places, choices, k < kept)
    tl.store(length + line, start + kept)
    tl.store(out + 2 * span, first)
    tl.store(out + 2 * span + 1, kept)


def accept(chosen: Tensor, plan: Tensor, tokens: Tensor, length: Tensor, most: int) -> Tensor:
    out, sizes = plan.new_empty(plan.shape[1], 2), (plan.stride(0), max(32, padded(most)))
    launch(
        _accept,
        (len(out),),
        chosen,
        plan,
        tokens,
        tokens.stride(0),
        length,
        out,
        *sizes,
        num_warps=1,
    )
    return out
