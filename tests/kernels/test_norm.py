import pytest
from kernel_helpers import (
    assert_agree,
    both_sizes,
    every_sublayer_output,
    randn,
    random_norm,
    run_both,
    sublayer_output,
)

from minidsv4.kernels.ops.norm import fused_add_rmsnorm, rmsnorm


@both_sizes
def test_rmsnorm(sizes):
    width = sizes.hidden // 8 * 3
    x = randn(5, sizes.hidden, dtype=sizes.dtype)[:, :width]
    assert_agree(*run_both(rmsnorm, x, random_norm(width)))


@both_sizes
@every_sublayer_output
@pytest.mark.parametrize("padded", [False, True])
def test_fused_add_rmsnorm(sizes, kind, padded):
    width = sizes.hidden - 8
    y = sublayer_output(kind, 3, sizes.hidden, sizes.dtype)
    residual = randn(3, width, dtype=sizes.dtype)
    pad_to = sizes.hidden if padded else 0
    actual, expected = run_both(fused_add_rmsnorm, y, residual, random_norm(width, 1e-5), pad_to)
    assert_agree(actual[0], expected[0])
    assert_agree(actual[1], expected[1])
