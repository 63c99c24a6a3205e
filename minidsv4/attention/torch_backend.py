"""Attention in plain PyTorch: the definition, and the CPU path."""

import itertools

import torch
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Context, Reads
from minidsv4.kernels.paging import lookup
from minidsv4.kernels.vectors import read

TILE = 1 << 25  # elements of the largest temporary
KEYS_AT_ONCE = 1 << 20  # elements of a copy of keys and values that stays in a CPU's cache
LONGEST_RUN = 128


class TorchBackend(AttentionBackend):
    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        reads = [window, selected] if selected else [window]
        out = torch.empty_like(q)
        step = max(1, TILE // (q.shape[2] * sum(r.slots.shape[1] for r in reads)))
        for rows in (slice(start, start + step) for start in range(0, len(q), step)):
            entries = torch.cat([read(r.slots[rows], r.cache, torch.float32) for r in reads], 1)
            absent = torch.cat([r.slots[rows, None] < 0 for r in reads], 2)
            scores = (q[rows].float() @ entries.mT * q.shape[2] ** -0.5).masked_fill(
                absent, -torch.inf
            )
            scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2)
            out[rows] = scores.softmax(2)[..., :-1] @ entries
        return out

    def grouped(self, q: Tensor, context: Context, sinks: Tensor | None) -> Tensor:
        cache, pages, last, longest, window = context
        # Copying keys out of the pool is most of the work. So a run of rows of one request shares one copy, and runs
        # of equal length share that of their common prefix. A graph cannot ask which rows those are.
        capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
        runs = (
            [1] * len(q)
            if capturing
            else pages.request.unique_consecutive(return_counts=True)[1].tolist()
        )
        pieces = [
            min(LONGEST_RUN, run - start) for run in runs for start in range(0, run, LONGEST_RUN)
        ]
        offsets, out, end, window = (
            torch.arange(longest, device=q.device),
            torch.empty_like(q),
            0,
            window or longest,
        )
        for run, alike in itertools.groupby(pieces):
            rows = slice(end, end := end + run * len(list(alike)))
            ends = last[rows].view(-1, run, 1)
            positions = (ends[:, :1] + 1 - window).clamp(min=0) + offsets[: window + run - 1]
            visible = (positions <= ends) & (positions > ends - window)
            slots = lookup(positions[:, 0].where(visible.any(1), -1), pages[rows][::run])
            visible &= slots[:, None] >= 0
            common = (
                0
                if capturing
                else int(((slots == slots[0]) & visible.all(1)).all(0).cumprod(0).sum())
            )
            out[rows] = _attend(
                q[rows].unflatten(0, (-1, run)), cache, slots, visible, common, sinks
            )
        return out


def _attend(
    q: Tensor, cache: Tensor, slots: Tensor, visible: Tensor, common: int, sinks: Tensor | None
) -> Tensor:
    """q [runs, rows, heads, width] over `slots` [runs, positions], of which the first `common` are the same for all."""
    (runs, rows, _, width), kv_heads = q.shape, cache.shape[2]
    queries = (
        (q.float() * width**-0.5).unflatten(2, (kv_heads, -1)).permute(2, 0, 1, 3, 4).flatten(2, 3)
    )
    # An absent position reads one that is present and gets no weight: cheaper than zeroing the copy.
    own = slots.where(slots >= 0, slots.amax(1, keepdim=True)).clamp(min=0)[:, common:]
    absent = ~visible[..., common:].repeat_interleave(queries.shape[2] // rows, 1)
    out, step = (
        torch.empty_like(queries),
        max(1, KEYS_AT_ONCE // max(1, own.shape[1] * cache[0].numel())),
    )
    prefix = cache.index_select(0, slots[0, :common]).float()
    for part in (slice(start, start + step) for start in range(0, runs, step)):
        rest = cache.index_select(0, own[part].flatten()).unflatten(0, own[part].shape).float()
        for head in range(kv_heads):
            x = queries[head, part]
            scores = (
                x @ prefix[:, 0, head].T,
                (x @ rest[:, :, 0, head].mT).masked_fill_(absent[part], -torch.inf),
            )
            sink = (
                [] if sinks is None else [sinks.view(kv_heads, -1, 1)[head].repeat(len(x), rows, 1)]
            )
            weights = torch.cat([*scores, *sink], 2).softmax(2)[..., : slots.shape[1]]
            out[head, part] = (
                weights[..., :common] @ prefix[:, 1, head]
                + weights[..., common:] @ rest[:, :, 1, head]
            )
    out = out.unflatten(2, (rows, -1)).permute(1, 2, 0, 3, 4).reshape(runs * rows, -1, width)
    return out.masked_fill_(~visible.any(2).view(-1, 1, 1), 0)
