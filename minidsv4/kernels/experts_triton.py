# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.experts import Expert, Routes
from minidsv4.kernels.launch_triton import begin, launch
from minidsv4.kernels.linear_triton import in_parts, linear, sum_of_parts
from minidsv4.kernels.matmul_triton import matmul


@triton.jit(do_not_specialize=["parts"])
def _choose(
    logits, parts, bias, factor, chosen, weights,
    EXPERTS: tl.constexpr, SPAN: tl.constexpr, PER_ROW: tl.constexpr, NORMALIZED: tl.constexpr,
):  # fmt: skip
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    merit = tl.load(bias + expert, expert < EXPERTS, 0)
    row = begin()
    x = sum_of_parts(logits, row, parts, expert, SPAN)
    e = tl.exp(-tl.abs(x))
    # softplus, by a series where 1 + e would lose digits
    score = tl.sqrt(tl.maximum(x, 0) + tl.where(e < 0.02, e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25))), tl.log(1 + e)))
    merit += score
    # A row of NaN must still name distinct experts.
    merit = tl.where(expert < EXPERTS, tl.where(merit > -1e30, merit, -1e30), -float("inf"))
    rank = tl.full(expert.shape, PER_ROW, tl.int32)
    for i in tl.range(PER_ROW, loop_unroll_factor=1):
        wins = expert == tl.min(tl.where(merit == tl.max(merit), expert, EXPERTS))
        rank, merit = tl.where(wins, i, rank), tl.where(wins, -float("inf"), merit)
    if NORMALIZED:
        score /= tl.sum(tl.where(rank < PER_ROW, score, 0)) + 1e-20
    tl.store(chosen + row * PER_ROW + rank, expert, rank < PER_ROW)
    tl.store(weights + row * PER_ROW + rank, score * factor, rank < PER_ROW)


@triton.jit(do_not_specialize=["rows", "total"])
def _gather(chosen, rows, total, count, pairs, SPAN: tl.constexpr):
    expert, found = begin(), 0
    for start in range(0, total, SPAN):
        pair = start + tl.arange(0, SPAN)
        mine = tl.load(chosen + pair, pair < total, -1) == expert
        tl.store(pairs + expert * rows + found + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        found += tl.sum(mine.to(tl.int32))
    tl.store(count + expert, found)


def route(x: Tensor, gate: Tensor, bias: Tensor, per_row: int, normalized: bool, factor: float) -> Routes:
    logits, rows, experts = in_parts(x, gate), len(x), len(gate)
    chosen = logits.new_empty(rows, per_row, dtype=torch.int32)
    routes = Routes(logits.new_empty(rows, per_row), chosen.new_empty(experts), chosen.new_empty(experts, rows))
    arguments = logits, logits.shape[1], bias, factor, chosen, routes.weight, experts, logits.shape[2]
    launch(
        _choose, (rows,), *arguments, per_row, normalized, num_warps=1 if logits.shape[1] == 1 or experts <= 64 else 4
    )
    span, warps = (4096, 16) if rows > 64 else (128, 1)
    launch(_gather, (experts,), chosen, rows, rows * per_row, routes.count, routes.pairs, span, num_warps=warps)
    return routes


def experts(x: Tensor, routes: Routes, routed: Expert, shared: Expert, limit: float) -> tuple[Tensor, Tensor]:
    # The shared expert goes first: its weights arrive while the routes are made. And it settles them for the routed
    # products, which read them before they wait for the kernel before.
    common = linear(linear(x, shared.gate_up, limit), shared.down)
    hidden = matmul(x[:, None], routed.gate_up, limit, routes)
    y = matmul(hidden[:, None], routed.down, None, routes, routes.weight)
    return y.unflatten(0, routes.weight.shape), common[:, None]
