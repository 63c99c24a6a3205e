"""A row of each product has the same bits alone, and at any place in steps of any size."""

import pytest
import torch
from kernel_helpers import BF16, F32, PROJECTIONS, Projection, fp4_weight, randn

from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops.linear import SwiGLU, linear, linear_float32, linear_unquantized
from minidsv4.kernels.ops.moe import ExpertWeights, Router, fused_experts, route

pytestmark = pytest.mark.gpu

MAX_ROWS = 8192
STEP_SIZES = (1, 2, 7, 16, 25, 64, 100, 129, 300, 1000, 4097)  # each kernel and tile
SMALL_PROJECTIONS = {
    "bundled": Projection(256, 256, activation=SwiGLU(2.0)),
    "w2 of a rank": Projection(5120, 288),
}


def assert_rows_are_invariant(operation, *inputs):
    """`inputs` have MAX_ROWS rows each."""
    with batch_invariant_mode():
        expected = operation(*inputs)
        assert expected.isfinite().all()
        for size in STEP_SIZES:
            for start in (0, 1003, MAX_ROWS - size):
                rows = slice(start, start + size)
                actual = operation(*(x[rows].clone() for x in inputs))
                assert torch.equal(actual, expected[rows]), (size, start)
        everywhere = operation(*(x[:1].expand_as(x).contiguous() for x in inputs))
        assert torch.equal(everywhere, expected[:1].expand_as(everywhere))


@pytest.mark.parametrize("name", PROJECTIONS | SMALL_PROJECTIONS)
def test_linear(name):
    projection = (PROJECTIONS | SMALL_PROJECTIONS)[name]
    weight = projection.weight()
    x = projection.inputs(MAX_ROWS)
    assert_rows_are_invariant(lambda x: linear(x, weight, projection.activation), x)


@pytest.mark.parametrize("width", [128, 1280, 8192, 8320])
def test_a_lone_row_is_rounded_like_one_of_many(width):
    """Up to a width, Hopper's GEMM rounds a lone row itself. Its scale is a power of two."""
    weight = Projection(16384, width).weight()
    largest = [448, 450, 446, -448, 2.0**-40, -(2.0**40), 0]
    x = randn(len(largest), width) * 1e-5  # these become subnormal, and so show the scale
    x[:, -1] = 1
    x = (x * torch.tensor(largest, device=x.device)[:, None]).to(BF16)
    with batch_invariant_mode():
        alone = torch.cat([linear(row[None], weight) for row in x])
        assert alone.isfinite().all()
        assert torch.equal(alone, linear(x, weight))
        x[0, 0] = torch.nan
        assert linear(x[:1], weight).isnan().all()


@pytest.mark.parametrize(
    ("out_features", "in_features", "dtype"),
    [(5120, 2880, BF16), (2880, 4096, BF16), (960, 576, BF16), (130, 96, BF16), (960, 576, F32)],
)
def test_linear_unquantized(out_features, in_features, dtype):
    weight = randn(out_features, in_features, dtype=dtype)
    bias = randn(out_features, dtype=dtype)
    x = randn(MAX_ROWS, in_features, dtype=dtype)
    assert_rows_are_invariant(lambda x: linear_unquantized(x, weight, bias), x)


@pytest.mark.parametrize("vocab_size", [16160, 5001])
def test_output_head(vocab_size):
    weight = randn(vocab_size, 2880, dtype=BF16)
    x = randn(MAX_ROWS, 2880, dtype=BF16)
    assert_rows_are_invariant(lambda x: linear_float32(x, weight), x)


@pytest.mark.parametrize(
    ("hidden", "intermediate", "has_biases"),
    [(5120, 2304, False), (2944, 2944, True), (8192, 1024, False), (256, 128, False)],
)
def test_experts(hidden, intermediate, has_biases):
    num_experts = 32
    topk = 4
    sizes = (2 * intermediate, hidden)
    biases = [randn(num_experts, size, dtype=BF16) if has_biases else None for size in sizes]
    gate_up = fp4_weight(num_experts, 2 * intermediate, hidden)
    experts = ExpertWeights(gate_up, fp4_weight(num_experts, hidden, intermediate), *biases)
    router = Router(randn(num_experts, 32), randn(num_experts), topk, range(num_experts), "softmax")

    def run(x, router_inputs):
        return fused_experts(x, route(router_inputs, router), experts, SwiGLU(7.0, 1.702, 1.0))

    # Small integers, so that the choice of experts does not depend on how the logits are summed.
    router.gate.round_()
    assert_rows_are_invariant(run, randn(MAX_ROWS, hidden, dtype=BF16), randn(MAX_ROWS, 32).round())
