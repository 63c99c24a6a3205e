# mypy: allow-untyped-defs, allow-incomplete-defs
"""GEMMs with FP8, FP4 or unquantised weights, plain or grouped by expert, and the choice of kernel.

- On Hopper, the released models' shapes go *directly* to the tensor cores, and the inputs of a
  quantised weight are rounded to FP8 for it. Few rows take the skinny CUDA kernel, which rounds a
  lone row itself. Many take the CUDA kernel for experts, or Triton's. All three make the same sums,
  so they are batch-invariant.
- Other GPUs round only many rows for FP8 weights, if they have FP8 arithmetic. Otherwise they
  *unpack* FP8 and FP4 weights to bfloat16, on their way to the tensor cores.
- Any other type or size is dequantised through float32, which is general but slow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.cuda import moe_gemm, skinny_gemm
from minidsv4.kernels.gemm import Gemm
from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.quantization import FP8_PER_ROW, MXFP4, UNQUANTIZED, QuantizedTensor
from minidsv4.kernels.sizes import cdiv
from minidsv4.kernels.triton.dot import dot
from minidsv4.kernels.triton.gemm_tiling import (
    MIN_DIRECT_BLOCK_BYTES,
    MIN_UNPACKING_BLOCK_K,
    dequantizing_tiling,
    direct_tiling,
    unpacking_tiling,
)
from minidsv4.kernels.triton.launch import launch, pdl_wait_then_launch_dependents
from minidsv4.kernels.triton.quantization import load_dequantized, unpack_e4m3
from minidsv4.kernels.triton.rounding import quantize_per_token

SMALL_WEIGHT_BYTES = 1 << 20  # up to this, inputs are not rounded to FP8
MAX_UNPACKED_ROWS = 32  # where FP8 arithmetic is the alternative
INVARIANT_TILING_ROWS = 64  # a compromise between decodes and prefills
MAX_GROUP_M = 8  # row tiles that go through the weights together


def run_gemm(gemm: Gemm) -> Tensor:
    """[rows or pairs, out], with half as many channels after an activation."""
    num_rows = gemm.routing.routes.topk_weights.numel() if gemm.routing else len(gemm.x)
    width = gemm.out_features // 2 if gemm.activation else gemm.out_features
    out = gemm.x.new_empty(num_rows, width, dtype=gemm.out_dtype)

    if not has_cuda_kernels(gemm):
        # Triton's other products can order their sums by the tile.
        tiling_rows = INVARIANT_TILING_ROWS if is_batch_invariant() else gemm.expected_rows
        _run_triton_gemm(gemm, out, tiling_rows)
    elif skinny_gemm.rounds_input(gemm):
        skinny_gemm.run(gemm, gemm.x, None, out)
    elif skinny_gemm.is_skinny(gemm):
        skinny_gemm.run(gemm, *_direct_inputs(gemm), out)
    elif gemm.routing:
        moe_gemm.run(gemm, *_rounded_inputs(gemm), out)
    else:
        _run_triton_gemm(gemm, out, gemm.expected_rows)
    return out


def has_cuda_kernels(gemm: Gemm) -> bool:
    """This does not depend on the rows, and so neither does the rounding."""
    if not current_gpu().is_hopper:
        return False
    if not gemm.routing:
        return _can_multiply_directly(gemm) and gemm.out_features % (2 * gemm.num_groups) == 0
    return (
        gemm.weight.format == MXFP4
        and gemm.x.dtype == torch.bfloat16
        and gemm.out_features % moe_gemm.BLOCK_N == 0
        and gemm.in_features % MIN_DIRECT_BLOCK_BYTES == 0
        and moe_gemm.MIN_K <= gemm.in_features <= skinny_gemm.MAX_ROW_WIDTH
    )


def takes_fp8_inputs(weight: QuantizedTensor) -> bool:
    """For a small weight, rounding them would cost accuracy and save next to no time."""
    is_large = weight.nbytes > SMALL_WEIGHT_BYTES
    return weight.format == FP8_PER_ROW and is_large and current_gpu().has_fp8


def _can_multiply_directly(gemm: Gemm) -> bool:
    weight = gemm.weight
    is_native = weight.format == UNQUANTIZED or takes_fp8_inputs(weight)
    row_bytes = weight.data.shape[-1] * weight.data.element_size()
    has_whole_tiles = row_bytes % MIN_DIRECT_BLOCK_BYTES == 0  # the loops have no mask
    return is_native and has_whole_tiles and gemm.x.dtype == torch.bfloat16


def _direct_inputs(gemm: Gemm) -> tuple[Tensor, Tensor | None]:
    """x in the type that the tensor cores multiply the weight in, and any scales."""
    return (gemm.x, None) if gemm.weight.format == UNQUANTIZED else _rounded_inputs(gemm)


def _rounded_inputs(gemm: Gemm) -> tuple[Tensor, Tensor]:
    reorder = gemm.weight.format == MXFP4
    pair_weights = None
    if gemm.routing and len(gemm.x) == gemm.routing.routes.topk_weights.numel():
        pair_weights = gemm.routing.routes.topk_weights
    return quantize_per_token(gemm.x, reorder, pair_weights)


def _can_unpack(gemm: Gemm) -> bool:
    """Hopper has its CUDA kernels for these, unless they are too small to matter."""
    return (
        not current_gpu().is_hopper
        and gemm.x.dtype == torch.bfloat16
        and gemm.weight.format in (FP8_PER_ROW, MXFP4)
        and gemm.in_features % MIN_UNPACKING_BLOCK_K == 0  # the loop has no mask
    )


@triton.jit
def swiglu_tile(x, limit, alpha, up_shift):
    """From float32 [rows, 2 · width], whose adjacent channels are (gate, up), to [rows, width]."""
    gate, up = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    gate = tl.minimum(gate, limit)
    swish = gate * tl.sigmoid(alpha * gate)
    up = tl.minimum(tl.maximum(up, -limit), limit)
    return swish * (up + up_shift)


@triton.jit
def _find_expert(counts_ptr, pid_m, NUM_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Row tile `pid_m`, counted through all experts: its expert, first pair, and that one's count.

    A tile beyond the last has a count of 0.
    """
    offs_e = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    num_tiles = tl.cdiv(tl.load(counts_ptr + offs_e, offs_e < NUM_EXPERTS, 0), BLOCK_M)
    is_earlier = tl.cumsum(num_tiles) <= pid_m
    expert = tl.minimum(tl.sum(is_earlier.to(tl.int64)), NUM_EXPERTS)
    earlier_tiles = tl.sum(tl.where(is_earlier, num_tiles, 0))
    start = (pid_m - earlier_tiles) * BLOCK_M
    count = tl.load(counts_ptr + expert, expert < NUM_EXPERTS, 0)
    return expert, start, count


