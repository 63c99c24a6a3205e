"""The contract of every attention backend, against a softmax in float64."""

import pkgutil

import pytest
import torch
from twins import (
    BF16,
    DEVICE,
    F32,
    RELEASE,
    TINY,
    error,
    gpu,
    packed,
    poison,
    randint,
    randn,
    shuffled_pages,
)

from minidsv4.attention import BACKENDS
from minidsv4.attention.base import Context, Reads
from minidsv4.kernels.formats import COMPRESSED, PLAIN, TAILED, WINDOW

CASES = [("torch", F32), ("triton", F32), *(gpu(name, BF16) for name in BACKENDS)]
FORMATS = {"v41": (WINDOW, COMPRESSED), "v4": (TAILED, TAILED), "plain": (PLAIN, PLAIN)}
TOLERANCE = {F32: 1e-5, BF16: 8e-3}


def backend_named(name):
    if name != "torch":
        pytest.importorskip(name)
    return pkgutil.resolve_name(BACKENDS[name])()


def reads(rows, count, width, format, dtype):
    """A third of the slots are absent, all of the last row's, and whatever is not read is NaN."""
    cache, slots = (
        packed(randn(3000, width), format, dtype),
        randint(-750, 1500, rows, count, dtype=torch.int32),
    )
    slots = torch.where(slots > 0, slots * 2, -1)
    used = randint(count // 2, count + 9, rows)
    slots[torch.arange(count, device=DEVICE) >= used[:, None]] = -1
    slots[-1] = -1 if rows > 1 else slots[-1]
    entries = cache[slots.clamp(min=0)].unpack()
    poison(cache, slice(1, None, 2))
    poison(cache, 0)
    return Reads(cache, slots, used), entries


def attended(q, keys, values, visible, sinks):
    scores = torch.einsum("rhd,rkhd->rhk", q.double(), keys.double()) / q.shape[2] ** 0.5
    scores = torch.cat(
        [scores.masked_fill(~visible[:, None], -torch.inf), sinks.expand(len(q), -1)[..., None]], 2
    )
    return torch.einsum("rhk,rkhd->rhd", scores.softmax(2)[..., :-1], values.double()).to(q.dtype)


def check_latent(name, dtype, s, rows, window, selected, formats):
    q, sinks = randn(rows, s.heads, s.head, dtype=dtype) * 2, randn(s.heads) * 3
    parts = [reads(rows, window, s.head, FORMATS[formats][0], dtype)]
    if selected:
        parts.append(reads(rows, selected, s.head, FORMATS[formats][1], dtype))
    actual = backend_named(name).latent(q, parts[0][0], parts[1][0] if selected else None, sinks)
    entries, visible = (
        torch.cat([x for _, x in parts], 1)[:, :, None],
        torch.cat([r.slots >= 0 for r, _ in parts], 1),
    )
    assert error(actual, attended(q, entries, entries, visible, sinks)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize(
    ("window", "selected", "formats"),
    [(8, 6, "v41"), (13, 0, "v41"), (40, 70, "plain"), (8, 6, "v4")],
)
def test_latent(name, dtype, window, selected, formats):
    check_latent(
        name,
        dtype,
        TINY._replace(head=128) if formats == "v4" else TINY,
        5,
        window,
        selected,
        formats,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("formats", ["v41", "v4"])
@pytest.mark.parametrize(
    ("rows", "window", "selected"),
    [(1, 128, 512), (5, 133, 0), (2, 128, 4096), (64, 128, 512), (300, 128, 512)],
)
def test_latent_at_release_shapes(name, formats, rows, window, selected):
    check_latent(name, BF16, RELEASE, rows, window, selected, formats)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "heads"), [(1, 8), (200, 8), (3, 32), (3, 128)])
def test_latent_with_other_counts_of_heads(rows, heads):
    check_latent("triton", BF16, RELEASE._replace(heads=heads), rows, 128, 512, "v41")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "pairs"), [(1, 32), (200, 32), (3, 8)])
def test_rotation_within_the_kernel_equals_rotation_around_it(rows, pairs):
    q, turn = randn(rows, 64, 512, dtype=BF16) * 2, (randint(0, 1 << 20, rows), randn(pairs).abs())
    rest = (
        reads(rows, 128, 512, WINDOW, BF16)[0],
        reads(rows, 512, 512, COMPRESSED, BF16)[0],
        randn(64),
    )
    actual, expected = (
        backend_named(name).rotated_latent(q.clone(), *turn, *rest) for name in ("triton", "torch")
    )
    assert error(actual, expected) < TOLERANCE[BF16]


def check_grouped(name, dtype, request, last, window, heads, kv_heads):
    longest, sinks = int(last.max()) + 1, randn(heads) * 3 if window or heads > 9 else None
    pages, q = (
        shuffled_pages(request, longest // 16 + 1, 16),
        randn(len(last), heads + 3, 64, dtype=dtype)[:, :heads],
    )
    pages.table[2:, :2] = pages.table[1, :2]  # a cached prefix
    cache = randn((int(pages.table.max()) + 3) * 16, 2, kv_heads, 64, dtype=dtype)
    positions = torch.arange(longest, device=DEVICE)
    slots = pages.table[request][:, positions // 16] * 16 + positions % 16
    visible = (
        (positions <= last[:, None])
        & (positions > last[:, None] - (window or longest))
        & (request[:, None] > 0)
    )
    expected = torch.cat(
        [
            attended(
                q[rows],
                *cache[slots[rows]].repeat_interleave(heads // kv_heads, 3).unbind(2),
                visible[rows],
                randn(heads) - 1e4 if sinks is None else sinks,
            )
            for rows in torch.arange(len(q), device=DEVICE).split(32)
        ]
    )
    unread = torch.ones(len(cache), dtype=torch.bool, device=DEVICE)
    unread[slots[visible]] = False
    cache[unread] = torch.nan
    actual = backend_named(name).grouped(q, Context(cache, pages, last, longest, window), sinks)
    assert error(actual, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.parametrize(
    ("rows", "window"),
    [
        ([[2, 1, 1, 1, 3, 0], [70, 0, 1, 2, 149, 0]], None),
        ([[2, 3, 1, 1, 1, 1], [70, 40, 33, 34, 35, 36]], None),
        ([[2, 3, 1, 1, 1, 0], [149, 4, 69, 70, 71, 0]], 70),
    ],
)
def test_grouped(name, dtype, rows, window):
    check_grouped(
        name,
        dtype,
        *torch.tensor(rows, device=DEVICE),
        window,
        9 if window is None else 3,
        3 if window is None else 1,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize(
    "spans", [[(1, 1500, 1)], [(1, 300, 1), (2, 77, 1), (3, 0, 333), (4, 700, 270), (0, 0, 2)]]
)
def test_grouped_at_release_shapes(name, window, spans):
    rows = [(request, start + i) for request, start, count in spans for i in range(count)]
    check_grouped(name, BF16, *torch.tensor(rows, device=DEVICE).T.contiguous(), window, 64, 8)
