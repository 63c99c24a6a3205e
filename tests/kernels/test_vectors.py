from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from twins import (
    DEVICE,
    F32,
    assert_agree,
    both,
    both_sizes,
    error,
    kernels,
    packed,
    poison,
    randint,
    randn,
    shuffled_pages,
)

from minidsv4.kernels.formats import COMPRESSED, INDEX, PLAIN, TAILED, WINDOW, Packed
from minidsv4.kernels.paging import lookup
from minidsv4.kernels.sampling import choose
from minidsv4.kernels.streams import Mixer, add_gated, blend, collapse, collapse_by, mixes
from minidsv4.kernels.vectors import (
    Norm,
    Terms,
    add_up,
    normalize,
    read,
    rotate,
    write,
    write_heads,
)
from minidsv4.model.rotary import frequencies

FORMATS = {"window": WINDOW, "compressed": COMPRESSED, "index": INDEX, "plain": PLAIN}
FORMATS |= {
    "tailed": replace(TAILED, block=32, tail=32),
    "float32 tail": replace(TAILED, block=16, tail=16, tail_bytes=4),
}
FORMATS["hadamard"] = replace(INDEX, hadamard=True)


@both_sizes
def test_normalize(s):
    x = randn(5, s.hidden, dtype=s.dtype)[:, : s.hidden // 8 * 3]
    assert_agree(*both(normalize, x, Norm(randn(x.shape[1]), 1e-20)))


@both_sizes
def test_rotate(s):
    x, turns = randn(5, s.heads + 1, s.head, dtype=s.dtype), frequencies(s.rotated, 1e4).to(DEVICE)
    assert_agree(*both(rotate, lambda: x.clone()[:, 1:], randint(0, 1 << 20, 5), turns))


@pytest.mark.parametrize("name", ["window", "compressed", "index"])
def test_the_write_kernel_rounds_like_the_reference(name):
    expected = load_file(Path(__file__).parents[1] / "data/v41/expected.safetensors", DEVICE)
    x = expected["round.input"].float()
    cache, rows = (
        Packed.empty(x.shape, FORMATS[name], F32, DEVICE),
        torch.arange(len(x), device=DEVICE),
    )
    with kernels():
        write(x[:, None], None, rows * 0, randn(8), cache, rows)
        assert torch.equal(read(rows, cache, F32), expected[f"round.{name}"].float())


@both_sizes
@pytest.mark.parametrize("name", FORMATS)
def test_write(s, name):
    if name == "tailed" and DEVICE == "cpu":
        pytest.skip("Triton's interpreter truncates to bfloat16, where a GPU rounds")
    x, norm, position = (
        randn(6, 1, s.head, dtype=s.dtype),
        Norm(randn(s.head), 1e-20),
        randint(0, 4096, 6),
    )
    slots = torch.randperm(9, device=DEVICE)[:6].int()

    def written(x):
        cache = packed(torch.ones(9, s.head, device=DEVICE), FORMATS[name], s.dtype)
        write(x, norm, position, frequencies(s.rotated, 1e4).to(DEVICE), cache, slots)
        return cache.unpack()

    actual, expected = both(written, x)
    # A value on the very edge between two codes may round either way.
    assert (~torch.isclose(actual, expected, rtol=1e-4, atol=1e-5)).sum() <= 2 and error(
        actual, expected
    ) < 0.05


@both_sizes
def test_write_of_whole_heads(s):
    def written(x, position):
        cache = Packed.empty(x.shape, INDEX, F32, DEVICE)
        write(x, None, position, frequencies(s.rotated, 1e4).to(DEVICE), cache, None)
        return cache.unpack()

    actual, expected = both(
        written, randn(3, s.index_heads, s.index_head, dtype=s.dtype), randint(0, 4096, 3)
    )
    assert (actual != expected).sum() <= 2


@both_sizes
@pytest.mark.parametrize("name", FORMATS)
def test_read(s, name):
    cache = packed(randn(20, s.head), FORMATS[name], s.dtype)
    poison(cache, 0)
    slots = randint(0, 20, 3, 7, dtype=torch.int32)
    assert torch.equal(*both(read, slots.masked_fill(slots < 4, -1), cache, s.dtype))


def test_lookup():
    pages = shuffled_pages(randint(0, 4, 9), 5, 4)
    assert torch.equal(*both(lookup, randint(-9, 40, 9, 130), pages))


@pytest.mark.parametrize("vocabulary", [3000, pytest.param(129280, marks=pytest.mark.gpu)])
def test_choose(vocabulary):
    logits, temperature = randn(12, vocabulary), torch.tensor([0, 0.5, 1, 4] * 3, device=DEVICE)
    logits[0, [5, 77, 2500]], logits[1, :2100] = 9, -torch.inf
    assert torch.equal(
        *both(choose, logits, temperature, randint(0, 2**63 - 1, 12), randint(0, 1 << 20, 12))
    )


@both_sizes
@pytest.mark.parametrize("rows", [1, 19, pytest.param(1000, marks=pytest.mark.gpu)])
def test_streams(s, rows):
    d, X = s.hidden, randn(rows, 4, s.hidden, dtype=s.dtype)
    actual, mix = both(
        mixes, X, mixer := Mixer(randn(24, 4 * d) / d**0.5, randn(24), randn(3), 1e-20, 1e-6, 20)
    )
    assert max(map(error, actual, mix)) < 1e-4
    assert_agree(*both(collapse, X, mix.pre.contiguous(), Norm(randn(d), 1e-20)))
    assert_agree(*both(collapse, X, mix.pre.contiguous(), None))
    own, plain = both(collapse_by, X, mixer, None)
    assert error(own, plain) < (1e-4 if s.dtype == F32 else 6e-3)  # as the mixes
    y, terms = (
        randn(rows, d, dtype=s.dtype),
        Terms(randn(rows, 6, d, dtype=s.dtype), randn(rows, 6)),
    )
    terms.parts[:, 2], terms.weight[:, 2] = torch.nan, 0
    for own, norm in [(terms, Norm(randn(d), 1e-20)), (None, None)]:
        for pair in zip(*both(blend, X, y, own, actual, norm), strict=True):
            assert_agree(*pair)
    (streams, own), (plain_streams, plain) = both(
        blend, X, y, terms, actual, Norm(randn(d), 1e-20), mixer
    )
    assert_agree(streams, plain_streams)
    assert error(own, plain) < (1e-4 if s.dtype == F32 else 6e-3)
    assert_agree(*both(add_gated, X, randn(rows, 5, d, dtype=s.dtype), randn(4, d), 1e-20))


@both_sizes
@pytest.mark.parametrize("weighted", [False, True])
def test_add_up(s, weighted):
    x, terms = (
        randn(3, s.hidden - 8, dtype=s.dtype),
        Terms(randn(3, 4, s.hidden, dtype=s.dtype), randn(3, 4) if weighted else None),
    )
    for pair in zip(
        *both(add_up, x, terms, Norm(randn(s.hidden - 8), 1e-5) if weighted else None, s.hidden),
        strict=True,
    ):
        assert_agree(*pair)


@both_sizes
def test_write_heads(s):
    x, position, slots = (
        randn(5, 21, 48, dtype=s.dtype),
        randint(0, 4096, 5),
        torch.randperm(9, device=DEVICE)[:5].int(),
    )

    def written(x):
        write_heads(
            x,
            position,
            frequencies(48, 1e4).to(DEVICE),
            1.3,
            cache := x.new_ones(9, 2, 3, 48),
            slots,
        )
        return x[:, :15], cache

    for pair in zip(*both(written, x.clone), strict=True):
        assert_agree(*pair)
