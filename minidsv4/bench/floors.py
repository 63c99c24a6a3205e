"""The least time for a case: its bytes at the GPU's copy speed, and its arithmetic at its bfloat16 rate."""

import itertools
import statistics
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from minidsv4.engine.runner import Runner
from minidsv4.kernels.experts import Routes, route
from minidsv4.kernels.formats import Packed
from minidsv4.model import deepseek_v41
from minidsv4.model.deepseek_v41 import DeepseekV41, Layer

# Looked up or read in part, or reached another way.
NOT_READ_WHOLE = {
    "embed",
    "markov_embed",
    "table",
    "classes",
    "routed",
    "model",
    "weights",
    "config",
    "backend",
    "input_norms",
}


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
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source)), 2 * 8192**3 / _seconds(lambda: a @ b.T)


def _weights(part: Any) -> Iterable[Tensor]:
    """Those that every step reads whole."""
    if isinstance(part, Tensor | Packed):
        yield part if isinstance(part, Tensor) else part.data
    elif isinstance(part, list | tuple | dict):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _weights(item)
    elif hasattr(part, "__dict__"):
        yield from _weights([value for name, value in vars(part).items() if name not in NOT_READ_WHOLE])


def _bytes(part: Any) -> int:
    return sum(weight.nbytes for weight in _weights(part))


def _expert_bytes(layer: Layer) -> int:
    return sum(stack[0].nbytes for stack in layer.ffn.routed)


def distinct_experts(runner: Runner, work: Callable[[], object], steps: int) -> list[float]:
    """For each layer, the drafter's first: the median over the last `steps` of `work`, which runs without graphs."""
    counts: dict[int, list[Tensor]] = {}

    def counted(x: Tensor, gate: Tensor, *settings: Any) -> Routes:
        routes = route(x, gate, *settings)
        counts.setdefault(id(gate), []).append(routes.count.count_nonzero())
        return routes

    with mock.patch.object(deepseek_v41, "route", counted), runner.without_graphs():
        work()
    return [float(torch.stack(counts[id(layer.ffn.gate)][-steps:]).float().median()) for layer in _layers(runner)]


def _layers(runner: Runner) -> list[Layer]:
    assert isinstance(runner.model, DeepseekV41)
    return (runner.drafter.layers if runner.drafter else []) + runner.model.layers


def decode_bytes(runner: Runner, distinct: list[float]) -> float:
    drafter = _bytes([runner.drafter, runner.model.head]) if runner.drafter else 0
    routed = sum(count * _expert_bytes(layer) for count, layer in zip(distinct, _layers(runner), strict=True))
    return _bytes(runner.model) + drafter + routed


def prefill_work(model: DeepseekV41, rows: int) -> tuple[float, float]:
    """Under bounded replay: the operations before the cut, and the bytes of one read of the later layers."""
    c = model.config
    front, back = model.layers[: c.cut], model.layers[c.cut :]
    products = sum(weight.numel() for weight in _weights([front, model.engrams]))
    products += len(front) * c.num_experts_per_tok * 3 * c.hidden_size * c.moe_intermediate_size
    keys = sum(c.sliding_window + c.index_topk * bool(c.ratio(layer)) for layer in range(c.cut))
    products += 2 * keys * c.num_attention_heads * c.head_dim
    return 2.0 * rows * products, _bytes(back) + sum(c.n_routed_experts * _expert_bytes(layer) for layer in back)
