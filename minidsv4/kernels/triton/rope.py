# mypy: allow-untyped-defs, allow-incomplete-defs
"""Rotary position embedding. Cosines and sines are computed, so there is no table to read."""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.norm import rmsnorm_tile

MAX_DECODE_ROWS = 64
MAX_WHOLE_HEADS = 8  # in a program that holds all channels of its heads


@triton.jit
def load_inv_freq(inv_freq_ptr, NUM_PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    """A frequency for each pair of a whole vector. It is 0 for those that are not rotated."""
    pairs = tl.arange(0, WIDTH // 2) - (WIDTH // 2 - NUM_PAIRS)
    return tl.load(inv_freq_ptr + pairs, pairs >= 0, 0)


@triton.jit
def rotate_pairs(x, cos, sin):
    """x is float32 [vectors, 2 · pairs], and the others are [pairs]."""
    cos = cos[None, :]
    sin = sin[None, :]
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    # Left to itself, the compiler may fuse either product, and need not choose alike for each tile.
    return tl.interleave(tl.fma(even, cos, odd * -sin), tl.fma(even, sin, odd * cos))


@triton.jit
def rope_tile(x, position, inv_freq):
    """Rotate x, float32 [heads, 2 · pairs], whose heads share one position."""
    angles = position.to(tl.float32) * inv_freq
    return rotate_pairs(x, tl.cos(angles), tl.sin(angles))


@triton.jit
def rope_kernel(
    x_ptr,
    stride_row,
    stride_head,
    num_heads,
    positions_ptr,
    inv_freq_ptr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows, head tiles). A program owns the rotated channels of BLOCK_H heads of one row.

    The heads of a row share their angles, and no other channel is read.
    """
    pairs = tl.arange(0, BLOCK_D // 2)
    inv_freq = tl.load(inv_freq_ptr + pairs, pairs < ROPE_DIM // 2, 0)
    if INVERSE:
        inv_freq = -inv_freq
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    x_ptrs = x_ptr + row * stride_row + offs_h * stride_head + (HEAD_DIM - ROPE_DIM) + offs_d
    mask = (offs_h < num_heads) & (offs_d < ROPE_DIM)
    x = tl.load(x_ptrs, mask, 0)
    position = tl.load(positions_ptr + row)
    tl.store(x_ptrs, rope_tile(x.to(tl.float32), position, inv_freq), mask)


def apply_rope(x: Tensor, positions: Tensor, inv_freq: Tensor, inverse: bool = False) -> Tensor:
    num_rows, num_heads, head_dim = x.shape
    rope_dim = 2 * inv_freq.shape[0]
    # A decode step waits for the slow cosines and sines, so each thread gets one pair. With more
    # rows, each thread uses them for several heads.
    is_decode = num_rows <= MAX_DECODE_ROWS
    block_h = 8 if is_decode else min(64, next_power_of_2(num_heads))
    launch(
        rope_kernel,
        (num_rows, cdiv(num_heads, block_h)),
        x_ptr=x,
        stride_row=x.stride(0),
        stride_head=x.stride(1),
        num_heads=num_heads,
        positions_ptr=positions,
        inv_freq_ptr=inv_freq,
        HEAD_DIM=head_dim,
        ROPE_DIM=rope_dim,
        INVERSE=inverse,
        BLOCK_H=block_h,
        BLOCK_D=next_power_of_2(rope_dim),
        num_warps=8 if is_decode else 4,
    )
    return x


@triton.jit
def rmsnorm_rope_kernel(
    x_ptr,
    stride_x,
    weight_ptr,
    eps,
    positions_ptr,
    inv_freq_ptr,
    out_ptr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    """Grid (rows, head tiles). A program owns BLOCK_H heads of a row: whole, as the norm needs."""
    offs_d = tl.arange(0, HEAD_DIM)[None, :]
    inv_freq = load_inv_freq(inv_freq_ptr, NUM_PAIRS, HEAD_DIM)
    weight = tl.load(weight_ptr + offs_d)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    mask = offs_h < NUM_HEADS
    position = tl.load(positions_ptr + row)
    x = tl.load(x_ptr + row * stride_x + offs_h * HEAD_DIM + offs_d, mask, 0).to(tl.float32)
    x = rmsnorm_tile(x, weight, eps, HEAD_DIM)
    x = rope_tile(x, position, inv_freq)
    tl.store(out_ptr + (row * NUM_HEADS + offs_h) * HEAD_DIM + offs_d, x, mask)


def rmsnorm_rope(x: Tensor, norm: RMSNorm, positions: Tensor, inv_freq: Tensor) -> Tensor:
    num_rows, num_heads, head_dim = x.shape
    block_h = min(next_power_of_2(num_heads), MAX_WHOLE_HEADS)
    out = x.new_empty(x.shape)
    launch(
        rmsnorm_rope_kernel,
        (num_rows, cdiv(num_heads, block_h)),
        x_ptr=x,
        stride_x=x.stride(0),
        weight_ptr=norm.weight,
        eps=norm.eps,
        positions_ptr=positions,
        inv_freq_ptr=inv_freq,
        out_ptr=out,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_PAIRS=inv_freq.shape[0],
        BLOCK_H=block_h,
    )
    return out
