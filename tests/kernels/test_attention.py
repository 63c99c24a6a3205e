import pytest
from kernel_helpers import assert_agree, both_sizes, make_inv_freq, randint, randn, run_both

from minidsv4.kernels.ops.attention import AttentionSplits, merge_and_inverse_rope, merge_splits


def random_splits(num_heads, num_splits, head_dim, dtype, max_splits=None):
    """A maker of equal copies, since the merge may overwrite them."""
    out = randn(3, num_heads, num_splits, head_dim, dtype=dtype)
    if num_splits == 1:
        return lambda: AttentionSplits(out.clone())
    lse = randn(3, num_heads, num_splits) * 3
    lse[0, :, -1] = -1e30  # a split without keys
    return lambda: AttentionSplits(out.clone(), lse, max_splits)


@both_sizes
@pytest.mark.parametrize(("num_splits", "max_splits"), [(1, None), (2, None), (5, 16)])
def test_merge_splits(sizes, num_splits, max_splits):
    splits = random_splits(sizes.heads, num_splits, sizes.head_dim, sizes.dtype, max_splits)
    assert_agree(*run_both(merge_splits, splits))


@both_sizes
@pytest.mark.parametrize("num_splits", [1, 2, 10])
@pytest.mark.parametrize("fewer_channels", [0, 4])
def test_merge_and_inverse_rope(sizes, num_splits, fewer_channels):
    splits = random_splits(sizes.heads, num_splits, sizes.head_dim - fewer_channels, sizes.dtype)
    inv_freq = make_inv_freq(sizes.rope_dim - fewer_channels)
    assert_agree(*run_both(merge_and_inverse_rope, splits, randint(0, 1 << 20, 3), inv_freq))
