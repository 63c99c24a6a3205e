import math
from unittest import mock

import pytest
import torch
from twins import BF16, DEVICE, F32, assert_agree, both, error, gpu, kernels, packed, randint, randn

from minidsv4.kernels import cuda
from minidsv4.kernels.experts import Expert, Router, experts, route
from minidsv4.kernels.formats import E4M3, FP4_WEIGHT, PLAIN, WINDOW, Packed, fold_scales, pack
from minidsv4.kernels.linear import Gating, dense, linear, linear_float32, prepare, swiglu

# outputs, inputs, groups, SwiGLU limit
PROJECTIONS = {
    "wq_a_wkv": (1792, 5120, 1, None),
    "wq_b": (32768, 1280, 1, None),
    "wo_a": (8192, 4096, 8, None),
    "wo_b": (5120, 8192, 1, None),
    "w1_w3": (4608, 5120, 1, Gating(2.0)),
    "w2": (5120, 2304, 1, None),
}
FP8_INPUTS = (
    0.03  # rounding to three bits of mantissa costs 0.027; a SwiGLU multiplies two such results
)
FP8_SUMS = 0.01  # on inputs that need no rounding: FP8 tensor cores keep about 14 bits of their running sums


def fp8_weight(outputs, inputs, dtype):
    sizes = 2.0 ** randint(-2, 2, outputs, inputs // 32).repeat_interleave(32, 1)
    return prepare(pack(randn(outputs, inputs) * sizes / inputs**0.5, WINDOW), dtype)


def fp4_weight(count, outputs, inputs):
    data = randint(0, 256, count, outputs, inputs // 2, dtype=torch.uint8)
    middle = 127 - round(math.log2(3 * inputs**0.5))
    return Packed(
        data,
        randint(middle - 2, middle + 2, count, outputs, inputs // 32, dtype=torch.uint8),
        FP4_WEIGHT,
    )


def mean_error(actual, expected):
    return error(actual[None], expected[None])


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(
    ("groups", "limit"), [(1, None), (2, None), (1, Gating(1.0, 1.7, 1.0)), (1, Gating())]
)
def test_linear(rows, groups, limit):
    assert_agree(*both(linear, randn(rows, groups, 96).squeeze(1), fp8_weight(80, 96, F32), limit))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize("hopper", [True, False], ids=["cuda", "triton"])
def test_linear_at_release_shapes(name, hopper):
    outputs, inputs, groups, limit = PROJECTIONS[name]
    weight = fp8_weight(outputs, inputs, BF16)
    for rows in [1, 2, 6, 13, 32] if hopper else [6]:
        with mock.patch.object(
            cuda, "is_hopper", cuda.is_hopper if hopper else lambda device: False
        ):
            assert_agree(
                *both(linear, randn(rows, groups, inputs, dtype=BF16).squeeze(1), weight, limit)
            )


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
    assert_agree(*both(swiglu, randn(3, 1400, dtype=dtype), Gating(1.0, 1.7, 1.0)))


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "inputs"), [(5120, 2880), (2880, 4096), (128, 96)])
def test_dense_at_release_shapes(outputs, inputs):
    weight, bias = (randn(outputs, inputs) / inputs**0.5).to(BF16), randn(outputs, dtype=BF16)
    for rows in (1, 5, 16, 32):
        assert_agree(
            *both(dense, randn(rows, inputs, dtype=BF16), weight, bias if rows != 5 else None)
        )


def chosen_experts(routes):
    chosen = torch.full((routes.weight.numel(),), -1, device=DEVICE)
    for expert, count in enumerate(routes.count.tolist()):
        chosen[routes.pairs[expert, :count]] = expert
    return chosen.view(routes.weight.shape)


@pytest.mark.parametrize(
    ("rows", "count", "per_row"),
    [(9, 6, 3), gpu(1, 384, 6), gpu(50, 64, 6), gpu(700, 64, 6), gpu(700, 384, 6)],
)
@pytest.mark.parametrize("kind", ["scored", "softmax", "given", "divided"])
def test_route(rows, count, per_row, kind):
    own, given = range(2, 5) if kind == "divided" else range(count), randint(0, 3, rows, per_row)
    router = Router(
        randn(count, 640) / 8, randn(count) / 4, per_row, own, kind == "softmax", True, 1.5
    )
    actual, expected = both(route, randn(rows, 640), router, given if kind == "given" else None)
    assert torch.equal(chosen_experts(actual), chosen_experts(expected))
    assert torch.equal(actual.weight == 0, chosen_experts(expected) < 0)
    assert_agree(actual.weight, expected.weight)


def test_a_row_of_nan_is_routed_to_distinct_experts():
    with kernels():
        routes = route(randn(1, 32) * torch.nan, Router(randn(6, 32), randn(6), 3, range(6)))
    assert chosen_experts(routes).tolist() == [[0, 1, 2]]


def run_experts(
    rows, count, hidden, inner, per_row, dtype, favourite=0.0, biased=False, plain=False
):
    """With biases, as gpt-oss has them: then no product runs between the routes and the experts."""
    stacks = [fp4_weight(count, 2 * inner, hidden), fp4_weight(count, hidden, inner)]
    stacks = [packed(stack.unpack(), PLAIN, dtype) if plain else stack for stack in stacks]
    routed = Expert(
        *stacks, *(randn(*stack.data.shape[:2], dtype=dtype) / 4 for stack in stacks if biased)
    )
    router, x = (
        Router(randn(count, 256) / 16, randn(count) / 8, per_row, range(count)),
        randn(rows, hidden, dtype=dtype),
    )
    router.bias[1] += favourite
    gating = Gating(2.0, 1.7, 1.0) if biased else Gating(2.0)
    with kernels():
        routes = route(randn(rows, 256), router)
        actual = experts(x, routes, routed, gating, False)
    with kernels(False):
        return actual, experts(x, routes, routed, gating, False)


@pytest.mark.parametrize("rows", [1, 40])
def test_experts(rows):
    assert_agree(*run_experts(rows, 5, 128, 96, 3, F32, biased=rows == 1, plain=rows == 1))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 4, 16, 64, 700])
def test_experts_with_biases_and_half_a_box(rows):
    actual, expected = run_experts(rows, 32, 2944, 2944, 4, BF16, biased=True)
    if rows <= 64:
        assert_agree(actual, expected)
    assert mean_error(actual, expected) < 2 * FP8_INPUTS and error(actual, expected) < 0.08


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
    router = Router(randn(2, 32) / 6, randn(2) + torch.tensor([9, 0]).cuda(), 1, range(2))
    actual = matmul(x, weight, None, route(randn(rows, 32), router), settled=False)
    assert_agree(actual, (x[:, 0].float() @ weight[0].unpack().T).to(BF16))
