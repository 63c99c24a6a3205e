"""The contract of every attention backend, against a softmax in float64."""

import pkgutil

import pytest
import torch
from twins import BF16, DEVICE, F32, RELEASE, TINY, error, gpu, packed, poison, randint, randn, shuffled_pages

from minidsv4.attention import BACKENDS
from minidsv4.attention.base import Reads
from minidsv4.kernels.formats import COMPRESSED, PLAIN, WINDOW

CASES = [("torch", F32), ("triton", F32), *(gpu(name, BF16) for name in BACKENDS)]
TOLERANCE = {F32: 1e-5, BF16: 8e-3}


def backend_named(name):
    if name != "torch":
        pytest.importorskip(name)
    return pkgutil.resolve_name(BACKENDS[name])()


def reads(rows, count, width, format, dtype):
    """A third of the slots are absent, all of the last row's, and whatever is not read is NaN."""
    cache, slots = packed(randn(3000, width), format, dtype), randint(-750, 1500, rows, count, dtype=torch.int32)
    slots = torch.where(slots > 0, slots * 2, -1)
    slots[-1] = -1 if rows > 1 else slots[-1]
    entries = cache[slots.clamp(min=0)].unpack()
    poison(cache, slice(1, None, 2))
    poison(cache, 0)
    return Reads(cache, slots), entries


def attended(q, keys, values, visible, sinks):
    scores = torch.einsum("rhd,rkhd->rhk", q.double(), keys.double()) / q.shape[2] ** 0.5
    scores = torch.cat([scores.masked_fill(~visible[:, None], -torch.inf), sinks.expand(len(q), -1)[..., None]], 2)
    return torch.einsum("rhk,rkhd->rhd", scores.softmax(2)[..., :-1], values.double()).to(q.dtype)


def check_latent(name, dtype, s, rows, window, selected, rounded):
    q, sinks = randn(rows, s.heads, s.head, dtype=dtype) * 2, randn(s.heads) * 3
    parts = [reads(rows, window, s.head, WINDOW if rounded else PLAIN, dtype)]
    if selected:
        parts.append(reads(rows, selected, s.head, COMPRESSED if rounded else PLAIN, dtype))
    actual = backend_named(name).latent(q, parts[0][0], parts[1][0] if selected else None, sinks)
    entries, visible = torch.cat([x for _, x in parts], 1)[:, :, None], torch.cat([r.slots >= 0 for r, _ in parts], 1)
    assert error(actual, attended(q, entries, entries, visible, sinks)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize(("window", "selected", "rounded"), [(8, 6, True), (13, 0, True), (40, 70, False)])
def test_latent(name, dtype, window, selected, rounded):
    check_latent(name, dtype, TINY, 5, window, selected, rounded)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(("rows", "window", "selected"), [(1, 128, 512), (5, 133, 0), (64, 128, 512), (300, 128, 512)])
def test_latent_at_release_shapes(name, rows, window, selected):
    check_latent(name, BF16, RELEASE, rows, window, selected, True)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "pairs"), [(1, 32), (200, 32), (3, 8)])
def test_rotation_within_the_kernel_equals_rotation_around_it(rows, pairs):
    q, turn = randn(rows, 64, 512, dtype=BF16) * 2, (randint(0, 1 << 20, rows), randn(pairs).abs())
    rest = reads(rows, 128, 512, WINDOW, BF16)[0], reads(rows, 512, 512, COMPRESSED, BF16)[0], randn(64)
    actual, expected = (backend_named(name).rotated_latent(q.clone(), *turn, *rest) for name in ("triton", "torch"))
    assert error(actual, expected) < TOLERANCE[BF16]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize(
    "rows", [[[2, 1, 1, 1, 3, 0], [70, 0, 1, 2, 149, 0]], [[2, 3, 1, 1, 1, 1], [70, 40, 33, 34, 35, 36]]]
)
def test_grouped(name, dtype, rows):
    request, last = torch.tensor(rows, device=DEVICE)
    pages, q = shuffled_pages(request, 10, 16), randn(6, 12, 64, dtype=dtype)[:, :9]
    pages.table[2:, :2] = pages.table[1, :2]  # a cached prefix
    cache, positions = randn(31 * 16, 2, 3, 64, dtype=dtype), torch.arange(150, device=DEVICE)
    slots = pages.table[request][:, positions // 16] * 16 + positions % 16
    visible = (positions <= last[:, None]) & (request[:, None] > 0)
    expected = attended(q, *cache[slots].repeat_interleave(3, 3).unbind(2), visible, randn(9) - 1e4)
    unread = torch.ones(len(cache), dtype=torch.bool, device=DEVICE)
    unread[slots[visible]] = False
    cache[unread] = torch.nan
    assert error(backend_named(name).grouped(q, cache, pages, last, 150), expected) < TOLERANCE[dtype]
