"""Launches sparse_mla.cu: DeepSeek's attention over quantised entries, straight from the pool."""

import torch
from torch import Tensor

from minidsv4.kernels.cuda import runtime
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.attention import AttentionSplits, SparseKV
from minidsv4.kernels.ops.quantization import COMPRESSED_FORMAT, V4_KV_FORMAT, WINDOW_FORMAT
from minidsv4.kernels.sizes import cdiv

BLOCK_HEADS = 64
BLOCK_KEYS = 64
HEAD_DIM = 512

# For each format of the window that the kernel reads, the format of the selected entries.
SELECTED_FORMATS = {WINDOW_FORMAT: COMPRESSED_FORMAT, V4_KV_FORMAT: V4_KV_FORMAT}


def supports(q: Tensor, window: SparseKV, selected: SparseKV | None) -> bool:
    _, num_heads, head_dim = q.shape
    selected_format = SELECTED_FORMATS.get(window.cache.format)
    return (
        selected_format is not None
        and (selected is None or selected.cache.format == selected_format)
        and (num_heads < BLOCK_HEADS or num_heads % BLOCK_HEADS == 0)
        and head_dim == HEAD_DIM
        and q.dtype == torch.bfloat16
        and current_gpu().is_hopper
    )


def run(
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
        "sparse_mla",
        BLOCK_HEADS=BLOCK_HEADS,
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
    kernel.launch((num_rows * cdiv(num_heads, BLOCK_HEADS), num_splits), args)


def _kv_args(kv: SparseKV | None) -> tuple[Tensor | None, Tensor | None, Tensor | None, int]:
    """The kernel's (data, scales, slots, slots of a row)."""
    if kv is None:
        return None, None, None, 0
    return kv.cache.data, kv.cache.scale, kv.slots, kv.slots.shape[1]
