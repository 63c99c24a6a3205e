# mypy: allow-untyped-defs, allow-incomplete-defs
"""The sum of the ranks' parts, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from minidsv4.kernels.sizes import cdiv
from minidsv4.kernels.triton.launch import launch, pdl_wait

BLOCK_WIDTH = tl.constexpr(1024)


@triton.jit
def sum_over_ranks_kernel(parts_ptr, out_ptr, width, NUM_RANKS: tl.constexpr):
    """Grid (rows, column tiles)."""
    pdl_wait()
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    stride_rank = tl.num_programs(0).to(tl.int64) * width
    total = tl.load(parts_ptr + offsets, columns < width).to(tl.float32)
    for rank in tl.static_range(1, NUM_RANKS):
        total += tl.load(parts_ptr + rank * stride_rank + offsets, columns < width).to(tl.float32)
    tl.store(out_ptr + offsets, total, columns < width)


def sum_over_ranks(parts: Tensor) -> Tensor:
    num_ranks, num_rows, width = parts.shape
    out = parts.new_empty(num_rows, width)
    launch(
        sum_over_ranks_kernel,
        (num_rows, cdiv(width, BLOCK_WIDTH.value)),
        parts_ptr=parts,
        out_ptr=out,
        width=width,
        NUM_RANKS=num_ranks,
    )
    return out
