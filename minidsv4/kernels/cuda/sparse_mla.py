"""Launches DeepSeek's attention over quantised entries, straight from the pool.

sparse_mla.cu takes 64 heads at a time, and sparse_mla_narrow.cu 8. sparse_mla_cluster.cu has the
arithmetic of the first, for steps of very few rows.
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
CLUSTER_SIZE = 8

# For each format of the window that the kernels read, the format of the selected entries.
SELECTED_FORMATS = {WINDOW_FORMAT: COMPRESSED_FORMAT, V4_KV_FORMAT: V4_KV_FORMAT}


@dataclass(frozen=True)
class Variant:
    name: str
    block_heads: int
    ctas_per_sm: int  # that splits should fill; 0 if it takes none


WIDE = Variant("sparse_mla", block_heads=64, ctas_per_sm=1)
NARROW = Variant("sparse_mla_narrow", block_heads=8, ctas_per_sm=2)
CLUSTER = Variant("sparse_mla_cluster", block_heads=16, ctas_per_sm=0)

# For each count of heads, up to how many rows the narrow kernel is the faster one. It dequantises a
# row's entries anew for every 8 heads, so with many it wins only while SMs would be idle.
MAX_NARROW_ROWS = {8: math.inf, 16: math.inf, 32: 8, 64: 2}
MAX_CLUSTERS = 32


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
    if is_batch_invariant() and max_narrow_rows < math.inf:
        num_blocks, spare_heads = divmod(num_heads, CLUSTER.block_heads)
        return CLUSTER if not spare_heads and num_rows * num_blocks <= MAX_CLUSTERS else WIDE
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
    query_args = (q, num_heads, attn_sink, splits.out)
    kv_args = (*_kv_args(window), *_kv_args(selected), selected.lengths if selected else None)
    num_queries = num_rows * cdiv(num_heads, variant.block_heads)
    if variant == CLUSTER:
        assert num_splits == 1
        kernel.launch((num_queries, CLUSTER_SIZE), (*query_args, *kv_args))
        return

    args = (*query_args, splits.lse, *kv_args)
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
    assert kv.cache.scale.data_ptr() % 4 == 0  # scales are read as words
    return kv.cache.data, kv.cache.scale, kv.slots, kv.slots.shape[1]
