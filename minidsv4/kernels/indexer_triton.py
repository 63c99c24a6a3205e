# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.formats import Packed
from minidsv4.kernels.formats_triton import load_vectors
from minidsv4.kernels.indexer import Candidates
from minidsv4.kernels.launch_triton import PROGRAMS, begin, cdiv, dot, launch, padded
from minidsv4.kernels.paging import PageMap
from minidsv4.kernels.paging_triton import slots_of


def _blocks(among: Candidates | None) -> tuple[Tensor | None, int, int]:
    return (among.blocks, among.blocks.shape[1], among.size) if among else (None, 0, 0)


@triton.jit
def _entries(place, real, row, blocks, BLOCKS: tl.constexpr, SIZE: tl.constexpr):
    if blocks is not None:
        place = tl.load(blocks + row * BLOCKS + place // SIZE, real, 0) * SIZE + place % SIZE
    return place


@triton.jit(do_not_specialize=["rows", "columns"], do_not_specialize_on_alignment=["table"])
def _score(
    weights, query_data, query_scale, key_data, key_scale, table, columns, request, count, out, stride, rows,
    blocks, BLOCKS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Neighbouring rows of one request share the keys, whose unpacking would otherwise be most of the work."""
    first = begin() * ROWS
    row, head = first + tl.arange(0, ROWS), first * HEADS + tl.arange(0, ROWS * HEADS)
    u = load_vectors(
        query_data, query_scale, head, head < rows * HEADS, WIDTH, 0, WIDTH, FORMAT
    ).to(DTYPE)
    w = tl.load(weights + head, head < rows * HEADS, 0)
    owners, counts = (
        tl.load(request + row, row < rows, -1),
        tl.load(count + row, row < rows, 0).to(tl.int32),
    )
    while tl.max(owners) >= 0:
        owner = tl.max(owners)
        wanted = tl.where(owners == owner, counts, 0)
        end = tl.max(wanted)
        for start in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
            place = start + tl.arange(0, KEYS)
            entry = _entries(place, place < end, first, blocks, BLOCKS, SIZE)
            slot = slots_of(entry, place < end, table, columns, owner, PAGE, PAGE)
            keys = load_vectors(key_data, key_scale, slot, slot >= 0, WIDTH, 0, WIDTH, FORMAT).to(
                DTYPE
            )
            terms = tl.maximum(dot(keys, u.T), 0) * w[None, :]
            scores = tl.sum(terms.reshape(KEYS, ROWS, HEADS), 2)
            tl.store(
                out + row[None, :] * stride + place[:, None],
                scores,
                place[:, None] < wanted[None, :],
            )
        owners = tl.where(owners == owner, -1, owners)


def score(
    weights: Tensor, queries: Packed, keys: Packed, pages: PageMap, count: Tensor, among: Candidates | None,
    out: Tensor, runs: bool,
) -> None:  # fmt: skip
    (rows, heads), tile = (
        weights.shape,
        min(4, cdiv(128, weights.shape[1])) if runs and not among else 1,
    )
    # Rounded keys and queries are exact in bfloat16, which the interpreter cannot multiply.
    narrow = weights.is_cuda and keys.data.dtype != torch.float32
    grid = cdiv(rows, tile), max(1, min(cdiv(out.shape[1], 64), 4 * PROGRAMS // cdiv(rows, tile)))
    launch(
        _score, grid, weights, queries.data, queries.scale, keys.data, keys.scale, pages.table, pages.table.shape[1],
        pages.request, count, out, out.stride(0), rows, *_blocks(among), pages.size, heads, keys.width, keys.format,
        tl.bfloat16 if narrow else tl.float32, tile, 64,
    )  # fmt: skip


@triton.jit
def _block_scores(scores, stride, count, out, out_stride, SIZE: tl.constexpr, SPAN: tl.constexpr):
    row = begin()
    end, offset = tl.load(count + row).to(tl.int32), tl.arange(0, SPAN)[None, :]
    for start in range(tl.program_id(1) * 256, tl.cdiv(end, SIZE), tl.num_programs(1) * 256):
        block = start + tl.arange(0, 256)
        place = block[:, None] * SIZE + offset
        values = tl.load(
            scores + row * stride + place, (place < end) & (offset < SIZE), -float("inf")
        )
        best = tl.where(block == (end - 1) // SIZE, float("inf"), tl.max(values, 1))
        tl.store(out + row * out_stride + block, best, block * SIZE < end)


def block_scores(scores: Tensor, count: Tensor, size: int) -> Tensor:
    rows, out = len(scores), scores.new_empty(len(scores), cdiv(scores.shape[1], 16 * size) * 16)
    grid = rows, cdiv(PROGRAMS, rows)
    launch(
        _block_scores, grid, scores, scores.stride(0), count, out, out.stride(0), size, padded(size)
    )
    return out


@triton.jit
def _ranks(scores, shortlist, listed, start, end, SPAN: tl.constexpr):
    """Items start … of the row or of its shortlist: their places, and integers in their scores' order (0: none)."""
    item = start + tl.arange(0, SPAN)
    place = tl.load(shortlist + item, item < end, 0) if listed else item
    value = tl.load(scores + place, item < end, 0)
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))  # -0 ties with 0
    rank = (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)
    return place, tl.where(item < end, tl.maximum(rank, 1), 0).to(tl.uint32)


