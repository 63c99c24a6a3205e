import itertools
import math

import pytest
import torch
from kernel_helpers import DEVICE, gpu, randint, randn, run_both, use_kernels

from minidsv4.kernels.ops.filters import apply_filters
from minidsv4.kernels.ops.sampling import gumbel_sample, sample_next_tokens


@pytest.mark.parametrize("vocab_size", [3000, gpu(129280)])
def test_gumbel_sample(vocab_size):
    logits = randn(12, vocab_size)
    logits[0, [5, 77, 2500]] = 9  # a greedy tie, within a tile and across tiles
    logits[1, :2100] = -torch.inf  # a whole tile is masked
    temperature = torch.tensor([0, 0.5, 1, 4] * 3, device=DEVICE)
    seeds = randint(0, 2**63 - 1, 12)
    positions = randint(0, 1 << 20, 12)
    assert torch.equal(*run_both(gumbel_sample, logits, temperature, seeds, positions))


def test_sample_next_tokens():
    temperature = torch.tensor([[0, 9], [0.5, 9], [4, 9]], device=DEVICE)[:, 0]
    seeds = randint(0, 2**63 - 1, 3)
    request_indices = torch.tensor([2, 2, 0, 1, 2], device=DEVICE)
    arguments = randn(5, 3000), temperature, seeds, request_indices, randint(0, 1 << 20, 5)
    assert torch.equal(*run_both(sample_next_tokens, *arguments))


LOGITS = {
    "flat": lambda x: x * 0.1,
    "peaked": lambda x: x * 3 + 20 * (x > 3),
    "tied": lambda x: (x * 4).round(),
    "equal": lambda x: (x * 0).masked_fill(x < 2.3, -torch.inf),
    "masked": lambda x: x.masked_fill(x.roll(1, 1) < 2.3, -torch.inf),
    "biased": lambda x: x - 1e9 * (x.roll(1, 1) > 3),
}
# Temperature, top_k, top_p and min_p.
SETTINGS = [
    (1, math.inf, 1, 0),
    (1, math.inf, 0.9, 0),
    (0.6, 1, 1, 0),
    (2, 700, 1, 0),
    (0.7, 50, 0.83, 0),
    (1, math.inf, 1e-6, 0),
    (1.5, 2000, 0.99, 0.2),
    (0, 3, 0.4, 1),
]
VOCAB_SIZES = [4999, gpu(201088)]


def filter_in_kernel(logits, settings):
    with use_kernels():
        return apply_filters(logits, *settings.split(1, 1))


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("kind", LOGITS)
@pytest.mark.sample("peaked", "tied", "masked")
def test_filters_keep_what_a_sort_in_float64_keeps(kind, vocab_size):
    settings = torch.tensor(SETTINGS, device=DEVICE)
    logits = LOGITS[kind](randn(len(settings), vocab_size))
    actual = filter_in_kernel(logits, settings)

    # Sums in float32 can place the cutoff only to within their rounding.
    def sorted_with(factor):
        temperature, top_k, top_p, min_p = settings.double().split(1, 1)
        top_p = torch.where(top_p < 1, top_p * factor, top_p)
        with use_kernels(False):
            return apply_filters(logits.double(), temperature, top_k, top_p, min_p)

    assert (sorted_with(1 - 2e-6) <= actual).all() and (actual <= sorted_with(1 + 2e-6)).all()
    assert ((actual == logits) | (actual == -torch.inf)).all()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_filters_end_on_any_floats_and_leave_other_rows_alone(vocab_size):
    odd_values = [torch.nan, torch.inf, -torch.inf, 3e38]
    logits = randn(1 + 2 * len(odd_values), vocab_size)
    for row, (value, step) in enumerate(itertools.product(odd_values, [1, 7]), 1):
        logits[row, ::step] = value
    logits[-1, 1] = -3e38
    settings = torch.tensor([(1, 900, 0.9, 0)] * len(logits), device=DEVICE)
    alone = filter_in_kernel(logits[:1], settings[:1])
    assert torch.equal(filter_in_kernel(logits, settings)[:1], alone)
