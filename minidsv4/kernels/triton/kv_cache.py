# mypy: allow-untyped-defs, allow-incomplete-defs
"""The way into and out of a cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.sizes import cdiv, next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.norm import rmsnorm_kernel, rmsnorm_tile
from minidsv4.kernels.triton.quantization import load_dequantized, store_quantized
from minidsv4.kernels.triton.rope import MAX_WHOLE_HEADS, load_inv_freq, rope_tile


@triton.jit
def _hadamard(x, LOG2_WIDTH: tl.constexpr):
    """The fast Walsh-Hadamard transform of x [vectors, width]."""
    NUM_VECTORS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    for _ in tl.static_range(LOG2_WIDTH):
        even, odd = x.reshape(NUM_VECTORS, WIDTH // 2, 2).split()
        x = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(NUM_VECTORS, WIDTH)
    return x * WIDTH**-0.5


@triton.jit
def norm_rope_quantize_kernel(
    x_ptr,
    stride_x,
    norm_weight_ptr,
    eps,
    positions_ptr,
    inv_freq_ptr,
    data_ptr,
    scale_ptr,
    slots_ptr,  # if None, row i goes to slot i
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LOG2_HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    """Grid (rows, head tiles). A program owns BLOCK_H whole heads of one row.

    So they stay in float32 registers from the norm to the rounding, and are rounded only once.
    """
    offs_d = tl.arange(0, HEAD_DIM)[None, :]
    inv_freq = load_inv_freq(inv_freq_ptr, NUM_PAIRS, HEAD_DIM)
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_d)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    slot = row if slots_ptr is None else tl.load(slots_ptr + row).to(tl.int64)
    position = tl.load(positions_ptr + row)
    x_ptrs = x_ptr + row * stride_x + offs_h[:, None] * HEAD_DIM + offs_d
    x = tl.load(x_ptrs, offs_h[:, None] < NUM_HEADS, 0).to(tl.float32)

    if norm_weight_ptr is not None:
        x = rmsnorm_tile(x, norm_weight, eps, HEAD_DIM)
    x = rope_tile(x, position, inv_freq)
    if FORMAT.hadamard:
        x = _hadamard(x, LOG2_HEAD_DIM)
    store_quantized(x, data_ptr, scale_ptr, slot * NUM_HEADS + offs_h, offs_h < NUM_HEADS, FORMAT)


def _norm_rope_quantize(
    x: Tensor,
    num_heads: int,
    norm: RMSNorm | None,
    positions: Tensor,
    inv_freq: Tensor,
    out: QuantizedTensor,
    slots: Tensor | None,
) -> None:
    head_dim = x.shape[-1]
    block_h = min(next_power_of_2(num_heads), MAX_WHOLE_HEADS)
    launch(
        norm_rope_quantize_kernel,
        (x.shape[0], cdiv(num_heads, block_h)),
        x_ptr=x,
        stride_x=x.stride(0),
        norm_weight_ptr=norm.weight if norm else None,
        eps=norm.eps if norm else 0.0,
        positions_ptr=positions,
        inv_freq_ptr=inv_freq,
        data_ptr=out.data,
        scale_ptr=out.scale,
        slots_ptr=slots,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        LOG2_HEAD_DIM=head_dim.bit_length() - 1,
        NUM_PAIRS=inv_freq.shape[0],
        FORMAT=out.format,
        BLOCK_H=block_h,
    )


def rope_and_quantize(
    x: Tensor, positions: Tensor, inv_freq: Tensor, like: QuantizedTensor
) -> QuantizedTensor:
    out = QuantizedTensor.empty(x.shape, like.format, like.data.dtype, x.device)
    _norm_rope_quantize(
        x, x.shape[1], norm=None, positions=positions, inv_freq=inv_freq, out=out, slots=None
    )
    return out


def write_entries(
    x: Tensor,
    norm: RMSNorm | None,
    positions: Tensor,
    inv_freq: Tensor,
    cache: QuantizedTensor,
    slots: Tensor,
) -> None:
    _norm_rope_quantize(
        x, num_heads=1, norm=norm, positions=positions, inv_freq=inv_freq, out=cache, slots=slots
    )


@triton.jit
def rmsnorm_and_write_kernel(
    q_ptr,
    stride_q,
    q_weight_ptr,
    q_eps,
    q_out_ptr,
    kv_ptr,
    stride_kv,
    kv_weight_ptr,
    kv_eps,
    positions_ptr,
    inv_freq_ptr,
    data_ptr,
    scale_ptr,
    slots_ptr,
    Q_WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LOG2_HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Grid (rows, 1, 2). Two kernels in one launch, so that neither waits for the other."""
    if tl.program_id(2) == 0:
        BLOCK_D: tl.constexpr = triton.next_power_of_2(Q_WIDTH)
        rmsnorm_kernel(q_ptr, stride_q, q_weight_ptr, q_eps, q_out_ptr, Q_WIDTH, BLOCK_D)
    else:
        norm_rope_quantize_kernel(
            kv_ptr,
            stride_kv,
            kv_weight_ptr,
            kv_eps,
            positions_ptr,
            inv_freq_ptr,
            data_ptr,
            scale_ptr,
            slots_ptr,
            NUM_HEADS=1,
            HEAD_DIM=HEAD_DIM,
            LOG2_HEAD_DIM=LOG2_HEAD_DIM,
            NUM_PAIRS=NUM_PAIRS,
            FORMAT=FORMAT,
            BLOCK_H=1,
        )


