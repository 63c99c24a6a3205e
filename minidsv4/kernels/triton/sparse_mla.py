# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sparse MLA: each row attends to lists of slots, whose entries are dequantised as they are read.

DeepSeek's head shape on Hopper goes to CUDA, because Triton cannot keep the tensor cores busy.

In each kernel a row's sums follow its own lists, and a tile without slots changes nothing. So for
batch invariance it is enough that every step takes the same kernel, without splits.
"""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.cuda import sparse_mla as cuda_mla
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.attention import AttentionSplits, SparseKV
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.attention import empty_splits
from minidsv4.kernels.triton.launch import PROGRAMS_TO_FILL_GPU, launch, pdl_wait
from minidsv4.kernels.triton.online_softmax import attend_tile, initial_row_sum, load_sink
from minidsv4.kernels.triton.quantization import load_dequantized

# Small tiles, since an accumulator and a dequantised entry each have all of head_dim in float32.
BLOCK_HEADS = 16
BLOCK_KEYS = 32


@triton.jit
def _attend_slots(
    q,
    data_ptr,
    scale_ptr,
    slots_ptr,
    num_slots,
    first_tile,
    row_max,
    row_sum,
    acc,
    FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Take in this split's tiles of one list of slots."""
    HEAD_DIM: tl.constexpr = q.shape[1]
    num_splits = tl.num_programs(2)
    for start in range(first_tile * BLOCK_N, num_slots, num_splits * BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        slots = tl.load(slots_ptr + offs_n, offs_n < num_slots, -1)
        kv = load_dequantized(data_ptr, scale_ptr, slots, slots >= 0, HEAD_DIM, 0, HEAD_DIM, FORMAT)
        kv = kv.to(q.dtype)
        row_max, row_sum, acc = attend_tile(
            q, kv, kv, slots[None, :] >= 0, HEAD_DIM**-0.5, row_max, row_sum, acc
        )
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["max_selected"])
def sparse_mla_kernel(
    q_ptr,
    attn_sink_ptr,
    out_ptr,
    lse_ptr,
    window_data_ptr,
    window_scale_ptr,
    window_slots_ptr,
    WINDOW_SIZE: tl.constexpr,
    WINDOW_FORMAT: tl.constexpr,
    selected_data_ptr,
    selected_scale_ptr,
    selected_slots_ptr,
    max_selected,
    selected_lengths_ptr,
    SELECTED_FORMAT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Grid (rows, head tiles, splits). A program owns BLOCK_H heads of one row.

    Rows have different slots but heads share them, so the heads are the rows of the tile product.
    The splits take the tiles of BLOCK_N keys in turn. The first also takes the attention sink.
    """
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    offs_d = tl.arange(0, HEAD_DIM)[None, :]
    q_ptrs = q_ptr + (row * NUM_HEADS + offs_h[:, None]) * HEAD_DIM + offs_d
    q = tl.load(q_ptrs, offs_h[:, None] < NUM_HEADS, 0)

    row_max = load_sink(attn_sink_ptr, offs_h, (offs_h < NUM_HEADS) & (split == 0))
    row_sum = initial_row_sum(row_max)
    acc = tl.zeros((BLOCK_H, HEAD_DIM), tl.float32)
    row_max, row_sum, acc = _attend_slots(
        q,
        window_data_ptr,
        window_scale_ptr,
        window_slots_ptr + row * WINDOW_SIZE,
        WINDOW_SIZE,
        split,
        row_max,
        row_sum,
        acc,
        WINDOW_FORMAT,
        BLOCK_N,
    )
    if selected_slots_ptr is not None:
        # The turns go on where the window's tiles ended, so that the splits get even shares.
        first_tile = (split + num_splits - tl.cdiv(WINDOW_SIZE, BLOCK_N) % num_splits) % num_splits
        num_selected = max_selected
        if selected_lengths_ptr is not None:
            length = tl.load(selected_lengths_ptr + row).to(tl.int32)
            num_selected = tl.minimum(max_selected, length)
        row_max, row_sum, acc = _attend_slots(
            q,
            selected_data_ptr,
            selected_scale_ptr,
            selected_slots_ptr + row * max_selected,
            num_selected,
            first_tile,
            row_max,
            row_sum,
            acc,
            SELECTED_FORMAT,
            BLOCK_N,
        )

    split_indices = (row * NUM_HEADS + offs_h) * num_splits + split
    out_ptrs = out_ptr + split_indices[:, None] * HEAD_DIM + offs_d
    tl.store(out_ptrs, acc / row_sum[:, None], offs_h[:, None] < NUM_HEADS)
    if lse_ptr is not None:
        tl.store(lse_ptr + split_indices, row_max + tl.log(row_sum), offs_h < NUM_HEADS)


def _plan_splits(
    q: Tensor,
    window: SparseKV,
    selected: SparseKV | None,
    block_heads: int,
    block_keys: int,
    num_programs: int,
) -> AttentionSplits:
    if is_batch_invariant():
        return AttentionSplits(q.new_empty(q.shape)[:, :, None])
    num_rows, num_heads, _ = q.shape
    num_key_tiles = cdiv(window.slots.shape[1], block_keys)
    if selected:
        num_key_tiles += cdiv(selected.slots.shape[1], block_keys)
    programs_per_split = next_power_of_2(num_rows) * cdiv(num_heads, block_heads)
    return empty_splits(q, num_programs // programs_per_split, num_key_tiles)


def sparse_mla(
    q: Tensor, window: SparseKV, selected: SparseKV | None, attn_sink: Tensor
) -> AttentionSplits:
    num_rows, num_heads, head_dim = q.shape
    if cuda_mla.supports(q, window, selected):
        variant = cuda_mla.choose_variant(num_rows, num_heads)
        num_ctas = variant.ctas_per_sm * current_gpu().num_sms
        splits = _plan_splits(
            q, window, selected, variant.block_heads, cuda_mla.BLOCK_KEYS, num_ctas
        )
        cuda_mla.run(variant, q, window, selected, attn_sink, splits)
        return splits

    splits = _plan_splits(q, window, selected, BLOCK_HEADS, BLOCK_KEYS, PROGRAMS_TO_FILL_GPU)
    num_splits = splits.out.shape[2]
    launch(
        sparse_mla_kernel,
        (num_rows, cdiv(num_heads, BLOCK_HEADS), num_splits),
        q_ptr=q,
        attn_sink_ptr=attn_sink,
        out_ptr=splits.out,
        lse_ptr=splits.lse,
        window_data_ptr=window.cache.data,
        window_scale_ptr=window.cache.scale,
        window_slots_ptr=window.slots,
        WINDOW_SIZE=window.slots.shape[1],
        WINDOW_FORMAT=window.cache.format,
        selected_data_ptr=selected.cache.data if selected else None,
        selected_scale_ptr=selected.cache.scale if selected else None,
        selected_slots_ptr=selected.slots if selected else None,
        max_selected=selected.slots.shape[1] if selected else 0,
        selected_lengths_ptr=selected.lengths if selected else None,
        SELECTED_FORMAT=selected.cache.format if selected else None,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_H=BLOCK_HEADS,
        BLOCK_N=BLOCK_KEYS,
        num_warps=8,
        num_stages=1,
    )
    return splits
