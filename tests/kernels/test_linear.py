import pytest
from kernel_helpers import (
    BF16,
    F32,
    FP8_INPUTS_TOLERANCE,
    PROJECTIONS,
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
from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.kernels.ops.linear import SwiGLU, linear, linear_float32, linear_unquantized, swiglu
from minidsv4.kernels.ops.quantization import E4M3

# On inputs that need no rounding: FP8 tensor cores keep about 14 bits of their running sums.
FP8_SUMS_TOLERANCE = 0.01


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
def test_linear_without_cuda_kernels(projection):
    weight = projection.weight()
    x = projection.inputs(6).to(E4M3).to(BF16)
    with without_cuda_kernels():
        error = worst_row_error(*run_both(linear, x, weight, projection.activation))
    assert error < FP8_SUMS_TOLERANCE


@pytest.mark.gpu
@release_projections
def test_linear_at_release_shapes(projection):
    weight = projection.weight()
    activation = projection.activation
    tolerance = FP8_INPUTS_TOLERANCE * (1.5 if activation else 1)
    gpu = current_gpu()
    for num_rows in (1, 2, 6, 13, 32, 50, 100, 300, 4200):
        x = projection.inputs(num_rows)
        if not (gpu.is_hopper or (gpu.has_fp8 and num_rows > 32)):  # then x is not rounded
            assert_agree(*run_both(linear, x, weight, activation))
            continue
        assert overall_error(*run_both(linear, x, weight, activation)) < tolerance
        exact_x = x.to(E4M3).to(BF16)
        assert worst_row_error(*run_both(linear, exact_x, weight, activation)) < FP8_SUMS_TOLERANCE


@pytest.mark.parametrize("dtype", [F32, gpu(BF16)])
@pytest.mark.parametrize("num_rows", [3, 70])
@pytest.mark.parametrize("out_features", [40, 4102])
def test_linear_float32(dtype, num_rows, out_features):
    x = randn(num_rows, 256, dtype=dtype)
    assert_agree(*run_both(linear_float32, x, randn(out_features, 256, dtype=dtype)))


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
    for num_rows in (1, 5, 16, 32, 50, 128, 300):
        x = randn(num_rows, in_features, dtype=dtype)
        with batch_invariant_mode(num_rows == 300 and x.is_cuda):
            assert_agree(*run_both(linear_unquantized, x, weight, None if num_rows == 5 else bias))
