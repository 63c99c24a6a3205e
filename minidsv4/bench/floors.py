"""The least time for a case: its bytes at the GPU's copy speed, its FLOPs at its bfloat16 rate."""

import functools
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.engine.runner import ModelRunner
from minidsv4.kernels.host_memory import host_tensor
from minidsv4.model.deepseek_v41 import DeepseekV41
from minidsv4.model.footprint import dense_bytes, dense_weights, find_all
from minidsv4.model.layers.moe import MoE


@dataclass(frozen=True)
class Work:
    flops: float = 0
    num_bytes: float = 0


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # counting reads and writes
    flops_per_second: float

    def floor(self, work: Work) -> float:
        return work.flops / self.flops_per_second + work.num_bytes / self.bytes_per_second


def _median_seconds(operation: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        operation()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e3


def measure_ceilings() -> Ceilings:
    source, target = torch.randn(2, 1 << 29, device="cuda")
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    gemm_seconds = _median_seconds(lambda: a @ b.T)
    # Copies are slower for about 0.1 s after much memory is freed, and a low ceiling would flatter
    # every ratio. So take the best of about a second.
    copy_seconds = min(_median_seconds(lambda: target.copy_(source)) for _ in range(60))
    return Ceilings(2 * source.nbytes / copy_seconds, 2 * 8192**3 / gemm_seconds)


def measure_link_speed() -> float:
    """Bytes a second from pinned host memory to the GPU."""
    source = host_tensor(1, 1 << 29, torch.uint8, torch.device("cuda"))
    target = torch.empty_like(source, device="cuda")
    return source.nbytes / _median_seconds(lambda: target.copy_(source, non_blocking=True))


def distinct_experts(
    runner: ModelRunner, generate: Callable[[], object], num_steps: int
) -> dict[MoE, float]:
    """For each layer, the median over the last steps of `generate`, which runs without graphs."""
    layers = find_all([runner.stages.model, runner.stages.drafter], MoE)
    counts: dict[MoE, list[int]] = {layer: [] for layer in layers}

    def count(layer: MoE, topk_ids: Tensor, batch: Batch) -> None:
        counts[layer].append(len(topk_ids.unique()))

    runner.use_graphs = False
    for layer in layers:
        layer.on_route = functools.partial(count, layer)
    try:
        generate()
    finally:
        runner.use_graphs = True
        for layer in layers:
            layer.on_route = None
    return {layer: statistics.median_low(counts[layer][-num_steps:]) for layer in layers}


def decode_work(runner: ModelRunner, distinct: dict[MoE, float]) -> Work:
    """The model and its drafter each read the head."""
    dense = dense_bytes(runner.stages.model) + dense_bytes(runner.stages.drafter)
    routed = sum(count * layer.expert_bytes for layer, count in distinct.items())
    return Work(num_bytes=dense + routed)


def prefill_work(model: DeepseekV41, num_rows: int) -> Work:
    """Under bounded replay: the FLOPs before the cut, and one read of the later layers."""
    config = model.config
    front = model.layers[: config.cut]
    back = model.layers[config.cut :]

    # Multiply-adds for one row.
    dense = sum(weight.numel() for weight in dense_weights([front, model.engrams]))
    one_expert = 3 * config.hidden_size * config.moe_intermediate_size
    routed = len(front) * config.num_experts_per_tok * one_expert
    ratios = filter(None, map(config.compress_ratio, range(config.cut)))
    num_selected = sum(min(config.index_topk, num_rows // ratio) for ratio in ratios)
    num_keys = len(front) * config.sliding_window + num_selected
    attention = 2 * num_keys * config.num_attention_heads * config.head_dim

    routed_bytes = sum(config.n_routed_experts * layer.ffn.expert_bytes for layer in back)
    return Work(2.0 * num_rows * (dense + routed + attention), dense_bytes(back) + routed_bytes)
