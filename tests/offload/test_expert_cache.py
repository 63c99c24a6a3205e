"""The cache by itself: its policy, and its kernels against their definitions."""

import random
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from kernel_helpers import DEVICE, gpu, use_kernels

from minidsv4.kernels.ops.moe import ExpertWeights, Routes
from minidsv4.kernels.ops.quantization import MXFP4, QuantizedTensor
from minidsv4.offload.expert_cache import ExpertCache, ExpertCacheLayout

NUM_EXPERTS = 8
TOPK = 2


def totals(cache):
    return cache.stats(cache.tables.totals)


class Layers:
    """A cache, and every expert's true weights."""

    def __init__(self, num_slots, swaps=False, num_layers=4, device="cpu", width=32):
        generator = torch.Generator().manual_seed(0)

        def stack(num_rows):
            shapes = [(NUM_EXPERTS, num_rows, size) for size in (width // 2, width // 32)]
            data, scale = (torch.randint(256, x, generator=generator).byte() for x in shapes)
            return QuantizedTensor(data.to(device), scale.to(device), MXFP4)

        self.device = device
        self.weights = [ExpertWeights(stack(width), stack(width // 2)) for _ in range(num_layers)]
        sizes = (NUM_EXPERTS,) * num_layers
        layout = ExpertCacheLayout(self.weights[0], sizes, num_layers, 0, num_slots, swaps)
        self.cache = ExpertCache(layout, torch.device(device))
        for layer, weights in zip(self.cache.layers, self.weights, strict=True):
            layer.load([weights])

    def step(self, choices, num_decode_rows=None, num_padding=0):
        """`choices` is [layers, rows, topk]. Returns the misses, and checks what a GEMM reads."""
        before = totals(self.cache).misses
        num_rows = len(choices[0])
        num_real = num_rows - num_padding
        self.cache.begin_step(num_rows if num_decode_rows is None else num_decode_rows)
        requests = (torch.arange(num_rows, device=self.device) < num_real).long()
        for layer, true, ids in zip(self.cache.layers, self.weights, choices, strict=True):
            local_ids = torch.tensor(ids, dtype=torch.int32, device=self.device)
            layer.fetch(Routes(local_ids, None, None, None, TOPK / NUM_EXPERTS), requests)
            experts = [x for row in ids[:num_real] for x in row if 0 <= x < NUM_EXPERTS]
            for name in ("gate_up", "down"):
                for part in ("data", "scale", "max_scale"):
                    cached, expected = (getattr(vars(x)[name], part) for x in (layer.weights, true))
                    assert torch.equal(cached[layer.slots[experts]], expected[experts])
            assert 0 <= layer.slots.min() <= layer.slots.max() < self.cache.layout.num_slots
        return totals(self.cache).misses - before


def random_choices(rng, num_rows, num_layers=4, experts=range(NUM_EXPERTS)):
    return [[rng.sample(experts, TOPK) for _ in range(num_rows)] for _ in range(num_layers)]


def streaming():
    """From 8 rows on."""
    return mock.patch("minidsv4.offload.expert_cache.MIN_STREAMED_ROWS_PER_EXPERT", 2)


def test_one_layer_evicts_its_least_recently_used_expert():
    layers = Layers(num_slots=NUM_EXPERTS + 3, num_layers=2)
    rng = random.Random(0)
    other_layer = [list(range(NUM_EXPERTS))]  # these stay, which leaves three slots
    recent = OrderedDict()
    for step in range(60):
        expert = rng.randrange(5)
        num_misses = layers.step([[[expert]], other_layer])
        if step >= 10:
            assert num_misses == (expert not in list(recent)[-3:])
        recent[expert] = None
        recent.move_to_end(expert)


def test_a_step_that_needs_more_than_the_cache_holds_still_hits():
    layers = Layers(num_slots=3 * NUM_EXPERTS)
    everything = [[list(range(NUM_EXPERTS))]] * 4
    misses = [layers.step(everything) for _ in range(6)]
    assert max(misses[1:]) <= 2 * NUM_EXPERTS  # plain LRU would miss all four layers


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("num_rows", [7, 8], ids=["on demand", "streamed"])
def test_a_prefill_copies_each_expert_once_and_leaves_those_of_the_decodes(swaps, num_rows):
    layers = Layers(num_slots=4 * NUM_EXPERTS, swaps=swaps, num_layers=8)
    rng = random.Random(0)
    decode = random_choices(rng, 1, num_layers=8)
    assert layers.step(decode) > 0
    with streaming():
        for _ in range(2):
            num_misses = layers.step(random_choices(rng, num_rows, 8), num_decode_rows=0)
            assert 0 < num_misses <= 8 * (NUM_EXPERTS - TOPK)
    assert layers.step(decode) == 0


def test_padding_and_other_ranks_experts_move_nothing():
    layers = Layers(num_slots=2 * NUM_EXPERTS)
    with streaming():
        for num_rows in (3, 8):
            layers.step(random_choices(random.Random(0), num_rows), num_padding=num_rows)
    layers.step([[[-1, NUM_EXPERTS]]] * 4)
    assert totals(layers.cache).hits == totals(layers.cache).misses == 0


@pytest.mark.parametrize(
    ("swaps", "width", "num_steps"), [(True, 32, 3), gpu(False, 2304, 24), gpu(True, 2304, 24)]
)
def test_the_kernels_follow_the_definitions(swaps, width, num_steps, monkeypatch):
    if DEVICE == "cpu":  # the interpreter is slow
        monkeypatch.setattr("minidsv4.kernels.triton.expert_cache.MOVE_PROGRAMS", 2)
    devices = {False: "cpu", True: DEVICE}
    caches = {on: Layers(19, swaps, device=device, width=width) for on, device in devices.items()}
    rng = random.Random(0)
    for step in range(num_steps):
        num_rows = (1, 8, 3, 5)[step % 4]
        choices = random_choices(rng, num_rows, experts=range(-1, NUM_EXPERTS + 1))
        for on, layers in caches.items():
            with use_kernels(on), streaming():
                layers.step(choices, num_decode_rows=1 + step % 2, num_padding=num_rows // 3)
        actual, expected = (caches[on].cache for on in (True, False))
        for name in ("slot_of", "host_row_of", "key_in_slot", "last_decoded", "totals"):
            assert torch.equal(vars(actual.tables)[name].cpu(), vars(expected.tables)[name]), name
    assert torch.equal(actual.host, expected.host) and totals(actual).misses > num_steps
