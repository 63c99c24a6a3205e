import torch
import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.formats import Packed
from minidsv4.kernels.launch_triton import begin, cdiv, launch
from minidsv4.kernels.matmul_triton import gated, matmul


@triton.jit
def _swiglu(x, limit, out, WIDTH: tl.constexpr):
    row, start = begin(), tl.program_id(1) * 512
    pair, channel = 2 * start + tl.arange(0, 1024)[None, :], start + tl.arange(0, 512)[None, :]
    y = gated(tl.load(x + row * 2 * WIDTH + pair, pair < 2 * WIDTH, 0).to(tl.float32), limit)
    tl.store(out + row * WIDTH + channel, y, channel < WIDTH)


def swiglu(x: Tensor, limit: float) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch(_swiglu, (len(x), cdiv(out.shape[1], 512)), x, limit, out, out.shape[1])
    return out


def linear(x: Tensor, weight: Packed, swiglu_limit: float | None = None) -> Tensor:
    return matmul(x if x.dim() == 3 else x[:, None], weight, swiglu_limit)


def linear_float32(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T if x.dtype == torch.float32 else torch.mm(x, weight.T, out_dtype=torch.float32)
