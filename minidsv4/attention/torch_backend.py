"""Attention in plain PyTorch: the definition, and the CPU path."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Reads
from minidsv4.kernels.paging import PageMap, lookup
from minidsv4.kernels.vectors import read

TILE = 1 << 25  # elements of the largest temporary
KEYS_AT_ONCE = 1 << 20  # elements of a copy of keys and values that stays in a CPU's cache


class TorchBackend(AttentionBackend):
    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        reads = [window, selected] if selected else [window]
        out = torch.empty_like(q)
        step = max(1, TILE // (q.shape[2] * sum(slots.shape[1] for _, slots in reads)))
        for rows in (slice(start, start + step) for start in range(0, len(q), step)):
            entries = torch.cat([read(slots[rows], cache, torch.float32) for cache, slots in reads], 1)
            absent = torch.cat([slots[rows, None] < 0 for _, slots in reads], 2)
            scores = (q[rows].float() @ entries.mT * q.shape[2] ** -0.5).masked_fill(absent, -torch.inf)
            scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2)
            out[rows] = scores.softmax(2)[..., :-1] @ entries
        return out

    def grouped(self, q: Tensor, cache: Tensor, pages: PageMap, last: Tensor, longest: int) -> Tensor:
        # The rows of one request share one copy of its keys. A graph cannot ask which rows those are.
        capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
        runs = [1] * len(q) if capturing else pages.request.unique_consecutive(return_counts=True)[1].tolist()
        out, start = torch.empty_like(q), 0
        for run, alike in itertools.groupby(runs):
            end = start + run * len(list(alike))
            step = run * max(1, KEYS_AT_ONCE // (longest * cache[0].numel()))
            for rows in (slice(first, min(first + step, end)) for first in range(start, end, step)):
                out[rows] = _attend_runs(q[rows], cache, pages[rows][::run], last[rows].view(-1, run), longest)
            start = end
        return out


def _attend_runs(q: Tensor, cache: Tensor, pages: PageMap, last: Tensor, longest: int) -> Tensor:
    (requests, run), (_, _, kv_heads, width) = last.shape, cache.shape
    positions = torch.arange(longest, device=q.device)
    slots = lookup(positions.where(positions <= last.amax(1, keepdim=True), -1), pages)
    # An absent position reads one that is present, and is masked: cheaper than zeroing the copy.
    entries = cache.index_select(0, slots.where(slots >= 0, slots.amax(1, keepdim=True)).clamp(min=0).flatten())
    keys, values = entries.to(q.dtype).view(requests, longest, 2, kv_heads, width).permute(2, 0, 3, 1, 4)
    visible, group = (positions <= last[..., None]) & (slots[:, None] >= 0), q.shape[1] // kv_heads
    queries = q.reshape(requests, run, kv_heads, group, width).transpose(1, 2).flatten(2, 3)
    out = F.scaled_dot_product_attention(queries, keys, values, visible.repeat_interleave(group, 1)[:, None])
    out = out.unflatten(2, (run, group)).transpose(1, 2).reshape(q.shape)
    return out.masked_fill_(~visible.any(2).view(-1, 1, 1), 0)
