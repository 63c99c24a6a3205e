# mypy: allow-untyped-defs, allow-incomplete-defs
"""Mixture of experts: the top k of each row, each expert's list of pairs, and the grouped GEMMs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.gemm import Gemm, Routing
from minidsv4.kernels.ops.linear import SwiGLU
from minidsv4.kernels.ops.moe import ExpertWeights, MoEOutput, Router, Routes
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.gemm import run_gemm
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.split_k import linear_partials, sum_partials
from minidsv4.kernels.triton.sublayer_output import load_sublayer_output, sublayer_output_arguments


@triton.jit
def _softplus(x):
    """max(x, 0) + log(1 + e) with e = exp(-|x|), by the series where 1 + e would lose digits."""
    e = tl.exp(-tl.abs(x))
    series = e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25)))
    log1p = tl.where(e < 0.02, series, tl.log(1 + e))
    return tl.maximum(x, 0) + log1p


@triton.jit(do_not_specialize=["num_partials", "local_start", "local_end", "capacity"])
def route_topk_kernel(
    partials_ptr,  # of the logits
    num_partials,
    SPLITS: tl.constexpr,
    bias_ptr,
    scaling_factor,
    given_ids_ptr,
    local_start,
    local_end,
    local_ids_ptr,  # out: int32 [rows, topk], counted from this rank's first expert
    topk_weights_ptr,
    capacity,  # of an expert's list of pairs
    counts_ptr,
    pairs_ptr,
    NUM_EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
):
    """Grid (rows). A program holds the scores of all experts, and takes the maximum TOPK times."""
    offs_e = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    offs_k = tl.arange(0, triton.next_power_of_2(TOPK))
    mask_e = offs_e < NUM_EXPERTS
    mask_k = offs_k < TOPK
    bias = tl.load(bias_ptr + offs_e, mask_e, -float("inf"))
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)

    logits = sum_partials(partials_ptr, num_partials, SPLITS, row, offs_e)
    if SOFTMAX:
        biased = bias + logits
        scores = tl.exp(biased - tl.max(biased))
        if not RENORMALIZE:  # which would cancel the denominator
            scores /= tl.sum(scores)
    else:
        scores = tl.sqrt(_softplus(logits))
        biased = bias + scores

    if given_ids_ptr is None:
        # A row of NaN must still name distinct experts, so NaN becomes a low, finite score.
        biased = tl.where(biased > -1e30, biased, -1e30)
        biased = tl.where(mask_e, biased, -float("inf"))
        topk_ids = tl.zeros(offs_k.shape, tl.int32)
        for i in tl.range(TOPK, loop_unroll_factor=1):
            best = tl.min(tl.where(biased == tl.max(biased), offs_e, NUM_EXPERTS))
            topk_ids = tl.where(offs_k == i, best, topk_ids)
            biased = tl.where(offs_e == best, -float("inf"), biased)
    else:
        topk_ids = tl.load(given_ids_ptr + row * TOPK + offs_k, mask_k, 0).to(tl.int32)

    topk_weights = tl.where(mask_k, tl.gather(scores, topk_ids, 0), 0)
    if RENORMALIZE:
        topk_weights /= tl.sum(topk_weights) + 1e-20
    tl.store(local_ids_ptr + row * TOPK + offs_k, topk_ids - local_start, mask_k)
    is_local = (local_start <= topk_ids) & (topk_ids < local_end)
    topk_weights = tl.where(is_local, topk_weights * scaling_factor, 0)
    tl.store(topk_weights_ptr + row * TOPK + offs_k, topk_weights, mask_k)

    # With room for one pair an expert there is nothing to gather, so this launch does it all.
    if capacity == 1:
        is_chosen = (offs_e[:, None] == topk_ids[None, :]) & mask_k[None, :]
        mask_local = (local_start <= offs_e) & (offs_e < local_end)
        tl.store(counts_ptr + offs_e - local_start, tl.sum(is_chosen.to(tl.int32), 1), mask_local)
        tl.store(pairs_ptr + topk_ids - local_start, offs_k, mask_k & is_local)


@triton.jit(do_not_specialize=["capacity", "num_pairs"])
def route_pairs_kernel(
    local_ids_ptr,
    capacity,
    num_pairs,
    counts_ptr,
    pairs_ptr,
    BLOCK_PAIRS: tl.constexpr,
):
    """Grid (local experts). A program scans all pairs for its expert's, so it needs no atomics."""
    pdl_wait()
    expert = tl.program_id(0).to(tl.int64)
    count = 0
    for start in range(0, num_pairs, BLOCK_PAIRS):
        pairs = start + tl.arange(0, BLOCK_PAIRS)
        matches = tl.load(local_ids_ptr + pairs, pairs < num_pairs, -1) == expert
        end_ptr = pairs_ptr + expert * capacity + count
        tl.store(end_ptr + tl.cumsum(matches.to(tl.int32)) - 1, pairs, matches)
        count += tl.sum(matches.to(tl.int32))
    tl.store(counts_ptr + expert, count)


