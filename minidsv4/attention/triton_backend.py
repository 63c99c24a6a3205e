# mypy: allow-untyped-defs, allow-incomplete-defs
"""The project's own attention kernels. Entries are unpacked as they are read, straight from the pool.

They are in Triton, but for DeepSeek's heads on Hopper, where Triton cannot keep the tensor cores busy.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Context, Reads
from minidsv4.kernels import cuda
from minidsv4.kernels.formats import COMPRESSED, TAILED, WINDOW
from minidsv4.kernels.formats_triton import load_vectors
from minidsv4.kernels.launch_triton import PROGRAMS, begin, cdiv, dot, launch, padded
from minidsv4.kernels.paging_triton import slots_of

NOTHING = tl.constexpr(-1e30)  # the best score so far, before there is one
MOST_PARTS = 16


@triton.jit
def _absorb(q, keys, values, real, scale, best, mass, total):
    """One tile of a running softmax."""
    scores = tl.where(real, dot(q, keys.T) * scale, -float("inf"))
    new_best = tl.maximum(best, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
    return (
        new_best,
        mass * decay + tl.sum(weights, 1),
        dot(weights.to(q.dtype), values, total * decay[:, None]),
    )


@triton.jit
def _absorb_reads(
    q, data, scale, slots, count, first, best, mass, total, KEYS: tl.constexpr, FORMAT: tl.constexpr
):
    WIDTH: tl.constexpr = q.shape[1]
    for start in range(first * KEYS, count, tl.num_programs(2) * KEYS):
        item = start + tl.arange(0, KEYS)
        slot = tl.load(slots + item, item < count, -1)
        entries = load_vectors(data, scale, slot, slot >= 0, WIDTH, 0, WIDTH, FORMAT).to(q.dtype)
        best, mass, total = _absorb(
            q, entries, entries, slot[None, :] >= 0, WIDTH**-0.5, best, mass, total
        )
    return best, mass, total


@triton.jit(do_not_specialize=["pitch"])
def _latent(
    queries, sinks, out, log_mass,
    window_data, window_scale, window_slots, RECENT: tl.constexpr, WINDOW_FORMAT: tl.constexpr,
    data, scale, slots, pitch, count, FORMAT: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The tiles of keys are dealt out to the parts in turn. The first part also takes the sink."""
    row, part, parts = begin(), tl.program_id(2), tl.num_programs(2)
    head, channel = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, WIDTH)[None, :]
    q = tl.load(queries + (row * HEADS + head[:, None]) * WIDTH + channel, head[:, None] < HEADS, 0)
    best = tl.maximum(tl.load(sinks + head, (head < HEADS) & (part == 0), NOTHING), NOTHING)
    mass, total = tl.where(best > NOTHING, 1.0, 1e-30), tl.zeros((AT_ONCE, WIDTH), tl.float32)
    best, mass, total = _absorb_reads(
        q,
        window_data,
        window_scale,
        window_slots + row * RECENT,
        RECENT,
        part,
        best,
        mass,
        total,
        KEYS,
        WINDOW_FORMAT,
    )
    if slots is not None:
        first = (part + parts - tl.cdiv(RECENT, KEYS) % parts) % parts
        end = pitch if count is None else tl.minimum(pitch, tl.load(count + row).to(tl.int32))
        best, mass, total = _absorb_reads(
            q, data, scale, slots + row * pitch, end, first, best, mass, total, KEYS, FORMAT
        )
    place = (row * HEADS + head) * parts + part
    tl.store(out + place[:, None] * WIDTH + channel, total / mass[:, None], head[:, None] < HEADS)
    if log_mass is not None:
        tl.store(log_mass + place, best + tl.log(mass), head < HEADS)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    partial, log_mass, parts, out, WIDTH: tl.constexpr, SPAN: tl.constexpr, MOST: tl.constexpr
):
    head, part, channel = begin(), tl.arange(0, MOST), tl.arange(0, SPAN)
    real = (part[:, None] < parts) & (channel[None, :] < WIDTH)
    values = tl.load(partial + (head * parts + part[:, None]) * WIDTH + channel[None, :], real, 0)
    logs = tl.load(log_mass + head * parts + part, part < parts, -float("inf"))
    shares = tl.exp(logs - tl.max(logs))
    tl.store(
        out + head * WIDTH + channel,
        tl.sum(values * shares[:, None], 0) / tl.sum(shares),
        channel < WIDTH,
    )


