# mypy: allow-untyped-defs, allow-incomplete-defs
"""The project's own attention kernels. Entries are unpacked as they are read, straight from the pool.

They are in Triton, but for DeepSeek's heads on Hopper, where Triton cannot keep the tensor cores busy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Reads
from minidsv4.kernels import cuda
from minidsv4.kernels.formats import COMPRESSED, WINDOW
from minidsv4.kernels.formats_triton import load_vectors
from minidsv4.kernels.launch_triton import PROGRAMS, begin, cdiv, dot, launch, padded
from minidsv4.kernels.paging import PageMap
from minidsv4.kernels.paging_triton import slots_of

NOTHING = tl.constexpr(-1e30)  # the best score so far, before there is one


@triton.jit
def _absorb(q, keys, values, real, scale, best, mass, total):
    """One tile of a running softmax."""
    scores = tl.where(real[None, :], dot(q, keys.T) * scale, -float("inf"))
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
    return new_best, mass * decay + tl.sum(weights, 1), dot(weights.to(q.dtype), values, total * decay[:, None])


@triton.jit
def _absorb_reads(q, data, scale, slots, count, first, best, mass, total, KEYS: tl.constexpr, FORMAT: tl.constexpr):
    WIDTH: tl.constexpr = q.shape[1]
    for start in range(first * KEYS, count, tl.num_programs(2) * KEYS):
        item = start + tl.arange(0, KEYS)
        slot = tl.load(slots + item, item < count, -1)
        entries = load_vectors(data, scale, slot, slot >= 0, WIDTH, 0, WIDTH, FORMAT).to(q.dtype)
        best, mass, total = _absorb(q, entries, entries, slot >= 0, WIDTH**-0.5, best, mass, total)
    return best, mass, total


@triton.jit
def _latent(
    queries, sinks, out, log_mass,
    window_data, window_scale, window_slots, RECENT: tl.constexpr, WINDOW_FORMAT: tl.constexpr,
    data, scale, slots, SELECTED: tl.constexpr, FORMAT: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The tiles of keys are dealt out to the parts in turn. The first part also takes the sink."""
    row, part, parts = begin(), tl.program_id(2), tl.num_programs(2)
    head, channel = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, WIDTH)[None, :]
    q = tl.load(queries + (row * HEADS + head[:, None]) * WIDTH + channel, head[:, None] < HEADS, 0)
    best = tl.maximum(tl.load(sinks + head, (head < HEADS) & (part == 0), NOTHING), NOTHING)
    mass, total = tl.where(best > NOTHING, 1.0, 1e-30), tl.zeros((AT_ONCE, WIDTH), tl.float32)
    best, mass, total = _absorb_reads(
        q, window_data, window_scale, window_slots + row * RECENT, RECENT, part, best, mass, total, KEYS, WINDOW_FORMAT
    )
    if SELECTED:
        first = (part + parts - tl.cdiv(RECENT, KEYS) % parts) % parts
        best, mass, total = _absorb_reads(
            q, data, scale, slots + row * SELECTED, SELECTED, first, best, mass, total, KEYS, FORMAT
        )
    place = (row * HEADS + head) * parts + part
    tl.store(out + place[:, None] * WIDTH + channel, total / mass[:, None], head[:, None] < HEADS)
    if log_mass is not None:
        tl.store(log_mass + place, best + tl.log(mass), head < HEADS)


