"""The least time for a case: its bytes at the GPU's copy speed, and its arithmetic at its bfloat16 rate."""

import itertools
import statistics
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor

from minidsv4.engine.runner import Runner
from minidsv4.kernels.experts import Router, Routes, route
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.experts import Experts
from minidsv4.model.footprint import experts_of, read_bytes, read_whole


def _seconds(operation: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        operation()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e3


def measure_ceilings() -> tuple[float, float]:
    """Bytes a second, counting reads and writes, and floating-point operations a second."""
    source, target = torch.randn(2, 1 << 29, device="cuda")
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    flops = 2 * 8192**3 / _seconds(lambda: a @ b.T)
    # Copies are slower for about 0.1 s after much memory is freed, and a low ceiling would flatter every ratio.
    return 2 * source.nbytes / min(_seconds(lambda: target.copy_(source)) for _ in range(60)), flops


def distinct_experts(
    runner: Runner, work: Callable[[], object], steps: int
) -> dict[Experts, float]:
    """For each layer: the median over the last `steps` of `work`, which runs without graphs."""
    counts: dict[int, list[Tensor]] = {}

    def counted(x: Tensor, router: Router, given: Tensor | None) -> Routes:
        routes = route(x, router, given)
        counts.setdefault(id(router), []).append(routes.count.count_nonzero())
        return routes

    with mock.patch("minidsv4.model.experts.route", counted), runner.without_graphs():
        work()
    layers = experts_of([runner.model, runner.drafter])
    return {
        layer: float(torch.stack(counts[id(layer.router)][-steps:]).float().median())
        for layer in layers
    }


def decode_bytes(runner: Runner, distinct: dict[Experts, float]) -> float:
    drafter = read_bytes([runner.drafter, runner.model.vocabulary]) if runner.drafter else 0
    return (
        read_bytes(runner.model)
        + drafter
        + sum(count * layer.expert_bytes for layer, count in distinct.items())
    )


def prefill_work(model: DeepseekV41, rows: int) -> tuple[float, float]:
    """Under bounded replay: the operations before the cut, and the bytes of one read of the later layers."""
    c = model.config
    front, back = model.layers[: c.cut], model.layers[c.cut :]
    products = sum(weight.numel() for weight in read_whole([front, model.engrams]))
    products += len(front) * c.num_experts_per_tok * 3 * c.hidden_size * c.moe_intermediate_size
    selected = [
        min(c.index_topk, rows // c.ratio(layer)) if c.ratio(layer) else 0 for layer in range(c.cut)
    ]
    products += 2 * (c.cut * c.sliding_window + sum(selected)) * c.num_attention_heads * c.head_dim
    routed = sum(c.n_routed_experts * layer.ffn.expert_bytes for layer in back)
    return 2.0 * rows * products, read_bytes(back) + routed
