from dataclasses import dataclass

import pytest
from kernel_helpers import (
    BF16,
    F32,
    FP8_INPUTS_TOLERANCE,
    assert_agree,
    fp8_weight,
    gpu,
    overall_error,
    randn,
    run_both,
    without_cuda_kernels,
    worst_row_error,
)

from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.linear import SwiGLU, linear, linear_float32, linear_unquantized, swiglu
from minidsv4.kernels.ops.quantization import E4M3

# On inputs that need no rounding: FP8 tensor cores keep about 14 bits of their running sums.
FP8_SUMS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Projection:
    out_features: int
    in_features: int
    groups: int = 1
    activation: SwiGLU | None = None

    def weight(self):
        return fp8_weight(self.out_features, self.in_features, BF16)

    def inputs(self, num_rows):
        return randn(num_rows, self.groups, self.in_features, dtype=BF16).squeeze(1)


PROJECTIONS = {
    "wq_a_wkv": Projection(1792, 5120),
    "wq_b": Projection(32768, 1280),
    "wo_a": Projection(8192, 4096, groups=8),
    "wo_b": Projection(5120, 8192),
    "w1_w3": Projection(4608, 5120, activation=SwiGLU(2.0)),
    "w2": Projection(5120, 2304),
}
release_projections = pytest.mark.parametrize("projection", PROJECTIONS.values(), ids=PROJECTIONS)


@pytest.mark.parametrize("num_rows", [1, 37])
@pytest.mark.parametrize(
    ("groups", "activation"), [(1, None), (2, None), (1, SwiGLU(1.0, 1.7, 1.0)), (1, SwiGLU())]
)
def test_linear(num_rows, groups, activation):
    x = randn(num_rows, groups, 96).squeeze(1)
    assert_agree(*run_both(linear, x, fp8_weight(80, 96, F32), activation))


@pytest.mark.gpu
@release_projections
def test_linear_at_release_shapes(projection):
    weight = projection.weight()
    for num_rows in (1, 2, 6, 13, 32):
        assert_agree(*run_both(linear, projection.inputs(num_rows), weight, projection.activation))


@pytest.mark.gpu
@release_projections
def test_linear_without_cuda_kernels(projection):
    weight = projection.weight()
    with without_cuda_kernels():
        assert_agree(*run_both(linear, projection.inputs(6), weight, projection.activation))


@pytest.mark.gpu
@release_projections
def test_linear_with_many_rows(projection):
    weight = projection.weight()
    activation = projection.activation
    tolerance = FP8_INPUTS_TOLERANCE * (1.5 if activation else 1)
    for num_rows in (50, 100, 300, 4200):
        x = projection.inputs(num_rows)
        if not current_gpu().has_fp8:  # then the rows are not rounded
            assert_agree(*run_both(linear, x, weight, activation))
            continue
        assert overall_error(*run_both(linear, x, weight, activation)) < tolerance
        exact_x = x.to(E4M3).to(BF16)
        assert worst_row_error(*run_both(linear, exact_x, weight, activation)) < FP8_SUMS_TOLERANCE


@pytest.mark.parametrize("dtype", [F32, gpu(BF16)])
@pytest.mark.parametrize("num_rows", [3, 70])
def test_linear_float32(dtype, num_rows):
    x = randn(num_rows, 256, dtype=dtype)
    assert_agree(*run_both(linear_float32, x, randn(40, 256, dtype=dtype)))


@pytest.mark.parametrize("dtype", [F32, gpu(BF16)])
def test_swiglu(dtype):
    assert_agree(*run_both(swiglu, randn(3, 1400, dtype=dtype), SwiGLU(1.0, 1.7, 1.0)))


@pytest.mark.parametrize(
    ("out_features", "in_features", "dtype"),
    [(128, 96, F32), gpu(5120, 2880, BF16), gpu(2880, 4096, BF16), gpu(128, 96, BF16)],
)
def test_linear_unquantized(out_features, in_features, dtype):
    weight = (randn(out_features, in_features) / in_features**0.5).to(dtype)
    bias = randn(out_features, dtype=dtype)
    for num_rows in (1, 5, 16, 32):
        x = randn(num_rows, in_features, dtype=dtype)
        assert_agree(*run_both(linear_unquantized, x, weight, None if num_rows == 5 else bias))
