"""Attention in plain PyTorch: the definition, and the CPU path."""

import itertools

import torch
from torch import Tensor

from minidsv4.attention.base import AttentionBackend
from minidsv4.kernels.ops.attention import AttentionSplits, PagedKV, SparseKV
from minidsv4.kernels.ops.kv_cache import gather_entries
from minidsv4.kernels.ops.paging import lookup_slots

MAX_TEMPORARY = 1 << 25  # elements of the entries that are gathered at once
KV_AT_ONCE = 1 << 20  # elements of a copy of keys and values that stays in a CPU's cache
MAX_TILE_ROWS = 128


class TorchBackend(AttentionBackend):
    def sparse_mla(
        self, q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
    ) -> AttentionSplits:
        num_rows, _, head_dim = q.shape
        sources = [window, selected] if selected else [window]
        num_keys = sum(kv.slots.shape[1] for kv in sources)
        rows_at_once = max(1, MAX_TEMPORARY // (num_keys * head_dim))
        out = torch.empty_like(q)
        for start in range(0, num_rows, rows_at_once):
            rows = slice(start, start + rows_at_once)
            gathered = [gather_entries(kv.slots[rows], kv.cache, torch.float32) for kv in sources]
            entries = torch.cat(gathered, 1)  # [rows, keys, head_dim]
            is_masked = torch.cat([kv.slots[rows, None] < 0 for kv in sources], 2)

            scores = q[rows].float() @ entries.mT * head_dim**-0.5
            scores = scores.masked_fill(is_masked, -torch.inf)
            sink_scores = attn_sink[:, None].expand(len(scores), -1, 1)
            probs = torch.cat([scores, sink_scores], 2).softmax(2)
            out[rows] = probs[..., :-1] @ entries
        return AttentionSplits(out[:, :, None])

    def grouped_query(self, q: Tensor, kv: PagedKV, attn_sink: Tensor | None) -> Tensor:
        # Copying keys out of the pool is most of the work. So a request's rows are cut into tiles
        # that share one copy, and neighbouring tiles of equal size are computed together.
        query_lens = kv.shape.query_lens or [1] * len(q)
        tile_sizes = [
            min(MAX_TILE_ROWS, query_len - start)
            for query_len in query_lens
            for start in range(0, query_len, MAX_TILE_ROWS)
        ]
        out = torch.empty_like(q)
        start = 0
        for tile_size, tiles in itertools.groupby(tile_sizes):
            rows = slice(start, start + tile_size * len(list(tiles)))
            slots, is_visible = _keys_of_tiles(kv, rows, tile_size)
            tiled_q = q[rows].unflatten(0, (-1, tile_size))
            out[rows] = _attend_tiles(tiled_q, kv.cache, slots, is_visible, attn_sink).flatten(0, 1)
            start = rows.stop
        return out


def _keys_of_tiles(kv: PagedKV, rows: slice, tile_size: int) -> tuple[Tensor, Tensor]:
    """The slots that tiles read, [tiles, keys], and which each row sees, [tiles, rows, keys]."""
    window = kv.window or kv.shape.max_seq_len
    num_keys = min(window + tile_size - 1, kv.shape.max_seq_len)
    query_positions = kv.positions[rows].view(-1, tile_size, 1)
    first_key = (query_positions[:, :1] + 1 - window).clamp(min=0)
    key_positions = first_key + torch.arange(num_keys, device=first_key.device)

    is_visible = (key_positions <= query_positions) & (key_positions > query_positions - window)
    wanted = key_positions[:, 0].where(is_visible.any(1), -1)
    slots = lookup_slots(wanted, kv.page_table[rows][::tile_size])
    return slots, is_visible & (slots[:, None] >= 0)


def _common_prefix_length(slots: Tensor, is_visible: Tensor) -> int:
    """How many first keys all rows share. Only on a CPU can that be asked without waiting."""
    if not slots.is_cpu:
        return 0
    is_common = ((slots == slots[0]) & is_visible.all(1)).all(0)
    return int(is_common.cumprod(0).sum())


def _attend_tiles(
    q: Tensor, cache: Tensor, slots: Tensor, is_visible: Tensor, attn_sink: Tensor | None
) -> Tensor:
    """q and the result are [tiles, rows, heads, head_dim].

    A cached prefix that all tiles share is copied once, as in cascade attention.
    """
    num_tiles, tile_size, num_heads, head_dim = q.shape
    num_kv_heads = cache.shape[2]
    group_size = num_heads // num_kv_heads
    num_keys = slots.shape[1]
    # [kv heads, tiles, rows · group size, head_dim]
    scaled_q = q.float() * head_dim**-0.5
    queries = scaled_q.unflatten(2, (num_kv_heads, -1)).permute(2, 0, 1, 3, 4).flatten(2, 3)

    prefix_length = _common_prefix_length(slots, is_visible)
    prefix = cache.index_select(0, slots[0, :prefix_length]).float()
    # A masked key reads one that is there and gets no weight, which is cheaper than zeroing a copy.
    real_slots = slots.where(slots >= 0, slots.amax(1, keepdim=True)).clamp(min=0)
    suffix_slots = real_slots[:, prefix_length:]
    is_masked = ~is_visible[..., prefix_length:].repeat_interleave(group_size, 1)

    out = torch.empty_like(queries)
    tiles_at_once = max(1, KV_AT_ONCE // max(1, suffix_slots.shape[1] * cache[0].numel()))
    for start in range(0, num_tiles, tiles_at_once):
        tiles = slice(start, start + tiles_at_once)
        suffix = cache.index_select(0, suffix_slots[tiles].flatten())
        suffix = suffix.unflatten(0, suffix_slots[tiles].shape).float()
        for kv_head in range(num_kv_heads):
            prefix_keys, prefix_values = prefix[:, :, kv_head].unbind(1)
            suffix_keys, suffix_values = suffix[:, :, :, kv_head].unbind(2)
            head_q = queries[kv_head, tiles]
            suffix_scores = (head_q @ suffix_keys.mT).masked_fill_(is_masked[tiles], -torch.inf)
            scores = [head_q @ prefix_keys.T, suffix_scores]
            if attn_sink is not None:
                group_sinks = attn_sink.view(num_kv_heads, group_size, 1)[kv_head]
                scores.append(group_sinks.repeat(len(head_q), tile_size, 1))
            probs = torch.cat(scores, 2).softmax(2)
            from_prefix = probs[..., :prefix_length] @ prefix_values
            out[kv_head, tiles] = from_prefix + probs[..., prefix_length:num_keys] @ suffix_values

    out = out.unflatten(2, (tile_size, group_size)).permute(1, 2, 0, 3, 4).flatten(2, 3)
    return out.masked_fill_(~is_visible.any(2)[..., None, None], 0)
