"""Fills requests' traces from the very steps that generate, through the model's hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.engine.request import Request
from minidsv4.engine.sampling.sampler import FinalRows
from minidsv4.engine.stages import Stages
from minidsv4.engine.step import Step
from minidsv4.engine.trace import ByPosition
from minidsv4.model.layers.moe import MoE

# Where a request keeps some kind of value, if it wants that.
Destination = Callable[[Request], ByPosition | None]


@contextlib.contextmanager
def tracing(stages: Stages, step: Step) -> Iterator[None]:
    """A CUDA graph calls no hook, so the step must run eagerly meanwhile."""
    if not step.is_traced:
        yield
        return
    requests = {span.request_index: span.request for span in step.spans}

    def record(destination: Destination, values: Tensor, rows: Batch | FinalRows) -> None:
        stores = {index: destination(request) for index, request in requests.items()}
        if all(store is None for store in stores.values()):
            return
        places = zip(rows.request_indices.tolist(), rows.positions.tolist(), strict=True)
        for (index, position), value in zip(places, values.cpu(), strict=True):
            store = stores[index]
            if store is not None:
                store[position] = value.clone()  # or it would keep the other rows alive

    layers = stages.model.layers
    stages.sampler.on_logits = functools.partial(record, _logits)
    for layer_id, layer in enumerate(layers):
        layer.on_output = functools.partial(record, functools.partial(_hidden_states, layer_id))
        if isinstance(layer.ffn, MoE):
            layer.ffn.on_route = functools.partial(record, functools.partial(_topk_ids, layer_id))
    try:
        yield
    finally:
        stages.sampler.on_logits = None
        for layer in layers:
            layer.on_output = None
            if isinstance(layer.ffn, MoE):
                layer.ffn.on_route = None


def _logits(request: Request) -> ByPosition | None:
    return request.trace.logits if request.trace and request.params.return_logits else None


def _hidden_states(layer_id: int, request: Request) -> ByPosition | None:
    if request.trace and layer_id in request.params.return_hidden_states:
        return request.trace.hidden_states[layer_id]
    return None


def _topk_ids(layer_id: int, request: Request) -> ByPosition | None:
    if request.trace and request.params.return_routed_experts:
        return request.trace.topk_ids[layer_id]
    return None
