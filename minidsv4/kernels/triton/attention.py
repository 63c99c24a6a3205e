# mypy: allow-untyped-defs, allow-incomplete-defs
"""Split-KV: with few rows, several programs share each row's keys, and their results are merged."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.attention import AttentionSplits
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.rope import apply_rope, rotate_pairs

MAX_SPLITS = 16  # the merge holds all splits of a head in registers


def empty_splits(q: Tensor, splits_to_fill_gpu: int, num_key_tiles: int) -> AttentionSplits:
    """Room for as many splits as fill the GPU, as long as each gets a tile of keys."""
    num_rows, num_heads, head_dim = q.shape
    max_splits = max(1, min(splits_to_fill_gpu, MAX_SPLITS))
    num_splits = min(max_splits, num_key_tiles)
    out = q.new_empty(num_rows, num_heads, num_splits, head_dim)
    if num_splits == 1:
        return AttentionSplits(out)
    lse = q.new_empty(num_rows, num_heads, num_splits, dtype=torch.float32)
    return AttentionSplits(out, lse, max_splits)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits_kernel(
    splits_ptr,
    lse_ptr,
    num_splits,
    positions_ptr,  # given, with the next, to rotate the result back
    inv_freq_ptr,
    out_ptr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows · heads). A program owns all splits of one head.

    A decode step waits for this kernel in every layer, so no load depends on another.
    """
    if inv_freq_ptr is not None:
        offs_pair = tl.arange(0, triton.next_power_of_2(NUM_PAIRS))
        inv_freq = tl.load(inv_freq_ptr + offs_pair, offs_pair < NUM_PAIRS, 0)
    pdl_wait()
    row_and_head = tl.program_id(0).to(tl.int64)
    if inv_freq_ptr is not None:
        position = tl.load(positions_ptr + tl.program_id(0) // NUM_HEADS)
    offs_split = tl.arange(0, BLOCK_SPLITS)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    split_indices = row_and_head * num_splits + offs_split
    mask = (offs_split[:, None] < num_splits) & (offs_d < HEAD_DIM)
    splits = tl.load(splits_ptr + split_indices[:, None] * HEAD_DIM + offs_d, mask, 0)
    lse = tl.load(lse_ptr + split_indices, offs_split < num_splits, -float("inf"))

    weights = tl.exp(lse - tl.max(lse))
    out = tl.sum(splits * weights[:, None], 0, keep_dims=True) / tl.sum(weights)
    if inv_freq_ptr is not None:
        # Cosines and sines are slow, so make only the rotated pairs', and then put them in place.
        angles = -position.to(tl.float32) * inv_freq
        pairs = tl.arange(0, BLOCK_D // 2) - (HEAD_DIM // 2 - NUM_PAIRS)
        is_rotated = (pairs >= 0) & (pairs < NUM_PAIRS)
        pairs = tl.where(is_rotated, pairs, 0)
        cos = tl.where(is_rotated, tl.gather(tl.cos(angles), pairs, 0), 1.0)
        sin = tl.where(is_rotated, tl.gather(tl.sin(angles), pairs, 0), 0.0)
        out = rotate_pairs(out, cos, sin)
    tl.store(out_ptr + row_and_head * HEAD_DIM + offs_d, out, offs_d < HEAD_DIM)


def _merge(splits: AttentionSplits, positions: Tensor | None, inv_freq: Tensor | None) -> Tensor:
    num_rows, num_heads, num_splits, head_dim = splits.out.shape
    out = splits.out.new_empty(num_rows, num_heads, head_dim)
    launch(
        merge_splits_kernel,
        (num_rows * num_heads,),
        splits_ptr=splits.out,
        lse_ptr=splits.lse,
        num_splits=num_splits,
        positions_ptr=positions,
        inv_freq_ptr=inv_freq,
        out_ptr=out,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_PAIRS=0 if inv_freq is None else inv_freq.shape[0],
        BLOCK_SPLITS=next_power_of_2(splits.max_splits or num_splits),
        BLOCK_D=next_power_of_2(head_dim),
        num_warps=2,
    )
    return out


def merge_splits(splits: AttentionSplits) -> Tensor:
    if splits.lse is None:
        return splits.out[:, :, 0]
    return _merge(splits, positions=None, inv_freq=None)


def merge_and_inverse_rope(splits: AttentionSplits, positions: Tensor, inv_freq: Tensor) -> Tensor:
    if splits.lse is None:
        return apply_rope(splits.out[:, :, 0], positions, inv_freq, inverse=True)
    return _merge(splits, positions, inv_freq)
