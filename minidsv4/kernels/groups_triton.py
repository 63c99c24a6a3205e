# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.batch import Groups
from minidsv4.kernels.launch_triton import begin, cdiv, launch, padded
from minidsv4.kernels.paging import PageMap
from minidsv4.kernels.paging_triton import slots_of

NOTHING = tl.constexpr(-1e30)


@triton.jit
def _state(
    raw, ape, states, table, columns, owner, row, at, behind, channel, real,
    RATIO: tl.constexpr, CHANNELS: tl.constexpr, PAGE: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    phase, back = (at + RATIO) % RATIO, tl.arange(0, triton.next_power_of_2(RATIO))[:, None]
    inside, place = (
        (back <= tl.minimum(phase, behind)) & real[None, :],
        raw + (row - back) * 2 * CHANNELS + channel,
    )
    values, gates = tl.load(place, inside, 0), tl.load(place + CHANNELS, inside, NOTHING)
    if ape is not None:
        gates += tl.load(ape + (phase - back) * CHANNELS + channel, inside, 0)
    slot = slots_of(
        tl.minimum(at, at - behind - 1), behind < phase, table, columns, owner, PAGE, SLOTS
    )
    carried, real = states + slot.to(tl.int64) * 2 * CHANNELS + channel, real & (slot >= 0)
    value, gate = tl.load(carried, real, 0), tl.load(carried + CHANNELS, real, NOTHING)
    top = tl.maximum(tl.max(gates, 0), gate)
    weights, weight = tl.exp(gates - top[None, :]), tl.exp(gate - top)
    mass = tl.sum(weights, 0) + weight
    return (tl.sum(weights * values, 0) + weight * value) / mass, top + tl.log(mass)


@triton.jit(do_not_specialize=["columns"], do_not_specialize_on_alignment=["table"])
def _average(
    raw, ape, position, behind, states, table, columns, request, state_slot, out, new,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, HALVES: tl.constexpr, PAGE: tl.constexpr, SLOTS: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = HALVES * WIDTH
    row, channel = begin(), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    at, own, owner, real = (
        tl.load(position + row),
        tl.load(behind + row),
        tl.load(request + row),
        channel < WIDTH,
    )
    if (at % RATIO != RATIO - 1) & (tl.load(state_slot + row) == 0):
        return
    for half in tl.static_range(HALVES):
        value, gate = _state(
            raw, ape, states, table, columns, owner, row, at, own, half * WIDTH + channel, real,
            RATIO, CHANNELS, PAGE, SLOTS,
        )  # fmt: skip
        tl.store(new + row * 2 * CHANNELS + half * WIDTH + channel, value, real)
        tl.store(new + (row * 2 + 1) * CHANNELS + half * WIDTH + channel, gate, real)
    if HALVES == 2:
        other, other_gate = _state(
            raw, ape, states, table, columns, owner, row - RATIO, at - RATIO, own - RATIO, channel, real,
            RATIO, CHANNELS, PAGE, SLOTS,
        )  # fmt: skip
        value += (other - value) * tl.sigmoid(other_gate - gate)
    tl.store(out + row * WIDTH + channel, value, real)


def average(
    raw: Tensor, ratio: int, ape: Tensor | None, overlaps: bool, position: Tensor, groups: Groups, states: Tensor,
    pages: PageMap,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    width, span = raw.shape[2] // (1 + overlaps), max(16, min(128, 4096 // padded(ratio)))
    results = raw.new_empty(len(raw), width), torch.empty_like(raw)
    launch(
        _average, (len(raw), cdiv(width, span)), raw, ape, position, groups.behind, states, pages.table,
        pages.table.shape[1], pages.request, groups.state_slot, *results, ratio, width, 1 + overlaps, pages.size,
        pages.slots, span,
    )  # fmt: skip
    return results