@triton.jit(do_not_specialize=["rows", "columns"], do_not_specialize_on_alignment=["table"])
def _grouped(
    queries, stride, rows, sinks, out, log_mass, cache, table, columns, request, last,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, AT_ONCE: tl.constexpr, SPAN: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Neighbouring rows of one request share the keys. Parts are as in `_latent`."""
    kv_head, part, parts, item = (
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(2),
        tl.arange(0, ROWS * AT_ONCE),
    )
    head, channel = kv_head * GROUP + item % AT_ONCE, tl.arange(0, SPAN)[None, :]
    sink = tl.full(item.shape, NOTHING, tl.float32)
    if sinks is not None:
        sink = tl.maximum(
            tl.load(sinks + head, (item % AT_ONCE < GROUP) & (part == 0), NOTHING), NOTHING
        )
    row = begin() * ROWS + item // AT_ONCE
    own, place = (
        (item % AT_ONCE < GROUP) & (row < rows),
        (row * KV_HEADS * GROUP + head) * parts + part,
    )
    q = tl.load(
        queries + (row * stride + head * WIDTH)[:, None] + channel,
        own[:, None] & (channel < WIDTH),
        0,
    )
    owners, ends = tl.load(request + row, own, -1), tl.load(last + row, own, 0).to(tl.int32) + 1
    while tl.max(owners) >= 0:
        owner = tl.max(owners)
        mine = owners == owner
        end = tl.max(tl.where(mine, ends, 0))
        first = tl.maximum(tl.min(tl.where(mine, ends, end)) - WINDOW, 0) if WINDOW else 0
        best, mass, total = (
            sink,
            tl.where(sink > NOTHING, 1.0, 1e-30),
            tl.zeros(q.shape, tl.float32),
        )
        for start in range(first + part * KEYS, end, parts * KEYS):
            position = start + tl.arange(0, KEYS)
            slot = slots_of(position, position < end, table, columns, owner, PAGE, PAGE)
            entry = cache + (slot.to(tl.int64)[:, None] * 2 * KV_HEADS + kv_head) * WIDTH + channel
            real, back = (slot[:, None] >= 0) & (channel < WIDTH), ends[:, None] - position[None, :]
            keys, values = (
                tl.load(entry, real, 0).to(q.dtype),
                tl.load(entry + KV_HEADS * WIDTH, real, 0).to(q.dtype),
            )
            seen = (slot[None, :] >= 0) & (back > 0) & (back <= (WINDOW if WINDOW else 1 << 30))
            best, mass, total = _absorb(q, keys, values, seen, WIDTH**-0.5, best, mass, total)
        tl.store(
            out + place[:, None] * WIDTH + channel,
            total / mass[:, None],
            mine[:, None] & (channel < WIDTH),
        )
        if log_mass is not None:
            tl.store(log_mass + place, best + tl.log(mass), mine)
        owners = tl.where(mine, -1, owners)


def _in_parts(
    q: Tensor, room: int, tiles: int, attend: Callable[[int, Tensor, Tensor | None], None]
) -> Tensor:
    """With few rows there is `room` to share each one's `tiles` of keys out, so that the GPU has enough to do."""
    (rows, heads, width), most = q.shape, max(1, min(room, MOST_PARTS))
    out = q.new_empty(rows, heads, parts := min(most, tiles), width)
    attend(
        parts,
        out,
        log_mass := q.new_empty(rows, heads, parts, dtype=torch.float32) if parts > 1 else None,
    )
    if parts == 1:
        return out[:, :, 0]
    merged = q.new_empty(q.shape)
    launch(
        _merge,
        (rows * heads,),
        out,
        log_mass,
        parts,
        merged,
        width,
        padded(width),
        padded(most),
        num_warps=2,
    )
    return merged


def _fits_hopper(q: Tensor, window: Reads, selected: Reads | None) -> bool:
    second = {WINDOW: COMPRESSED, TAILED: TAILED}.get(window.cache.format)
    formats = second is not None and (not selected or selected.cache.format == second)
    heads = q.shape[1] < 64 or q.shape[1] % 64 == 0
    return (
        formats
        and heads
        and (q.shape[2], q.dtype) == (512, torch.bfloat16)
        and cuda.is_hopper(q.device)
    )


def _attend_latent(
    q: Tensor,
    window: Reads,
    selected: Reads | None,
    sinks: Tensor,
    rotation: tuple[Tensor, Tensor, int] | None,
) -> Tensor:
    """Only `latent.cu` takes a rotation."""
    (rows, heads, width), hopper = q.shape, _fits_hopper(q, window, selected)
    at_once, keys, programs = (64, 64, PROGRAMS // 2) if hopper else (16, 32, PROGRAMS)
    first, second = (
        (r.cache.data, r.cache.scale, r.slots, r.slots.shape[1], r.used)
        if r
        else (None, None, None, 0, None)
        for r in (window, selected)
    )

    def attend(parts: int, out: Tensor, log_mass: Tensor | None) -> None:
        if hopper:
            arguments = (
                q,
                heads,
                *(rotation or (None, None, 0)),
                sinks,
                out,
                log_mass,
                *first[:4],
                *second,
            )
            kernel = cuda.kernel("latent", TAIL=window.cache.format == TAILED)
            return kernel((rows * cdiv(heads, 64), parts), 384, 211 << 10, *arguments)
        launch(
            _latent, (rows, cdiv(heads, at_once), parts), q, sinks, out, log_mass, *first[:4], window.cache.format,
            *second, (selected or window).cache.format, heads, width, at_once, keys, num_warps=8, num_stages=1,
        )  # fmt: skip

    tiles = sum(cdiv(reads.slots.shape[1], keys) for reads in (window, selected) if reads)
    return _in_parts(q, programs // (padded(rows) * cdiv(heads, at_once)), tiles, attend)


class TritonBackend(AttentionBackend):
    @staticmethod
    def obstacle(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> str | None:
        return None if device.type == "cuda" else "needs a CUDA device"

    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        return _attend_latent(q, window, selected, sinks, None)

    def rotated_latent(
        self,
        q: Tensor,
        position: Tensor,
        frequencies: Tensor,
        window: Reads,
        selected: Reads | None,
        sinks: Tensor,
    ) -> Tensor:
        if len(frequencies) <= 32 and _fits_hopper(q, window, selected):
            return _attend_latent(
                q, window, selected, sinks, (position, frequencies, len(frequencies))
            )
        return super().rotated_latent(q, position, frequencies, window, selected, sinks)

    def grouped(self, q: Tensor, context: Context, sinks: Tensor | None) -> Tensor:
        (rows, heads, width), (cache, pages, last, _, window) = q.shape, context
        kv_heads, group = cache.shape[2], heads // cache.shape[2]
        tile = (
            max(1, 64 // padded(group)) if rows > 512 else 1
        )  # so many rows are mostly a prefill's
        keys = 128 if window and tile == 1 and width * q.element_size() <= 128 else 64

        def attend(parts: int, out: Tensor, log_mass: Tensor | None) -> None:
            launch(
                _grouped, (cdiv(rows, tile), kv_heads, parts), q, q.stride(0), rows, sinks, out, log_mass, cache,
                pages.table, pages.table.shape[1], pages.request, last, window or 0, pages.size, kv_heads, group, width,
                tile, max(16 // tile, padded(group)), max(16, padded(width)), keys, num_stages=2,
            )  # fmt: skip

        room = 2 * PROGRAMS // (padded(rows) * kv_heads)
        return _in_parts(q, room, cdiv(window, keys) if window else MOST_PARTS, attend)
