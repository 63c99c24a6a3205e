"""Experts chosen by a file, for benchmarks: random weights alone would route almost uniformly."""

import numpy as np
import torch
from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.errors import StartupError
from minidsv4.kernels.ops.moe import Router


class RoutingTrace:
    """One layer's part of a trace. Requests and positions beyond its end wrap around."""

    def __init__(self, topk_ids: Tensor, layer_id: int) -> None:
        self.topk_ids = topk_ids  # int64 [requests, positions, layers, topk]
        self.layer_id = layer_id

    def __call__(self, batch: Batch) -> Tensor:
        """int64 [rows, topk]."""
        num_requests, num_positions = self.topk_ids.shape[:2]
        of_layer = self.topk_ids[:, :, self.layer_id]
        return of_layer[batch.request_indices % num_requests, batch.positions % num_positions]


def read_routing_trace(path: str, routers: list[Router]) -> list[RoutingTrace]:
    """One for each layer."""
    try:
        with open(path, "rb") as file:
            ids = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise StartupError(f"--routing-trace: cannot read {path}: {error}") from None
    topk = routers[0].topk
    num_experts = len(routers[0].gate)
    if ids.shape[2:] != (len(routers), topk) or ids.dtype.kind not in "iu" or not ids.size:
        raise StartupError(
            f"--routing-trace must hold integers [requests, positions, {len(routers)}, {topk}], "
            f"not {ids.dtype} {list(ids.shape)}"
        )
    if ids.min() < 0 or ids.max() >= num_experts:
        raise StartupError(f"--routing-trace names experts outside 0 to {num_experts - 1}")
    topk_ids = torch.from_numpy(ids.astype(np.int64, order="C")).to(routers[0].gate.device)
    return [RoutingTrace(topk_ids, layer_id) for layer_id in range(len(routers))]
