"""A layer of experts. Each rank holds some of the routed ones whole, and some channels of the shared one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.distributed import TensorParallelGroup
from minidsv4.kernels.experts import Expert, Router, experts, route
from minidsv4.kernels.linear import Gating, linear
from minidsv4.kernels.vectors import Terms, add_up


@dataclass(frozen=True, eq=False)
class Experts:
    router: Router
    routed: Expert
    gating: Gating
    ranks: TensorParallelGroup
    expert_bytes: int  # as stored, without padding
    shared: Expert | None = None
    by_token: Tensor | None = (
        None  # [vocabulary, per_row] each token's experts, if scores do not choose them
    )

    def __call__(self, x: Tensor, tokens: Tensor) -> tuple[Tensor | None, Terms | None]:
        """The output is the sum of the two."""
        routes, y = (
            route(x, self.router, None if self.by_token is None else self.by_token[tokens]),
            None,
        )
        if self.shared:  # first, so that its weights arrive while the routes are made
            y = linear(linear(x, self.shared.gate_up, self.gating), self.shared.down)
        terms = Terms(experts(x, routes, self.routed, self.gating, y is not None), routes.weight)
        if not self.ranks.device_group:
            return y, terms
        return self.ranks.all_reduce(
            add_up(torch.zeros_like(x) if y is None else y, terms, None)[0]
        ), None
