# mypy: allow-untyped-defs, allow-incomplete-defs
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels import matmul_cuda
from minidsv4.kernels.formats import E4M3, FP8_ROWS, PLAIN, Packed
from minidsv4.kernels.launch_triton import PROGRAMS, begin, cdiv, dot, launch
from minidsv4.kernels.linear import Gating
from minidsv4.kernels.matmul_triton import FEW_ROWS, gated, matmul, round_rows


@triton.jit
def _swiglu(x, limit, slope, shift, out, WIDTH: tl.constexpr):
    row, start = begin(), tl.program_id(1) * 512
    pair, channel = 2 * start + tl.arange(0, 1024)[None, :], start + tl.arange(0, 512)[None, :]
    y = gated(
        tl.load(x + row * 2 * WIDTH + pair, pair < 2 * WIDTH, 0).to(tl.float32), limit, slope, shift
    )
    tl.store(out + row * WIDTH + channel, y, channel < WIDTH)


def swiglu(x: Tensor, gating: Gating) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch(_swiglu, (len(x), cdiv(out.shape[1], 512)), x, *gating, out, out.shape[1])
    return out


def linear(x: Tensor, weight: Packed, gating: Gating | None = None) -> Tensor:
    if len(x) > 128 and x.dim() == 2 and weight.format == FP8_ROWS and len(weight.data) % 16 == 0:
        data, scale = round_rows(x)
        y = torch._scaled_mm(
            data, weight.data.view(E4M3).T, scale, weight.scale.T, None, None, x.dtype, True
        )
        return swiglu(y, gating) if gating else y
    return matmul(x if x.dim() == 3 else x[:, None], weight, gating)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Unlike cuBLAS, the CUDA kernel fetches its weights while the kernels before it run."""
    if len(x) <= FEW_ROWS and matmul_cuda.runs(x[:, None], plain := Packed(weight, weight, PLAIN)):
        return matmul(x[:, None], plain, bias=bias)
    return F.linear(x, weight, bias)


@triton.jit(do_not_specialize=["rows"])
def _partial_products(
    x, weight, partial, rows, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, SPAN: tl.constexpr, SQUARES: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    row, output = (
        begin() * ROWS + tl.arange(0, ROWS)[:, None],
        tl.program_id(2) * 32 + tl.arange(0, 32)[None, :],
    )
    total, squares = tl.zeros((ROWS, 32), tl.float32), tl.zeros((ROWS, 128), tl.float32)
    for start in range(tl.program_id(1) * 128, WIDTH, tl.num_programs(1) * 128):
        channel = start + tl.arange(0, 128)
        v = tl.load(
            x + row * WIDTH + channel[None, :], (row < rows) & (channel[None, :] < WIDTH), 0
        )
        w = tl.load(
            weight + output * WIDTH + channel[:, None],
            (output < OUTPUTS) & (channel[:, None] < WIDTH),
            0,
        )
        total = dot(v, w.to(v.dtype), total)
        if v.dtype != w.dtype:  # the next eight bits of float32 weights
            total = dot(v, (w - w.to(v.dtype).to(tl.float32)).to(v.dtype), total)
        squares += v.to(tl.float32) * v.to(tl.float32)
    if SQUARES:
        total = tl.where(output == OUTPUTS, tl.sum(squares, 1, keep_dims=True), total)
    tl.store(
        partial + (row * tl.num_programs(1) + tl.program_id(1)) * SPAN + output, total, row < rows
    )


def partial_products(x: Tensor, weight: Tensor, squares: bool = False) -> Tensor:
    """A product with few outputs, its channels shared out: [rows, parts, outputs padded]. Σx² may follow them."""
    rows, (outputs, width) = len(x), weight.shape
    span, tile = cdiv(outputs + squares, 32) * 32, 64 if rows > 256 else 16
    parts = max(
        1,
        min(
            cdiv(width, 256), (2 if rows > 256 else 1) * PROGRAMS // (cdiv(rows, tile) * span // 32)
        ),
    )
    partial, grid = (
        x.new_empty(rows, parts, span, dtype=torch.float32),
        (cdiv(rows, tile), parts, span // 32),
    )
    stages = (
        3 if rows > 256 else 1
    )  # little shared memory, so that it fits beside a decode step's products
    launch(
        _partial_products,
        grid,
        x,
        weight,
        partial,
        rows,
        width,
        outputs,
        span,
        squares,
        tile,
        num_stages=stages,
    )
    return partial


@triton.jit
def sum_of_parts(partial, row, parts, output, SPAN: tl.constexpr):
    sums = tl.zeros((32, output.shape[0]), tl.float32)
    for start in range(0, parts, 32):
        part = start + tl.arange(0, 32)[:, None]
        sums += tl.load(
            partial + (row * parts + part) * SPAN + output[None, :],
            (part < parts) & (output < SPAN),
            0,
        )
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["parts"])
def _sum(partial, parts, out, OUTPUTS: tl.constexpr, SPAN: tl.constexpr):
    row, output = begin(), tl.program_id(1) * 32 + tl.arange(0, 32)
    tl.store(
        out + row * OUTPUTS + output,
        sum_of_parts(partial, row, parts, output, SPAN),
        output < OUTPUTS,
    )


def in_parts(x: Tensor, weight: Tensor) -> Tensor:
    """Float32 terms [rows, parts, outputs or more] whose sum is the product."""
    if len(x) <= 64 and len(weight) <= 4096:  # cuBLAS would wait for a multiprocessor of its own
        return partial_products(x, weight)
    return (
        x @ weight.T if x.dtype == torch.float32 else torch.mm(x, weight.T, out_dtype=torch.float32)
    )[:, None]


def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    (rows, parts, span), outputs = (partial := in_parts(x, weight)).shape, len(weight)
    if (parts, span) == (1, outputs):
        return partial[:, 0]
    out = partial.new_empty(rows, outputs)
    launch(_sum, (rows, cdiv(outputs, 32)), partial, parts, out, outputs, span, num_warps=1)
    return out
