"""One GEMM, as the Triton and the CUDA kernels are both given it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.ops.linear import SwiGLU
from minidsv4.kernels.ops.moe import Routes
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.sizes import next_power_of_2


# These two are made for every call, and a frozen dataclass takes microseconds to fill.
@dataclass(slots=True)
class Routing:
    """Makes a GEMM a grouped one: each pair goes through its expert, and gives one output row."""

    routes: Routes
    # Under PDL a GEMM starts while earlier kernels still run, but lets no later kernel start until
    # those have ended. So routes that were made before another GEMM are complete at launch, and the
    # kernel can prefetch their experts' weights before it waits.
    gemms_since_routing: int
    slots: Tensor | None = None  # as in `ExpertWeights`


@dataclass(slots=True)
class Gemm:
    """activation(x · weightᵀ + bias)."""

    x: Tensor  # [rows, in] or [rows, groups, in]; with routing, the routed rows or their pairs
    weight: QuantizedTensor  # [out, in], shared out among the groups; or [experts, out, in]
    bias: Tensor | None = None  # [out], or [experts, out], in x's type
    activation: SwiGLU | None = None
    routing: Routing | None = None
    out_dtype: torch.dtype | None = None  # float32, or by default x's type

    @property
    def num_groups(self) -> int:
        return self.x.shape[1] if self.x.dim() == 3 else 1

    @property
    def in_features(self) -> int:
        return self.x.shape[-1]

    @property
    def out_features(self) -> int:
        """Of all groups together, before an activation."""
        return self.weight.data.shape[-2]

    @property
    def expected_rows(self) -> float:
        """The rows that one weight matrix meets, by which kernels and tiles are chosen.

        It follows only the power of two above the row count, so that warm-up meets every variant.
        """
        if not self.routing:
            return next_power_of_2(self.x.shape[0])
        routes = self.routing.routes
        return next_power_of_2(routes.topk_weights.shape[0]) * routes.density
