# mypy: allow-untyped-defs, allow-incomplete-defs
"""RMSNorm."""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.ops.moe import SublayerOutput
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.sublayer_output import load_sublayer_output, sublayer_output_arguments


@triton.jit
def rmsnorm_tile(x, weight, eps, WIDTH: tl.constexpr):
    """Along the last axis of the float32 x, which is zero beyond WIDTH."""
    mean_square = tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH
    return x * tl.rsqrt(mean_square + eps) * weight


@triton.jit
def rmsnorm_kernel(
    x_ptr,
    stride_x,
    weight_ptr,
    eps,
    out_ptr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). A program holds a whole row in registers, so it is read once."""
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < WIDTH
    weight = tl.load(weight_ptr + offs_d, mask, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    x = tl.load(x_ptr + row * stride_x + offs_d, mask, 0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + offs_d, rmsnorm_tile(x, weight, eps, WIDTH), mask)


def rmsnorm(x: Tensor, norm: RMSNorm) -> Tensor:
    num_rows, width = x.shape
    out = x.new_empty(num_rows, width)
    launch(
        rmsnorm_kernel,
        (num_rows,),
        x_ptr=x,
        stride_x=x.stride(0),
        weight_ptr=norm.weight,
        eps=norm.eps,
        out_ptr=out,
        WIDTH=width,
        BLOCK_D=next_power_of_2(width),
        num_warps=8,
    )
    return out


@triton.jit
def fused_add_rmsnorm_kernel(
    dense_ptr,
    routed_ptr,
    topk_weights_ptr,
    TOPK: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    residual_ptr,
    weight_ptr,
    eps,
    new_residual_ptr,
    out_ptr,
    HIDDEN: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (rows). A program holds a whole row in registers, so it is read once."""
    offs_d = tl.arange(0, BLOCK_D)
    mask = offs_d < HIDDEN
    weight = tl.load(weight_ptr + offs_d, mask, 0)
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    residual = tl.load(residual_ptr + row * HIDDEN + offs_d, mask, 0).to(tl.float32)
    residual += load_sublayer_output(
        dense_ptr, routed_ptr, topk_weights_ptr, TOPK, Y_WIDTH, row, offs_d, mask
    )
    # The norm sees the sum as it is stored, as in the definition.
    new_residual = residual.to(new_residual_ptr.dtype.element_ty)
    tl.store(new_residual_ptr + row * HIDDEN + offs_d, new_residual, mask)
    out = rmsnorm_tile(new_residual.to(tl.float32), weight, eps, HIDDEN)
    tl.store(out_ptr + row * OUT_WIDTH + offs_d, out, offs_d < OUT_WIDTH)


def fused_add_rmsnorm(
    y: SublayerOutput, residual: Tensor, norm: RMSNorm, pad_to: int = 0
) -> tuple[Tensor, Tensor]:
    num_rows, hidden_size = residual.shape
    out_width = max(hidden_size, pad_to)
    new_residual = residual.new_empty(num_rows, hidden_size)
    out = residual.new_empty(num_rows, out_width)
    launch(
        fused_add_rmsnorm_kernel,
        (num_rows,),
        **sublayer_output_arguments(y),
        residual_ptr=residual,
        weight_ptr=norm.weight,
        eps=norm.eps,
        new_residual_ptr=new_residual,
        out_ptr=out,
        HIDDEN=hidden_size,
        OUT_WIDTH=out_width,
        BLOCK_D=next_power_of_2(out_width),
        num_warps=8,
    )
    return out, new_residual
