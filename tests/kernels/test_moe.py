import pytest
import torch
from kernel_helpers import (
    BF16,
    DEVICE,
    F32,
    FP8_INPUTS_TOLERANCE,
    assert_agree,
    both_sizes,
    fp4_weight,
    fp8_weight,
    gpu,
    overall_error,
    quantized,
    randint,
    randn,
    run_both,
    sublayer_output,
    use_kernels,
    without_cuda_kernels,
    worst_row_error,
)

from minidsv4.kernels.gemm import Gemm, Routing
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.linear import SwiGLU, linear
from minidsv4.kernels.ops.moe import ExpertWeights, Router, fused_experts, moe_sum, route
from minidsv4.kernels.ops.quantization import E4M3, UNQUANTIZED
from minidsv4.kernels.triton.gemm import run_gemm


def local_ids_of(routes):
    """[rows, topk]; -1 for another rank's expert."""
    local_ids = torch.full((routes.topk_weights.numel(),), -1, device=DEVICE)
    for expert, count in enumerate(routes.counts.tolist()):
        local_ids[routes.pairs[expert, :count]] = expert
    return local_ids.view(routes.topk_weights.shape)


@pytest.mark.parametrize(
    ("num_rows", "num_experts", "topk"),
    [(9, 6, 3), (1, 6, 3), gpu(1, 384, 6), gpu(50, 64, 6), gpu(700, 64, 6), gpu(700, 384, 6)],
)
@pytest.mark.parametrize("case", ["sqrtsoftplus", "softmax", "plain softmax", "given", "sharded"])
def test_route(num_rows, num_experts, topk, case):
    given_ids = randint(0, 3, num_rows, topk)
    router = Router(
        gate=randn(num_experts, 640) / 8,
        bias=randn(num_experts) / 4,
        topk=topk,
        local_experts=range(2, 5) if case == "sharded" else range(num_experts),
        scoring="softmax" if "softmax" in case else "sqrtsoftplus",
        renormalize=case != "plain softmax",
        scaling_factor=1.5,
    )
    x = randn(num_rows, 640)
    actual, expected = run_both(route, x, router, given_ids if case == "given" else None)
    assert torch.equal(local_ids_of(actual), local_ids_of(expected))
    assert torch.equal(actual.topk_weights == 0, local_ids_of(expected) < 0)
    assert_agree(actual.topk_weights, expected.topk_weights)
    assert actual.density == expected.density


def test_a_row_of_nan_is_routed_to_distinct_experts():
    router = Router(randn(6, 32), randn(6), 3, range(6), "sqrtsoftplus")
    with use_kernels():
        routes = route(randn(1, 32) * torch.nan, router)
    assert local_ids_of(routes).tolist() == [[0, 1, 2]]


def run_experts(
    num_rows,
    num_experts,
    hidden,
    intermediate,
    topk,
    dtype,
    favour=0.0,
    like_gpt_oss=False,
    unquantized=False,
    after_a_gemm=False,
):
    """The kernels' result and the definition's. `favour` sends more rows to expert 1."""
    gate_up = fp4_weight(num_experts, 2 * intermediate, hidden)
    down = fp4_weight(num_experts, hidden, intermediate)
    if unquantized:
        gate_up = quantized(gate_up.dequantize(), UNQUANTIZED, dtype)
        down = quantized(down.dequantize(), UNQUANTIZED, dtype)
    routed = ExpertWeights(gate_up, down)
    activation = SwiGLU(2.0)
    if like_gpt_oss:
        gate_up_bias = randn(num_experts, 2 * intermediate, dtype=dtype) / 4
        down_bias = randn(num_experts, hidden, dtype=dtype) / 4
        routed = ExpertWeights(gate_up, down, gate_up_bias, down_bias)
        activation = SwiGLU(2.0, 1.7, 1.0)

    gate = randn(num_experts, 256) / 16
    router = Router(gate, randn(num_experts) / 8, topk, range(num_experts), "sqrtsoftplus")
    router.bias[1] += favour
    x = randn(num_rows, hidden, dtype=dtype)
    dense = fp8_weight(hidden, hidden, dtype) if after_a_gemm else None
    # Unless a GEMM runs between the routes and the experts' kernels, these must wait for them.
    with use_kernels():
        routes = route(randn(num_rows, 256), router)
        if after_a_gemm:
            linear(x, dense)
    return run_both(fused_experts, x, routes, routed, activation, int(after_a_gemm))


def assert_agree_with_fp8_inputs(actual, expected):
    if not current_gpu().is_hopper or expected.dtype == F32:  # only the CUDA kernels round
        assert_agree(actual, expected)
    assert overall_error(actual, expected) < 2 * FP8_INPUTS_TOLERANCE
    assert worst_row_error(actual, expected) < 0.08


def test_experts():
    actual, expected = run_experts(40, 5, 128, 96, 3, F32)
    assert_agree(actual, expected)


def test_unquantized_experts_with_biases():
    actual, expected = run_experts(1, 5, 128, 96, 3, F32, like_gpt_oss=True, unquantized=True)
    assert_agree(actual, expected)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 5, 128, 96, 3, F32),
        gpu((1, 64, 5120, 2304, 6, BF16)),
        gpu((16, 64, 5120, 2304, 6, BF16)),
    ],
)
def test_experts_after_another_gemm(shape):
    actual, expected = run_experts(*shape, after_a_gemm=True)
    assert_agree_with_fp8_inputs(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 2, 4, 16, 64, 700])
def test_experts_with_biases_and_rows_that_end_in_half_a_tma_box(num_rows):
    actual, expected = run_experts(num_rows, 32, 2944, 2944, 4, BF16, like_gpt_oss=True)
    assert_agree_with_fp8_inputs(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_rows", "num_experts"),
    [
        (1, 64),
        (6, 64),
        (16, 64),
        (128, 64),
        (64, 200),
        (140, 64),
        (500, 64),
        (1500, 16),
        (1100, 200),
    ],
)
def test_experts_at_release_shapes(num_rows, num_experts):
    actual, expected = run_experts(num_rows, num_experts, 5120, 2304, 6, BF16, favour=9)
    assert_agree_with_fp8_inputs(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [3, 200])
def test_experts_without_cuda_kernels(num_rows):
    with without_cuda_kernels():
        actual, expected = run_experts(num_rows, 16, 5120, 2304, 6, BF16)
    assert_agree(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 3, 16, 40, 300])
@pytest.mark.parametrize("in_features", [1024, 1152, 1280])
def test_fp4_weights_become_fp8_exactly(num_rows, in_features):
    weight = fp4_weight(2, 256, in_features)
    x = randn(num_rows, in_features).to(E4M3).to(BF16)
    weight.scale[..., 1:] -= randint(0, 12, 2, 256, in_features // 32 - 1, dtype=torch.uint8)
    x[..., :32] = 0  # the largest block must not drown the others
    router = Router(randn(2, 32) / 6, randn(2), 1, range(2), "sqrtsoftplus")
    router.bias[0] += 9
    routing = Routing(route(randn(num_rows, 32), router), gemms_since_routing=0)
    actual = run_gemm(Gemm(x, weight, routing=routing))
    assert_agree(actual, (x.float() @ weight[0].dequantize().T).to(BF16))


@both_sizes
@pytest.mark.parametrize("kind", ["routed", "routed and shared"])
def test_moe_sum(sizes, kind):
    assert_agree(*run_both(moe_sum, sublayer_output(kind, 3, sizes.hidden - 8, sizes.dtype)))
