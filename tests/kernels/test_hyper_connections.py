import pytest
from kernel_helpers import (
    F32,
    assert_agree,
    both_sizes,
    every_sublayer_output,
    gpu,
    randn,
    random_norm,
    run_both,
    sublayer_output,
    use_kernels,
    worst_row_error,
)

from minidsv4.kernels.ops.hyper_connections import (
    Mixer,
    Mixes,
    hc_mixes,
    hc_post,
    hc_post_pre,
    hc_post_pre_v4,
    hc_pre,
    hc_pre_v4,
)

MIXES_TOLERANCE = 1e-4

pytestmark = both_sizes


@pytest.fixture(params=[1, 19, gpu(1000)])
def streams(request, sizes):
    return randn(request.param, 4, sizes.hidden, dtype=sizes.dtype)


@pytest.fixture
def mixer(sizes):
    fn = randn(24, 4 * sizes.hidden) / sizes.hidden**0.5
    return Mixer(fn, base=randn(24), scale=randn(3), norm_eps=1e-20, eps=1e-6, sinkhorn_iters=20)


@pytest.fixture
def mixes(streams, mixer):
    with use_kernels(False):
        mixes = hc_mixes(streams, mixer)
    return Mixes(mixes.pre.contiguous(), mixes.post.contiguous(), mixes.comb.contiguous())


def assert_agree_like_mixes(actual, expected):
    assert worst_row_error(actual, expected) < (MIXES_TOLERANCE if expected.dtype == F32 else 6e-3)


def test_hc_mixes(streams, mixer):
    actual, expected = run_both(hc_mixes, streams, mixer)
    assert worst_row_error(actual.pre, expected.pre) < MIXES_TOLERANCE
    assert worst_row_error(actual.post, expected.post) < MIXES_TOLERANCE
    assert worst_row_error(actual.comb, expected.comb) < MIXES_TOLERANCE


def test_hc_pre(sizes, streams, mixes):
    assert_agree(*run_both(hc_pre, streams, mixes.pre, random_norm(sizes.hidden)))
    assert_agree(*run_both(hc_pre, streams, mixes.pre, None))


def test_hc_pre_v4(streams, mixer):
    assert_agree_like_mixes(*run_both(hc_pre_v4, streams, mixer, None))


def test_hc_post(sizes, streams, mixes):
    y = sublayer_output("routed and shared", len(streams), sizes.hidden, sizes.dtype)
    assert_agree(*run_both(hc_post, y, streams, mixes))


@every_sublayer_output
def test_hc_post_pre(sizes, streams, mixes, kind):
    y = sublayer_output(kind, len(streams), sizes.hidden, sizes.dtype)
    norm = None if kind == "dense" else random_norm(sizes.hidden)
    actual, expected = run_both(hc_post_pre, y, streams, mixes, norm)
    assert_agree(actual[0], expected[0])
    assert_agree(actual[1], expected[1])


def test_hc_post_pre_v4(sizes, streams, mixes, mixer):
    y = sublayer_output("routed and shared", len(streams), sizes.hidden, sizes.dtype)
    actual, expected = run_both(hc_post_pre_v4, y, streams, mixes, mixer, random_norm(sizes.hidden))
    assert_agree(actual[0], expected[0])
    assert_agree_like_mixes(actual[1], expected[1])
