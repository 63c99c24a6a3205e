"""A layer of experts. A rank has some routed experts whole, and some channels of the shared one."""

from dataclasses import dataclass, field

from torch import Tensor

from minidsv4.batch import Batch, Hook
from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.ops.linear import SwiGLU, linear
from minidsv4.kernels.ops.moe import (
    ExpertWeights,
    MoEOutput,
    Router,
    Routes,
    SublayerOutput,
    fused_experts,
    moe_sum,
    route,
)
from minidsv4.kernels.side_stream import SideStream
from minidsv4.model.footprint import LookedUp
from minidsv4.model.layers.routing_trace import RoutingTrace
from minidsv4.offload.expert_cache import CachedLayer

_ROUTER_STREAM = SideStream()  # routing runs alongside the shared expert


@dataclass(eq=False)
class MoE:
    router: Router
    routed: LookedUp[ExpertWeights]
    shared: ExpertWeights | None
    activation: SwiGLU
    tp: TensorParallelGroup
    expert_bytes: int  # of one routed expert in the checkpoint
    cache: CachedLayer | None = field(default=None, kw_only=True)  # if `routed` lies in its slots
    on_route: Hook | None = field(default=None, kw_only=True)  # gets the experts' ids
    routing_trace: RoutingTrace | None = field(default=None, kw_only=True)

    @property
    def input_size(self) -> int:
        """The hidden size, with any padding that the experts' weights have."""
        return self.router.gate.shape[1]

    def __call__(self, x: Tensor, batch: Batch) -> SublayerOutput:
        shared_out = None
        gemms_since_routing = 0
        if self.shared:
            with _ROUTER_STREAM.fork(x):
                routes = self._routes(x, batch)
            intermediate = linear(x, self.shared.gate_up, self.activation)
            # With a GEMM after this join, the routed experts can prefetch: see `Routing`.
            _ROUTER_STREAM.join()
            shared_out = linear(intermediate, self.shared.down)
            gemms_since_routing = 1
        else:
            routes = self._routes(x, batch)
        if self.on_route:
            self.on_route(routes.local_ids + self.router.local_experts.start, batch)
        if self.cache:
            self.cache.fetch(routes, batch.request_indices)
            gemms_since_routing = 0  # the weights are not there yet, so none may be prefetched

        routed_out = fused_experts(x, routes, self.routed, self.activation, gemms_since_routing)
        y = MoEOutput(routed_out, routes.topk_weights, shared_out)
        if self.tp.device_group:
            return self.tp.all_reduce(moe_sum(y))
        return y

    def route(self, x: Tensor, token_ids: Tensor) -> Routes:
        return route(x, self.router)

    def _routes(self, x: Tensor, batch: Batch) -> Routes:
        if self.routing_trace:
            return route(x, self.router, self.routing_trace(batch))
        return self.route(x, batch.token_ids)