@triton.jit
def _unpacking_dot(x, weight_ptr, scale_ptr, weight_rows, K, k, acc, FORMAT: tl.constexpr):
    """acc + x · weightᵀ, for the bfloat16 tile x of the channels from k on. Its width divides K."""
    BLOCK_K: tl.constexpr = x.shape[1]
    # Counted in whole tiles, the offsets show the compiler that its widest loads are aligned.
    tiles = weight_rows * (K // BLOCK_K)
    tile = k // BLOCK_K
    TILE_BYTES: tl.constexpr = BLOCK_K if FORMAT.values == "e4m3" else BLOCK_K // 2
    code_ptrs = weight_ptr + (tiles * TILE_BYTES)[None, :] + tl.arange(0, TILE_BYTES)[:, None]
    codes = tl.load(code_ptrs + tile * TILE_BYTES)
    if FORMAT.values == "e4m3":
        return tl.dot(x, unpack_e4m3(codes), acc)
    else:
        TILE_SCALES: tl.constexpr = BLOCK_K // FORMAT.block_size
        scale_ptrs = scale_ptr + (tiles * TILE_SCALES)[:, None] + tl.arange(0, TILE_SCALES)[None, :]
        scales = tl.load(scale_ptrs + tile * TILE_SCALES)
        # `fast_math` only leaves out the test for a scale that is NaN.
        return tl.dot_scaled(x, None, "bf16", codes, scales, "e2m1", acc, fast_math=True)


@triton.jit(do_not_specialize=["M", "group_m"])
def gemm_kernel(
    x_ptr,
    x_scale_ptr,  # given if x is FP8
    stride_x,
    M,  # the rows; with routing, the capacity of an expert's list of pairs
    weight_ptr,
    weight_scale_ptr,
    bias_ptr,
    out_ptr,
    limit,  # given, with the next two, for a SwiGLU
    alpha,
    up_shift,
    counts_ptr,  # given, with the next, for routing
    pairs_ptr,
    slots_ptr,  # may be given with routing
    N,  # weight rows of one group
    out_width,  # the channels that those give
    K,
    group_m,
    NUM_GROUPS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # so many pairs read the same row of x
    FORMAT: tl.constexpr,
    DIRECT: tl.constexpr,
    UNPACK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Grid (row tiles · column tiles). A program owns BLOCK_M rows by BLOCK_N weight rows.

    With routing, a row tile holds pairs of one expert. The host does not know the counts, so it
    launches enough tiles for any, and the spare ones return. `group_m` row tiles go through the
    weights together, so that both operands stay in the L2 cache.
    """
    pdl_wait_then_launch_dependents()
    pid = tl.program_id(0)
    tiles_per_group = tl.cdiv(N, BLOCK_N)
    num_pid_n = NUM_GROUPS * tiles_per_group
    pid_m = pid // (group_m * num_pid_n) * group_m + pid % group_m
    pid_n = pid // group_m % num_pid_n
    group = pid_n // tiles_per_group
    tile_n = pid_n % tiles_per_group

    if counts_ptr is None:
        expert = tl.zeros((), tl.int64)
        start_m = pid_m * BLOCK_M
        end_m = M
    else:
        expert, start_m, end_m = _find_expert(counts_ptr, pid_m, NUM_EXPERTS, BLOCK_M)
    if start_m >= end_m:
        return

    # Rows and weight rows beyond the end repeat the last one, so that their loads need no mask.
    offs_m = start_m + tl.arange(0, BLOCK_M)
    out_rows = tl.minimum(offs_m, end_m - 1).to(tl.int64)
    if counts_ptr is not None:
        out_rows = tl.load(pairs_ptr + expert * M + out_rows).to(tl.int64)
    x_rows = out_rows // PAIRS_PER_ROW
    offs_n = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    slot = expert if slots_ptr is None else tl.load(slots_ptr + expert).to(tl.int64)
    weight_rows = (slot * NUM_GROUPS + group) * N + offs_n

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + x_rows[:, None] * stride_x + group * K + offs_k[None, :]
    weight_ptrs = weight_ptr + weight_rows[None, :] * K
    for k in range(0, K, BLOCK_K):
        if DIRECT:
            x = tl.load(x_ptrs + k)
            weight = tl.load(weight_ptrs + k + offs_k[:, None])
            acc = dot(x, weight, acc)
        elif UNPACK:
            x = tl.load(x_ptrs + k)
            acc = _unpacking_dot(x, weight_ptr, weight_scale_ptr, weight_rows, K, k, acc, FORMAT)
        else:
            x = tl.load(x_ptrs + k, k + offs_k[None, :] < K, 0)
            weight = load_dequantized(
                weight_ptr, weight_scale_ptr, weight_rows, weight_rows >= 0, K, k, BLOCK_K, FORMAT
            )
            acc = dot(x, weight.to(x.dtype).T, acc)

    if x_scale_ptr is not None:
        acc *= tl.load(x_scale_ptr + x_rows * NUM_GROUPS + group)[:, None]
    if FORMAT.scales == "row":
        acc *= tl.load(weight_scale_ptr + weight_rows)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + (expert * NUM_GROUPS + group) * N + offs_n)[None, :]
    if limit is not None:
        acc = swiglu_tile(acc, limit, alpha, up_shift)

    BLOCK_OUT: tl.constexpr = acc.shape[1]
    offs_out = tile_n * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    out_ptrs = out_ptr + (out_rows[:, None] * NUM_GROUPS + group) * out_width + offs_out
    tl.store(out_ptrs, acc, (offs_m[:, None] < end_m) & (offs_out < out_width))


def _run_triton_gemm(gemm: Gemm, out: Tensor, tiling_rows: float) -> None:
    """The path and the tiles are those that suit `tiling_rows` rows for each weight matrix."""
    can_unpack = _can_unpack(gemm)
    prefers_unpacking = can_unpack and tiling_rows <= MAX_UNPACKED_ROWS
    direct = _can_multiply_directly(gemm) and not prefers_unpacking
    unpack = can_unpack and not direct
    x, x_scale = _direct_inputs(gemm) if direct else (gemm.x, None)
    weight = gemm.weight.data.view(x.dtype) if direct else gemm.weight.data

    num_rows = len(x)
    num_out_rows, out_width = out.shape
    num_groups = gemm.num_groups
    in_features = gemm.in_features
    out_features = gemm.out_features
    activation = gemm.activation
    routes = gemm.routing.routes if gemm.routing else None
    num_experts, capacity = routes.pairs.shape if routes else (1, num_rows)

    if direct:
        tiling = direct_tiling(tiling_rows, out_features, in_features, x.element_size())
    elif unpack:
        tiling = unpacking_tiling(tiling_rows, out_features, in_features, routes is not None)
    else:
        tiling = dequantizing_tiling(tiling_rows)
    # Each expert can leave one tile partly filled, and no tile is empty.
    num_tiles_m = min(num_out_rows, cdiv(num_out_rows, tiling.block_m) + num_experts - 1)
    num_tiles_n = num_groups * cdiv(out_features // num_groups, tiling.block_n)
    group_m = min(num_tiles_m, MAX_GROUP_M)
    launch(
        gemm_kernel,
        (cdiv(num_tiles_m, group_m) * group_m * num_tiles_n,),
        x_ptr=x,
        x_scale_ptr=x_scale,
        stride_x=x.stride(0),
        M=capacity,
        weight_ptr=weight,
        weight_scale_ptr=gemm.weight.scale,
        bias_ptr=gemm.bias,
        out_ptr=out,
        limit=activation.limit if activation else None,
        alpha=activation.alpha if activation else None,
        up_shift=activation.up_shift if activation else None,
        counts_ptr=routes.counts if routes else None,
        pairs_ptr=routes.pairs if routes else None,
        slots_ptr=gemm.routing.slots if gemm.routing else None,
        N=out_features // num_groups,
        out_width=out_width // num_groups,
        K=in_features,
        group_m=group_m,
        NUM_GROUPS=num_groups,
        NUM_EXPERTS=num_experts,
        PAIRS_PER_ROW=num_out_rows // num_rows,
        FORMAT=gemm.weight.format,
        DIRECT=direct,
        UNPACK=unpack,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
