"""Attention in FlashInfer.

Its plans are made on the host, and a graph cannot change them. So each row is a request of its own, rows go through
in batches of a few fixed sizes that are planned once, and only what the kernels read on the device is rewritten.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from minidsv4.attention.base import AttentionBackend, Context, Reads
from minidsv4.errors import StartupError
from minidsv4.kernels.paging import lookup
from minidsv4.kernels.vectors import read

BATCH = 256  # bounds the staging buffer
LATENT, EXTRA = 512, 64  # the channels of the MLA kernel's entries: key and value, and key only
BF16 = torch.bfloat16


@functools.cache
def _workspace() -> Tensor:
    return torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")


def _counting(end: int) -> Tensor:
    return torch.arange(end, dtype=torch.int32, device="cuda")


@functools.cache
def _latent_plan(rows: int, keys: int, heads: int, width: int) -> Any:
    """Row r reads the entries r·keys … of a staging buffer."""
    if width > LATENT:
        raise StartupError(
            f"the flashinfer attention backend takes heads of up to {LATENT} channels, not {width}"
        )
    plan, starts = BatchMLAPagedAttentionWrapper(_workspace()), _counting(rows + 1)
    layout = starts, starts * keys, _counting(rows * keys), torch.full_like(starts[1:], keys)
    plan.plan(*layout, heads, LATENT, EXTRA, 1, False, width**-0.5, BF16, BF16)
    return plan


@functools.cache
def _grouped_plan(
    rows: int, longest: int, heads: int, kv_heads: int, width: int
) -> tuple[Any, Tensor, Tensor]:
    """Row r reads `slots[starts[r] : starts[r + 1]]`. Unsplit, the kernel takes its lengths from there."""
    if width not in (64, 128, 256):
        raise StartupError(
            f"the flashinfer attention backend takes heads of 64, 128 or 256 channels, not {width}"
        )
    plan = BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
    starts, slots = _counting(rows + 1), _counting(rows * longest + 1)
    layout = _counting(rows + 1), starts, slots, torch.ones_like(starts[1:])
    plan.plan(*layout, heads, kv_heads, width, 1, q_data_type=BF16, disable_split_kv=True)
    return plan, starts, slots


def _in_batches(q: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """`attend` takes the indices of a batch's rows. The last row fills a batch up to a power of two."""
    out = q.new_empty(q.shape)
    for start in range(0, len(q), BATCH):
        count = min(BATCH, len(q) - start)
        rows = torch.arange(start, start + (1 << (count - 1).bit_length()), device=q.device).clamp_(
            max=len(q) - 1
        )
        out[start : start + count] = attend(rows)[:count]
    return out


class FlashInferBackend(AttentionBackend):
    @staticmethod
    def obstacle(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> str | None:
        if device.type != "cuda":
            return "needs a CUDA device"
        return None if dtype == cache_dtype == BF16 else "computes in bfloat16 only, not in float32"

    def latent(self, q: Tensor, window: Reads, selected: Reads | None, sinks: Tensor) -> Tensor:
        (_, heads, width), reads = q.shape, [window, selected] if selected else [window]

        def widened(x: Tensor) -> Tensor:
            return F.pad(x, (0, LATENT - width)) if width < LATENT else x

        def attend(rows: Tensor) -> Tensor:
            entries = widened(torch.cat([read(r.slots[rows], r.cache, BF16) for r in reads], 1))
            # The kernel has no mask. An absent entry is zero, and its key-only channels sink its score.
            absent = torch.cat([r.slots[rows] < 0 for r in reads], 1)
            penalty = (absent.to(BF16) * -(2.0**12)).view(-1, 1, 1).repeat(1, 1, EXTRA)
            queries = widened(q[rows]), q.new_ones(len(rows), heads, EXTRA)
            plan = _latent_plan(len(rows), absent.shape[1], heads, width)
            out, log_mass = plan.run(
                *queries,
                entries.view(-1, 1, LATENT),
                penalty,
                return_lse=True,
                return_lse_base_on_e=True,
            )
            return out[..., :width] * (log_mass - sinks).sigmoid()[..., None]

        return _in_batches(q, attend)

    def grouped(self, q: Tensor, context: Context, sinks: Tensor | None) -> Tensor:
        cache, pages, last, longest, window = context
        most = window or pages.table.shape[1] * pages.size
        back = torch.arange(min(most, longest), device=q.device)

        def attend(rows: Tensor) -> Tensor:
            plan, starts, slots = _grouped_plan(len(rows), most, q.shape[1], *cache.shape[2:])
            wanted = lookup(last[rows, None] - back, pages[rows])
            ends = (wanted >= 0).flatten().cumsum(0).view(wanted.shape)
            slots[torch.where(wanted >= 0, ends - 1, -1)] = wanted
            starts[1:] = ends[:, -1]
            out, log2_mass = plan.run(q[rows], cache[:, :, None], return_lse=True)
            if sinks is not None:
                out = out * (log2_mass * math.log(2) - sinks).sigmoid()[..., None]
            return out.masked_fill_(starts.diff()[:, None, None] == 0, 0)

        return _in_batches(q, attend)
