"""The compressor's averages, step by step through the ring of states, against each whole group at once."""

import pytest
import torch
from twins import DEVICE, error, gpu, kernels, randn

from minidsv4.kernels.groups import average
from minidsv4.mem_cache.translator import KVIndexTranslator, Space


def whole_groups(raw, ape, ratio):
    values, gates = (x.unflatten(0, (-1, ratio)) for x in raw.double().unbind(1))
    gates = gates + ape
    if ratio == 4:
        earlier = [
            torch.cat([torch.full_like(x[:1], fill), x[:-1]])
            for x, fill in [(values, 0), (gates, -torch.inf)]
        ]
        values, gates = (
            torch.cat([a.chunk(2, 2)[0], b.chunk(2, 2)[1]], 1)
            for a, b in zip(earlier, (values, gates), strict=True)
        )
    return (gates.softmax(1) * values).sum(1).float()


@pytest.mark.parametrize("on", [False, True], ids=["twin", "kernel"])
@pytest.mark.parametrize(
    ("ratio", "page", "channels", "steps"),
    [
        (2, 16, 24, [3, 1, 14]),
        (4, 16, 48, [1, 2, 2, 3, 13, 1, 2]),
        (128, 128, 16, [100, 27, 2, 127]),
        gpu(4, 128, 1280, [1, 600, 5, 1, 1]),
        gpu(128, 128, 512, [1, 600, 38, 1]),
    ],
)
def test_average(on, ratio, page, channels, steps):
    translator, ring = KVIndexTranslator(page, 1, 1024, torch.device(DEVICE)), 9
    translator.tables[:, 1, :-1] = torch.randperm(translator.tables.shape[2] - 1, device=DEVICE) + 1
    raw, ape, found, start = randn(sum(steps) + 5, 2, channels) * 3, randn(ratio, channels), [], 0
    states = torch.full((translator.tables.shape[2] * ring, 2, channels), torch.nan, device=DEVICE)
    for kept in steps:
        rows = raw[start : start + kept + 5 * (kept == 1)].clone()
        rows[kept:] = 50  # proposals that will be rejected
        position = torch.arange(start, start + len(rows), device=DEVICE)
        request = torch.ones_like(position)
        slots = translator.write_slots(Space.FULL, request, position)
        groups = translator.groups(request, position, position - start, slots, {ratio}, ring)[ratio]
        with kernels(on):
            c, new = average(
                rows,
                ratio,
                ape,
                ratio == 4,
                position,
                groups,
                states,
                translator.states(request, ring),
            )
        states[groups.state_slot] = new
        found.append(c[:kept][groups.slot[:kept] > 0])
        start += kept
    assert error(torch.cat(found), whole_groups(raw[:start], ape, ratio)) < 1e-5