@triton.jit(do_not_specialize=["parts"])
def _merge(partial, log_mass, parts, out, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    head, part, channel = begin(), tl.arange(0, SPAN), tl.arange(0, WIDTH)
    values = tl.load(partial + (head * parts + part[:, None]) * WIDTH + channel[None, :], part[:, None] < parts, 0)
    logs = tl.load(log_mass + head * parts + part, part < parts, -float("inf"))
    shares = tl.exp(logs - tl.max(logs))
    tl.store(out + head * WIDTH + channel, tl.sum(values * shares[:, None], 0) / tl.sum(shares))


@triton.jit(do_not_specialize=["columns"], do_not_specialize_on_alignment=["table"])
def _grouped(
    queries, stride, cache, table, columns, request, last, out,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, kv_head = begin(), tl.program_id(1)
    member, channel = tl.arange(0, AT_ONCE)[:, None], tl.arange(0, SPAN)[None, :]
    place, own = (kv_head * GROUP + member) * WIDTH + channel, (member < GROUP) & (channel < WIDTH)
    q, owner, end = tl.load(queries + row * stride + place, own, 0), tl.load(request + row), tl.load(last + row) + 1
    best, mass = tl.full((AT_ONCE,), NOTHING, tl.float32), tl.full((AT_ONCE,), 1e-30, tl.float32)
    total = tl.zeros((AT_ONCE, SPAN), tl.float32)
    for start in range(0, end.to(tl.int32), 64):
        position = start + tl.arange(0, 64)
        slot = slots_of(position, position < end, table, columns, owner, PAGE)
        entry = cache + (slot.to(tl.int64)[:, None] * 2 * KV_HEADS + kv_head) * WIDTH + channel
        real = (slot[:, None] >= 0) & (channel < WIDTH)
        keys, values = tl.load(entry, real, 0).to(q.dtype), tl.load(entry + KV_HEADS * WIDTH, real, 0).to(q.dtype)
        best, mass, total = _absorb(q, keys, values, slot >= 0, WIDTH**-0.5, best, mass, total)
    tl.store(out + row * KV_HEADS * GROUP * WIDTH + place, total / mass[:, None], own)


def _fits_hopper(q: Tensor, window: Reads, selected: Reads | None) -> bool:
    formats = window.cache.format == WINDOW and (not selected or selected.cache.format == COMPRESSED)
    return formats and (q.shape[1] % 64, q.shape[2], q.dtype) == (0, 512, torch.bfloat16) and cuda.is_hopper(q.device)


def _in_parts(
    q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor, rotation: tuple[Tensor, Tensor, int] | None
) -> Tensor:
    """With few rows, the keys are shared out so that the GPU has enough to do. Only `latent.cu` takes a rotation."""
    (rows, heads, width), hopper = q.shape, _fits_hopper(q, window, selected)
    at_once, keys, programs = (64, 64, PROGRAMS // 2) if hopper else (16, 32, PROGRAMS)
    tiles = sum(cdiv(reads.slots.shape[1], keys) for reads in (window, selected) if reads)
    parts = max(1, min(tiles, programs // (padded(rows) * cdiv(heads, at_once))))
    out, log_mass = q.new_empty(rows, heads, parts, width), sinks.new_empty(rows, heads, parts) if parts > 1 else None
    first, second = (
        (r.cache.data, r.cache.scale, r.slots, r.slots.shape[1]) if r else (None, None, None, 0)
        for r in (window, selected)
    )
    if hopper:
        arguments = q, heads, *(rotation or (None, None, 0)), sinks, out, log_mass, *first, *second
        cuda.kernel("latent")((rows * heads // 64, parts), 384, 211 << 10, *arguments)
    else:
        launch(
            _latent, (rows, cdiv(heads, at_once), parts), q, sinks, out, log_mass, *first, window.cache.format,
            *second, (selected or window).cache.format, heads, width, at_once, keys, num_warps=8, num_stages=1,
        )  # fmt: skip
    if parts == 1:
        return out[:, :, 0]
    merged = torch.empty_like(q)
    launch(_merge, (rows * heads,), out, log_mass, parts, merged, width, padded(parts), num_warps=2)
    return merged


class TritonBackend(AttentionBackend):
    @staticmethod
    def obstacle(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> str | None:
        return None if device.type == "cuda" else "needs a CUDA device"

    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        return _in_parts(q, window, selected, sinks, None)

    def rotated_latent(
        self, q: Tensor, position: Tensor, frequencies: Tensor, window: Reads, selected: Reads | None, sinks: Tensor
    ) -> Tensor:
        if len(frequencies) <= 32 and _fits_hopper(q, window, selected):
            return _in_parts(q, window, selected, sinks, (position, frequencies, len(frequencies)))
        return super().rotated_latent(q, position, frequencies, window, selected, sinks)

    def grouped(self, q: Tensor, cache: Tensor, pages: PageMap, last: Tensor, longest: int) -> Tensor:
        (rows, heads, width), kv_heads, out = q.shape, cache.shape[2], q.new_empty(q.shape)
        group = heads // kv_heads
        launch(
            _grouped, (rows, kv_heads), q, q.stride(0), cache, pages.table, pages.table.shape[1], pages.request, last,
            out, pages.size, kv_heads, group, width, max(16, padded(group)), max(16, padded(width)), num_stages=2,
        )  # fmt: skip
        return out