@triton.jit
def _count_from(bar, head, scores, shortlist, listed, end):
    """`head` holds the first ranks, which usually are all."""
    reach = (head >= bar).to(tl.int32)
    for start in range(head.shape[0], end, head.shape[0]):
        reach += (_ranks(scores, shortlist, listed, start, end, head.shape[0])[1] >= bar).to(
            tl.int32
        )
    return tl.sum(reach)


@triton.jit
def _bar(head, scores, shortlist, listed, end, MOST: tl.constexpr):
    """A rank that MOST items reach, and no more but for ties. Found bit by bit."""
    bar, bit, reach = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32), end
    while (bit > 0) & (reach > MOST):
        count = _count_from(bar | bit, head, scores, shortlist, listed, end)
        bar, reach, bit = (
            tl.where(count >= MOST, bar | bit, bar),
            tl.where(count >= MOST, count, reach),
            bit >> 1,
        )
    return tl.maximum(bar, 1).to(tl.uint32)


@triton.jit
def _best(
    scores, shortlist, stride, count, out,
    blocks, BLOCKS: tl.constexpr, SIZE: tl.constexpr, MOST: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row = begin()
    scores, shortlist, out = scores + row * stride, shortlist + row * stride, out + row * MOST
    end = tl.load(count + row).to(tl.int32)
    if end <= MOST:
        every = tl.arange(0, triton.next_power_of_2(MOST))
        entry = _entries(every, every < end, row, blocks, BLOCKS, SIZE)
        tl.store(out + every, tl.where(every < end, entry, -1), every < MOST)
        return
    listed = end > SPAN
    if listed:
        # Fold the row into SPAN maxima. Whatever is below the best MOST of those cannot win: list the rest.
        maxima = tl.zeros((SPAN,), tl.uint32)
        for start in tl.range(0, end, SPAN, loop_unroll_factor=2):
            maxima = tl.maximum(maxima, _ranks(scores, shortlist, False, start, end, SPAN)[1])
        least, length = _bar(maxima, scores, shortlist, False, tl.full((), SPAN, tl.int32), MOST), 0
        for start in range(0, end, SPAN):
            place, rank = _ranks(scores, shortlist, False, start, end, SPAN)
            stays = (rank >= least).to(tl.int32)
            tl.store(shortlist + length + tl.cumsum(stays) - 1, place, rank >= least)
            length += tl.sum(stays)
        end = length
        tl.debug_barrier()
    head = _ranks(scores, shortlist, listed, 0, end, SPAN)[1]
    bar = _bar(head, scores, shortlist, listed, end, MOST)
    room = tl.maximum(
        MOST - _count_from(tl.maximum(bar + 1, bar), head, scores, shortlist, listed, end), 0
    )
    taken = 0
    for start in range(0, end, SPAN):
        place, rank = _ranks(scores, shortlist, listed, start, end, SPAN)
        tied = (rank == bar).to(tl.int32)
        wins = (rank > bar) | ((rank == bar) & (tl.cumsum(tied) <= room))
        index = taken + tl.cumsum(wins.to(tl.int32)) - 1
        tl.store(
            out + index, _entries(place, wins, row, blocks, BLOCKS, SIZE), wins & (index < MOST)
        )
        taken, room = taken + tl.sum(wins.to(tl.int32)), room - tl.sum(tied)


def best(scores: Tensor, count: Tensor, among: Candidates | None, out: Tensor) -> None:
    most, shortlist = out.shape[1], torch.empty_like(scores, dtype=torch.int32)
    span = max(2 * padded(most), min(8 * padded(most), 4096))
    arguments = scores, shortlist, scores.stride(0), count, out
    launch(_best, (len(out),), *arguments, *_blocks(among), most, span, num_warps=8)
