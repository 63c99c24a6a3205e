# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.experts import Expert, Router, Routes
from minidsv4.kernels.launch_triton import begin, launch
from minidsv4.kernels.linear import Gating
from minidsv4.kernels.linear_triton import in_parts, sum_of_parts
from minidsv4.kernels.matmul_triton import matmul


@triton.jit(do_not_specialize=["parts", "first", "end"])
def _choose(
    logits, parts, bias, factor, given, first, end, chosen, weights,
    EXPERTS: tl.constexpr, SPAN: tl.constexpr, PER_ROW: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZED: tl.constexpr,
):  # fmt: skip
    expert, rank = (
        tl.arange(0, triton.next_power_of_2(EXPERTS)),
        tl.arange(0, triton.next_power_of_2(PER_ROW)),
    )
    merit = tl.load(bias + expert, expert < EXPERTS, -float("inf"))
    row = begin()
    x = sum_of_parts(logits, row, parts, expert, SPAN)
    if SOFTMAX:
        merit += x
        score = tl.exp(merit - tl.max(merit))
    else:
        e = tl.exp(-tl.abs(x))
        # softplus, by a series where 1 + e would lose digits
        score = tl.where(e < 0.02, e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25))), tl.log(1 + e))
        score = tl.sqrt(tl.maximum(x, 0) + score)
        merit += score
    if given is None:
        # A row of NaN must still name distinct experts.
        merit = tl.where(expert < EXPERTS, tl.where(merit > -1e30, merit, -1e30), -float("inf"))
        picks = tl.zeros(rank.shape, tl.int32)
        for i in tl.range(PER_ROW, loop_unroll_factor=1):
            winner = tl.min(tl.where(merit == tl.max(merit), expert, EXPERTS))
            picks, merit = (
                tl.where(rank == i, winner, picks),
                tl.where(expert == winner, -float("inf"), merit),
            )
    else:
        picks = tl.load(given + row * PER_ROW + rank, rank < PER_ROW, 0).to(tl.int32)
    score = tl.where(rank < PER_ROW, tl.gather(score, picks, 0), 0)
    if NORMALIZED:
        score /= tl.sum(score) + 1e-20
    tl.store(chosen + row * PER_ROW + rank, picks - first, rank < PER_ROW)
    tl.store(
        weights + row * PER_ROW + rank,
        tl.where((first <= picks) & (picks < end), score * factor, 0),
        rank < PER_ROW,
    )


@triton.jit(do_not_specialize=["most", "total"])
def _gather(chosen, most, total, count, pairs, SPAN: tl.constexpr):
    expert, found = begin(), 0
    for start in range(0, total, SPAN):
        pair = start + tl.arange(0, SPAN)
        mine = tl.load(chosen + pair, pair < total, -1) == expert
        tl.store(pairs + expert * most + found + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        found += tl.sum(mine.to(tl.int32))
    tl.store(count + expert, found)


def route(x: Tensor, router: Router, given: Tensor | None = None) -> Routes:
    logits, rows, experts, own = in_parts(x, router.gate), len(x), len(router.gate), router.own
    chosen, weight = (
        logits.new_empty(rows, router.per_row, dtype=dtype)
        for dtype in (torch.int32, torch.float32)
    )
    count, pairs = (
        chosen.new_empty(len(own)),
        chosen.new_empty(len(own), rows if given is None else chosen.numel()),
    )
    launch(
        _choose, (rows,), logits, logits.shape[1], router.bias, router.factor, given, own.start, own.stop, chosen,
        weight, experts, logits.shape[2], router.per_row, router.softmax, router.normalized,
        num_warps=1 if logits.shape[1] == 1 or experts <= 64 else 4,
    )  # fmt: skip
    span, warps = (4096, 16) if rows > 64 else (128, 1)
    launch(
        _gather,
        (len(own),),
        chosen,
        pairs.shape[1],
        chosen.numel(),
        count,
        pairs,
        span,
        num_warps=warps,
    )
    return Routes(weight, count, pairs, router.per_row / experts)


def experts(x: Tensor, routes: Routes, stack: Expert, gating: Gating, settled: bool) -> Tensor:
    hidden = matmul(x[:, None], stack.gate_up, gating, routes, stack.gate_up_bias, settled)
    return matmul(hidden[:, None], stack.down, None, routes, stack.down_bias).unflatten(
        0, routes.weight.shape
    )
