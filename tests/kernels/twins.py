"""Runs a kernel beside its PyTorch twin."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch

from minidsv4.kernels import dispatch
from minidsv4.kernels.formats import PLAIN, Packed, pack
from minidsv4.kernels.paging import PageMap

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32, BF16 = torch.float32, torch.bfloat16


class Sizes(NamedTuple):
    dtype: torch.dtype
    hidden: int
    heads: int
    head: int
    rotated: int
    index_heads: int
    index_head: int


TINY, RELEASE = Sizes(F32, 128, 4, 64, 16, 16, 32), Sizes(BF16, 5120, 64, 512, 64, 32, 128)


def gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


both_sizes = pytest.mark.parametrize("s", [TINY, gpu(RELEASE)], ids=["tiny", "release"])


def kernels(on=True):
    return mock.patch.object(dispatch, "runs_kernels", lambda x: on)


def both(operation, *args):
    """The kernel's result and the twin's. An argument that is a function is called for a fresh value each time."""
    results = []
    for on in (True, False):
        own = [arg() if callable(arg) else arg for arg in args]
        with kernels(on):
            results.append(operation(*own))
    return results


def randn(*shape, dtype=F32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def randint(low, high, *shape, dtype=torch.long):
    return torch.randint(low, high, shape, device=DEVICE, dtype=dtype)


def packed(x, format, dtype=F32):
    return (
        Packed(x.to(dtype), x.new_empty(*x.shape[:-1], 0, dtype=torch.uint8), PLAIN)
        if format == PLAIN
        else pack(x, format)
    )


def poison(cache, slots):
    for part in (cache.data, cache.scale):
        part.view(torch.uint8)[slots] = 0xFF


def shuffled_pages(request, pages, size):
    """Each of the requests 1 … has `pages` pages, scattered over the pool."""
    requests = int(request.max())
    table = torch.zeros(requests + 1, pages + 1, dtype=torch.int32, device=DEVICE)
    table[1:, :-1] = torch.randperm(requests * pages, device=DEVICE).view(requests, pages) + 1
    return PageMap(table, request, size)


def error(actual, expected):
    """The worst row's relative L2 error."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    actual, expected = (x.double().reshape(len(x), -1) for x in (actual, expected))
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max())


def assert_agree(actual, expected):
    """Bfloat16 has 8 bits, so one rounding costs up to 0.004."""
    assert error(actual, expected) < (1e-5 if expected.dtype == F32 else 6e-3)