def route(x: Tensor, router: Router, topk_ids: Tensor | None = None) -> Routes:
    logit_partials = linear_partials(x, router.gate)
    num_rows = x.shape[0]
    num_experts = router.gate.shape[0]
    local_ids = x.new_empty(num_rows, router.topk, dtype=torch.int32)
    topk_weights = x.new_empty(num_rows, router.topk, dtype=torch.float32)
    num_local = len(router.local_experts)
    capacity = num_rows if topk_ids is None else local_ids.numel()
    counts = local_ids.new_empty(num_local)
    pairs = local_ids.new_empty(num_local, capacity)
    launch(
        route_topk_kernel,
        (num_rows,),
        **logit_partials.arguments(),
        bias_ptr=router.bias,
        scaling_factor=router.scaling_factor,
        given_ids_ptr=topk_ids,
        local_start=router.local_experts.start,
        local_end=router.local_experts.stop,
        local_ids_ptr=local_ids,
        topk_weights_ptr=topk_weights,
        capacity=capacity,
        counts_ptr=counts,
        pairs_ptr=pairs,
        NUM_EXPERTS=num_experts,
        TOPK=router.topk,
        SOFTMAX=router.scoring == "softmax",
        RENORMALIZE=router.renormalize,
        # One warp reduces without barriers. More pay only when there are many partials to load.
        num_warps=1 if num_experts <= 64 else 4,
    )
    if capacity > 1:
        _list_pairs(local_ids, counts, pairs)
    return Routes(local_ids, topk_weights, counts, pairs, density=router.topk / num_experts)


def _list_pairs(local_ids: Tensor, counts: Tensor, pairs: Tensor) -> None:
    num_local, capacity = pairs.shape
    has_many_pairs = len(local_ids) > 64
    launch(
        route_pairs_kernel,
        (num_local,),
        local_ids_ptr=local_ids,
        capacity=capacity,
        num_pairs=local_ids.numel(),
        counts_ptr=counts,
        pairs_ptr=pairs,
        BLOCK_PAIRS=4096 if has_many_pairs else 128,
        num_warps=16 if has_many_pairs else 1,
    )


def fused_experts(
    x: Tensor,
    routes: Routes,
    routed: ExpertWeights,
    activation: SwiGLU,
    gemms_since_routing: int = 0,
) -> Tensor:
    routing = Routing(routes, gemms_since_routing, routed.slots)
    hidden = run_gemm(Gemm(x, routed.gate_up, routed.gate_up_bias, activation, routing))
    routing = Routing(routes, gemms_since_routing + 1, routed.slots)
    routed_out = run_gemm(Gemm(hidden, routed.down, routed.down_bias, routing=routing))
    return routed_out.unflatten(0, routes.topk_weights.shape)


@triton.jit
def moe_sum_kernel(
    dense_ptr,
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    out_ptr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). A program owns a whole row. Only ranks sum here, so most pairs are remote."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < Y_WIDTH
    y = load_sublayer_output(
        dense_ptr, routed_ptr, topk_weights_ptr, TOPK, Y_WIDTH, row, offs_d, mask, SKIP_REMOTE=True
    )
    tl.store(out_ptr + row * Y_WIDTH + offs_d, y, mask)


def moe_sum(y: MoEOutput) -> Tensor:
    num_rows, _, hidden_size = y.routed.shape
    out = y.routed.new_empty(num_rows, hidden_size)
    launch(
        moe_sum_kernel,
        (num_rows,),
        **sublayer_output_arguments(y),
        out_ptr=out,
        BLOCK_D=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out
