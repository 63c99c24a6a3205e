# mypy: allow-untyped-defs, allow-incomplete-defs
"""A GEMM's input, rounded to FP8 with a power-of-two scale for each row.

A kernel of its own does that, unless a norm made the input. A norm's kernel has the whole row in
its registers anyway, so it stores *rounded copies* beside its output, and the GEMM finds them here.
Both ways give the same bits.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from minidsv4.kernels.gpu import current_gpu
from minidsv4.kernels.ops.norm import RMSNorm
from minidsv4.kernels.ops.quantization import E4M3
from minidsv4.kernels.sizes import next_power_of_2
from minidsv4.kernels.triton.launch import launch, pdl_wait
from minidsv4.kernels.triton.quantization import ceil_to_e8m0, decode_e8m0, reciprocal_e8m0

REORDERED_CHANNELS = tl.constexpr(128)
MIN_COPIED_WIDTH = 1024  # a narrower model's weights are too small to get rounded inputs


@dataclass(slots=True)
class Rounded:
    """At least one of the two orders is there."""

    values: Tensor | None  # E4M3, in the input's shape; for FP8 weights
    reordered: Tensor | None  # the same for FP4 weights, in the order of cuda/fp4_to_fp8.cuh
    scale: Tensor  # float32 [..., 1]

    @staticmethod
    def empty(x: Tensor, for_fp8: bool, for_fp4: bool) -> "Rounded":
        return Rounded(
            values=x.new_empty(x.shape, dtype=E4M3) if for_fp8 else None,
            reordered=x.new_empty(x.shape, dtype=E4M3) if for_fp4 else None,
            scale=x.new_empty(*x.shape[:-1], 1, dtype=torch.float32),
        )

    def arguments(self) -> dict[str, Any]:
        """The kernel arguments that `store_rounded` takes."""
        return dict(rounded_ptr=self.values, reordered_ptr=self.reordered, row_scale_ptr=self.scale)


_copies = WeakTensorKeyDictionary()  # from a norm's output to its `Rounded`


def rounded_copy_arguments(out: Tensor, norm: RMSNorm | None) -> dict[str, Any]:
    """For a norm's kernel, which must pass its output [rows, width] to `store_rounded`."""
    width = out.shape[1]
    suits_gemms = width >= MIN_COPIED_WIDTH and width % REORDERED_CHANNELS.value == 0
    is_rounded = suits_gemms and out.dtype == torch.bfloat16 and current_gpu().is_hopper
    if not (is_rounded and norm and (norm.feeds_fp8 or norm.feeds_fp4)):
        return dict(rounded_ptr=None, reordered_ptr=None, row_scale_ptr=None)
    _copies[out] = copy = Rounded.empty(out, norm.feeds_fp8, norm.feeds_fp4)
    return copy.arguments()


@triton.jit
def store_rounded(x, rounded_ptr, reordered_ptr, row_scale_ptr, row, WIDTH: tl.constexpr):
    """x is one row, with zeros beyond WIDTH. Without pointers this does nothing."""
    if row_scale_ptr is not None:
        E4M3_MAX: tl.constexpr = 448
        BLOCK_D: tl.constexpr = x.shape[0]
        x = x.to(tl.bfloat16).to(tl.float32)  # as it is stored
        amax = tl.maximum(tl.max(tl.abs(x)), 1e-30)  # a row of zeros needs a scale too
        scale_code = ceil_to_e8m0(amax / E4M3_MAX)
        tl.store(row_scale_ptr + row, decode_e8m0(scale_code))
        codes = (x * reciprocal_e8m0(scale_code)).to(tl.float8e4nv)
        offs_d = tl.arange(0, BLOCK_D)
        if rounded_ptr is not None:
            tl.store(rounded_ptr + row * WIDTH + offs_d, codes, offs_d < WIDTH)
        if reordered_ptr is not None:
            # Runs of 4 channels are transposed from [4, 8] to [8, 4].
            runs = codes.reshape(BLOCK_D // REORDERED_CHANNELS, 4, 8, 4).permute(0, 2, 1, 3)
            tl.store(reordered_ptr + row * WIDTH + offs_d, runs.reshape(BLOCK_D), offs_d < WIDTH)


@triton.jit
def quantize_per_token_kernel(
    x_ptr,
    stride_x,
    pair_weights_ptr,
    rounded_ptr,
    reordered_ptr,
    row_scale_ptr,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Grid (vectors). A program owns one whole vector, since its scale needs the maximum."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    if pair_weights_ptr is not None:
        if tl.load(pair_weights_ptr + row) == 0:
            return
    offs_d = tl.arange(0, BLOCK_D)
    x = tl.load(x_ptr + row * stride_x + offs_d, offs_d < WIDTH, 0)
    store_rounded(x, rounded_ptr, reordered_ptr, row_scale_ptr, row, WIDTH)


def quantize_per_token(
    x: Tensor, for_fp4: bool = False, pair_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """From bfloat16 [..., width] to E4M3 values and their scales, as in `Rounded`.

    If the vectors are pairs, those with a weight of 0 are left out: they are other ranks'.
    """
    rounded = _copies.get(x)
    if rounded is None or (rounded.reordered if for_fp4 else rounded.values) is None:
        rounded = Rounded.empty(x, for_fp8=not for_fp4, for_fp4=for_fp4)
        vectors = x.flatten(0, -2)
        num_vectors, width = vectors.shape
        launch(
            quantize_per_token_kernel,
            (num_vectors,),
            x_ptr=vectors,
            stride_x=vectors.stride(0),
            pair_weights_ptr=pair_weights,
            **rounded.arguments(),
            WIDTH=width,
            BLOCK_D=next_power_of_2(width),
        )
    values = rounded.reordered if for_fp4 else rounded.values
    assert values is not None
    return values, rounded.scale
