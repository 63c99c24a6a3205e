import pytest
from kernel_helpers import (
    assert_agree,
    both_sizes,
    make_inv_freq,
    randint,
    randn,
    random_norm,
    run_both,
)

from minidsv4.kernels.ops.rope import apply_rope, rmsnorm_rope


@both_sizes
@pytest.mark.parametrize(("num_rows", "inverse"), [(5, False), (5, True), (65, False)])
def test_apply_rope(sizes, num_rows, inverse):
    x = randn(num_rows, sizes.heads + 1, sizes.head_dim, dtype=sizes.dtype)
    positions = randint(0, 1 << 20, num_rows)
    inv_freq = make_inv_freq(sizes.rope_dim)
    assert_agree(*run_both(apply_rope, lambda: x.clone()[:, 1:], positions, inv_freq, inverse))


@both_sizes
def test_rmsnorm_rope(sizes):
    x = randn(5, sizes.heads + 7, sizes.head_dim, dtype=sizes.dtype)[:, 1:]
    norm = random_norm(sizes.head_dim)
    positions = randint(0, 1 << 20, 5)
    assert_agree(*run_both(rmsnorm_rope, x, norm, positions, make_inv_freq(sizes.rope_dim)))