def rmsnorm_and_write_entries(
    q_latent: Tensor,
    q_norm: RMSNorm,
    kv: Tensor,
    kv_norm: RMSNorm,
    positions: Tensor,
    inv_freq: Tensor,
    cache: QuantizedTensor,
    slots: Tensor,
) -> Tensor:
    num_rows, head_dim = kv.shape
    out = q_latent.new_empty(q_latent.shape)
    launch(
        rmsnorm_and_write_kernel,
        (num_rows, 1, 2),
        q_ptr=q_latent,
        stride_q=q_latent.stride(0),
        q_weight_ptr=q_norm.weight,
        q_eps=q_norm.eps,
        q_out_ptr=out,
        kv_ptr=kv,
        stride_kv=kv.stride(0),
        kv_weight_ptr=kv_norm.weight,
        kv_eps=kv_norm.eps,
        positions_ptr=positions,
        inv_freq_ptr=inv_freq,
        data_ptr=cache.data,
        scale_ptr=cache.scale,
        slots_ptr=slots,
        Q_WIDTH=q_latent.shape[1],
        HEAD_DIM=head_dim,
        LOG2_HEAD_DIM=head_dim.bit_length() - 1,
        NUM_PAIRS=inv_freq.shape[0],
        FORMAT=cache.format,
        num_warps=8,  # as `rmsnorm`, whose sums then have the same order
    )
    return out


@triton.jit(do_not_specialize=["num_entries"])
def gather_entries_kernel(
    slots_ptr,
    num_entries,
    data_ptr,
    scale_ptr,
    out_ptr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (entry tiles). A program owns BLOCK_N whole entries, each a contiguous read."""
    pdl_wait()
    offs_n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    slots = tl.load(slots_ptr + offs_n, offs_n < num_entries, -1)
    entries = load_dequantized(data_ptr, scale_ptr, slots, slots >= 0, WIDTH, 0, BLOCK_D, FORMAT)
    mask = (offs_n[:, None] < num_entries) & (offs_d < WIDTH)
    tl.store(out_ptr + offs_n[:, None] * WIDTH + offs_d, entries, mask)


def gather_entries(slots: Tensor, cache: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    width = cache.width
    block_n = 4  # one entry for each warp
    out = slots.new_empty(*slots.shape, width, dtype=dtype)
    launch(
        gather_entries_kernel,
        (cdiv(slots.numel(), block_n),),
        slots_ptr=slots.contiguous(),
        num_entries=slots.numel(),
        data_ptr=cache.data,
        scale_ptr=cache.scale,
        out_ptr=out,
        WIDTH=width,
        FORMAT=cache.format,
        BLOCK_N=block_n,
        BLOCK_D=next_power_of_2(width),
    )
    return out


@triton.jit
def rope_and_cache_kernel(
    qkv_ptr,
    positions_ptr,
    inv_freq_ptr,
    mscale,
    cache_ptr,
    slots_ptr,
    NUM_Q_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows, head tiles). A program owns BLOCK_H heads of one row, of whichever kind.

    So one launch serves queries, keys and values, which differ only in the masks.
    """
    NUM_HEADS: tl.constexpr = NUM_Q_HEADS + 2 * NUM_KV_HEADS
    pairs = tl.arange(0, BLOCK_D // 2)
    inv_freq = tl.load(inv_freq_ptr + pairs, pairs < HEAD_DIM // 2, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM
    cache_heads = offs_h - NUM_Q_HEADS  # negative for queries; then keys, then values

    qkv_ptrs = qkv_ptr + (row * NUM_HEADS + offs_h) * HEAD_DIM + offs_d
    x = tl.load(qkv_ptrs, mask_d & (offs_h < NUM_HEADS), 0).to(tl.float32)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    position = tl.load(positions_ptr + row)
    x = tl.where(cache_heads < NUM_KV_HEADS, rope_tile(x, position, inv_freq) * mscale, x)

    tl.store(qkv_ptrs, x, mask_d & (cache_heads < 0))
    cache_ptrs = cache_ptr + (slot * 2 * NUM_KV_HEADS + cache_heads) * HEAD_DIM + offs_d
    tl.store(cache_ptrs, x, mask_d & (cache_heads >= 0) & (offs_h < NUM_HEADS))


def rope_and_cache(
    qkv: Tensor, positions: Tensor, inv_freq: Tensor, mscale: float, cache: Tensor, slots: Tensor
) -> Tensor:
    num_rows, num_heads, head_dim = qkv.shape
    assert 2 * inv_freq.shape[0] == head_dim, "the kernel rotates whole heads"
    num_kv_heads = cache.shape[2]
    num_q_heads = num_heads - 2 * num_kv_heads
    block_h = 16
    launch(
        rope_and_cache_kernel,
        (num_rows, cdiv(num_heads, block_h)),
        qkv_ptr=qkv,
        positions_ptr=positions,
        inv_freq_ptr=inv_freq,
        mscale=mscale,
        cache_ptr=cache,
        slots_ptr=slots,
        NUM_Q_HEADS=num_q_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_H=block_h,
        BLOCK_D=next_power_of_2(head_dim),
    )
    return qkv[:, :num_q_heads]
