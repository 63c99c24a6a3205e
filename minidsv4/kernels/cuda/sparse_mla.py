"""Launches DeepSeek's attention over quantised entries, straight from the pool.

sparse_mla.cu takes 64 heads at a time, and sparse_mla_narrow.cu 8.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.attention import AttentionSplits, SparseKV
from minidsv4.kernels.ops.quantization import COMPRESSED_FORMAT, V4_KV_FORMAT, WINDOW_FORMAT
from minidsv4.kernels.sizes import cdiv

BLOCK_KEYS = 64
HEAD_DIM = 512

# For each format of the window that the kernels read, the format of the selected entries.
SELECTED_FORMATS = {WINDOW_FORMAT: COMPRESSED_FORMAT, V4_KV_FORMAT: V4_KV_FORMAT}


@dataclass(frozen=True)
class Variant:
    name: str
    block_heads: int
    ctas_per_sm: int


WIDE = Variant("sparse_mla", block_heads=64, ctas_per_sm=1)
NARROW = Variant("sparse_mla_narrow", block_heads=8, ctas_per_sm=2)

# For each count of heads, up to how many rows the narrow kernel is the faster one. It dequantises a
# row's entries anew for every 8 heads, so with many it wins only while SMs would be idle.
MAX_NARROW_ROWS = {8: math.inf, 16: math.inf, 32: 8, 64: 2}


def supports(q: Tensor, window: SparseKV, selected: SparseKV | None) -> bool:
    _, num_heads, head_dim = q.shape
    selected_format = SELECTED_FORMATS.get(window.cache.format)
    return (
        selected_format is not None
        and (selected is None or selected.cache.format == selected_format)
        and (num_heads < WIDE.block_heads or num_heads % WIDE.block_heads == 0)
        and head_dim == HEAD_DIM
        and q.dtype == torch.bfloat16
        and current_gpu().is_hopper
    )


def choose_variant(num_rows: int, num_heads: int) -> Variant:
    max_narrow_rows = MAX_NARROW_ROWS.get(num_heads, 0)
    if is_batch_invariant():  # the two round differently, so all steps take that of large ones
        return NARROW if max_narrow_rows == math.inf else WIDE
    return NARROW if num_rows <= max_narrow_rows else WIDE


def run(
    variant: Variant,
    q: Tensor,
    window: SparseKV,
    selected: SparseKV | None,
    attn_sink: Tensor,
    splits: AttentionSplits,
) -> None:
    """Fill the splits, from q (bfloat16 [rows, heads, HEAD_DIM]) and attn_sink (float32 [heads]).

    The tiles of BLOCK_KEYS entries are dealt out to the splits in turn. Split 0 takes the sink.
    """
    assert q.is_contiguous() and splits.out.is_contiguous()
    num_rows, num_heads, num_splits, _ = splits.out.shape
    kernel = runtime.load_kernel(
        variant.name,
        BLOCK_HEADS=variant.block_heads,
        BLOCK_KEYS=BLOCK_KEYS,
        HEAD_DIM=HEAD_DIM,
        V4_FORMAT=window.cache.format == V4_KV_FORMAT,
    )
    args = (
        q,
        num_heads,
        attn_sink,
        splits.out,
        splits.lse,
        *_kv_args(window),
        *_kv_args(selected),
        selected.lengths if selected else None,
    )
    num_queries = num_rows * cdiv(num_heads, variant.block_heads)
    if variant == NARROW:
        kernel.launch((num_queries, num_splits), args)
        return

    # The wide kernel is persistent, and loads q with TMA.
    q_map = runtime.tensor_map(
        q.data_ptr(),
        num_rows=num_rows * num_heads,
        row_bytes=HEAD_DIM * q.element_size(),
        box_rows=min(num_heads, variant.block_heads),
    )
    num_ctas = min(num_queries, current_gpu().num_sms)
    kernel.launch((num_ctas, num_splits), (q_map, num_rows, *args))


def _kv_args(kv: SparseKV | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, int]:
    """The kernel's (data, scales, slots, slots of a row)."""
    if kv is None:
        return None, None, None, 0
    assert kv.cache.scale.data_ptr() % 4 == 0  # the narrow kernel copies scales as words
    return kv.cache.data, kv.cache.scale, kv.slots, kv.slots.shape[1]
