import math
from unittest import mock

import pytest
import torch
from twins import BF16, DEVICE, F32, assert_agree, both, error, gpu, kernels, randint, randn

from minidsv4.kernels import cuda
from minidsv4.kernels.experts import Expert, experts, route
from minidsv4.kernels.formats import E4M3, FP4_WEIGHT, WINDOW, Packed, fold_scales, pack
from minidsv4.kernels.linear import linear, linear_float32, prepare, swiglu

# outputs, inputs, groups, SwiGLU limit
PROJECTIONS = {
    "wq_a_wkv": (1792, 5120, 1, None),
    "wq_b": (32768, 1280, 1, None),
    "wo_a": (8192, 4096, 8, None),
    "wo_b": (5120, 8192, 1, None),
    "w1_w3": (4608, 5120, 1, 2.0),
    "w2": (5120, 2304, 1, None),
}
FP8_INPUTS = 0.03  # rounding to three bits of mantissa costs 0.027; a SwiGLU multiplies two such results
FP8_SUMS = 0.01  # on inputs that need no rounding: FP8 tensor cores keep about 14 bits of their running sums


def fp8_weight(outputs, inputs, dtype):
    sizes = 2.0 ** randint(-2, 2, outputs, inputs // 32).repeat_interleave(32, 1)
    return prepare(pack(randn(outputs, inputs) * sizes / inputs**0.5, WINDOW), dtype)


def fp4_weight(count, outputs, inputs):
    data = randint(0, 256, count, outputs, inputs // 2, dtype=torch.uint8)
    middle = 127 - round(math.log2(3 * inputs**0.5))
    return Packed(data, randint(middle - 2, middle + 2, count, outputs, inputs // 32, dtype=torch.uint8), FP4_WEIGHT)


def mean_error(actual, expected):
    return error(actual[None], expected[None])


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(("groups", "limit"), [(1, None), (2, None), (1, 1.0), (1, math.inf)])
def test_linear(rows, groups, limit):
    assert_agree(*both(linear, randn(rows, groups, 96).squeeze(1), fp8_weight(80, 96, F32), limit))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize("hopper", [True, False], ids=["cuda", "triton"])
def test_linear_at_release_shapes(name, hopper):
    outputs, inputs, groups, limit = PROJECTIONS[name]
    weight = fp8_weight(outputs, inputs, BF16)
    for rows in [1, 2, 6, 13, 32] if hopper else [6]:
        with mock.patch.object(cuda, "is_hopper", cuda.is_hopper if hopper else lambda device: False):
            assert_agree(*both(linear, randn(rows, groups, inputs, dtype=BF16).squeeze(1), weight, limit))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROJECTIONS)
def test_linear_with_fp8_inputs(name):
    outputs, inputs, groups, limit = PROJECTIONS[name]
    weight = fp8_weight(outputs, inputs, BF16)
    for rows in [50, 100, 300, 4200]:
        x = randn(rows, groups, inputs, dtype=BF16).squeeze(1)
        assert mean_error(*both(linear, x, weight, limit)) < FP8_INPUTS * (1.5 if limit else 1)
        assert error(*both(linear, x.to(E4M3).to(BF16), weight, limit)) < FP8_SUMS


def test_folding_scales_keeps_the_weight():
    weight = fp8_weight(64, 256, F32)
    assert error(fold_scales(weight).unpack(), weight.unpack()) < 1e-5


@pytest.mark.parametrize("dtype", [F32, gpu(BF16)])
def test_plain_weights_and_swiglu(dtype):
    assert_agree(*both(linear_float32, randn(3, 256, dtype=dtype), randn(40, 256, dtype=dtype)))
    assert_agree(*both(swiglu, randn(3, 1400, dtype=dtype), 1.0))


def chosen_experts(routes):
    chosen = torch.full((routes.weight.numel(),), -1, device=DEVICE)
    for expert, count in enumerate(routes.count.tolist()):
        chosen[routes.pairs[expert, :count]] = expert
    return chosen.view(routes.weight.shape)


@pytest.mark.parametrize(
    ("rows", "count", "per_row"), [(9, 6, 3), gpu(1, 384, 6), gpu(50, 64, 6), gpu(700, 64, 6), gpu(700, 384, 6)]
)
def test_route(rows, count, per_row):
    actual, expected = both(route, randn(rows, 640), randn(count, 640) / 8, randn(count) / 4, per_row, True, 1.5)
    assert torch.equal(chosen_experts(actual), chosen_experts(expected))
    assert_agree(actual.weight, expected.weight)


def test_a_row_of_nan_is_routed_to_distinct_experts():
    with kernels():
        assert chosen_experts(route(randn(1, 32) * torch.nan, randn(6, 32), randn(6), 3, True, 1.5)).tolist() == [
            [0, 1, 2]
        ]


def run_experts(rows, count, hidden, inner, per_row, dtype, favourite=0.0):
    routed, bias = Expert(fp4_weight(count, 2 * inner, hidden), fp4_weight(count, hidden, inner)), randn(count) / 8
    shared = Expert(fp8_weight(2 * inner, hidden, dtype), fp8_weight(hidden, inner, dtype))
    bias[1] += favourite
    with kernels():
        routes = route(randn(rows, 256), randn(count, 256) / 16, bias, per_row, True, 1.5)
    actual, expected = both(experts, randn(rows, hidden, dtype=dtype), routes, routed, shared, 2.0)
    if rows <= 32:
        assert_agree(actual[1], expected[1])
    return actual[0], expected[0]


@pytest.mark.parametrize("rows", [1, 40])
def test_experts(rows):
    assert_agree(*run_experts(rows, 5, 128, 96, 3, F32))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "count"), [(1, 64), (6, 64), (16, 64), (128, 64), (64, 200)])
def test_experts_at_release_shapes(rows, count):
    assert_agree(*run_experts(rows, count, 5120, 2304, 6, BF16, favourite=9))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 200])
def test_experts_on_other_gpus(rows):
    with mock.patch.object(cuda, "is_hopper", lambda device: False):
        assert_agree(*run_experts(rows, 16, 5120, 2304, 6, BF16))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "count"), [(140, 64), (500, 64), (1500, 16), (1100, 200)])
def test_experts_with_fp8_inputs(rows, count):
    actual, expected = run_experts(rows, count, 5120, 2304, 6, BF16, favourite=9)
    assert mean_error(actual, expected) < 2 * FP8_INPUTS and error(actual, expected) < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [40, 300])
def test_fp4_weights_become_fp8_exactly(rows):
    from minidsv4.kernels.matmul_triton import matmul

    weight, x = fp4_weight(2, 256, 1024), randn(rows, 1, 1024).to(E4M3).to(BF16)
    weight.scale[..., 1:] -= randint(0, 12, 2, 256, 31, dtype=torch.uint8)
    x[..., :32] = 0  # the largest block must not drown the others
    actual = matmul(
        x, weight, None, route(randn(rows, 32), randn(2, 32) / 6, randn(2) + torch.tensor([9, 0]).cuda(), 1, False, 1)
    )
    assert_agree(actual, (x[:, 0].float() @ weight[0].unpack().T).to(BF16))
