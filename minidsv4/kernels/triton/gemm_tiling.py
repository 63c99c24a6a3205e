"""The tiles of the Triton GEMM. Larger ones reread the operands less often, but each SM needs one.

The direct tiles were measured on an H100. The unpacking ones are conventional and untuned: they
spill no registers, and their loads are asynchronous.
"""

import functools
import math
from dataclasses import dataclass, replace

from minidsv4.kernels.gpu import current_gpu


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int  # at most


DEQUANTIZING_SMALL = Tiling(block_m=16, block_n=32, block_k=64, num_warps=4, num_stages=3)
DEQUANTIZING_LARGE = Tiling(block_m=64, block_n=32, block_k=64, num_warps=4, num_stages=3)

# Their block_k counts bytes.
DIRECT_SMALL = Tiling(block_m=64, block_n=64, block_k=256, num_warps=4, num_stages=6)
DIRECT_MEDIUM = Tiling(block_m=64, block_n=128, block_k=128, num_warps=4, num_stages=4)
DIRECT_LARGE = Tiling(block_m=128, block_n=256, block_k=128, num_warps=8, num_stages=4)
MIN_DIRECT_BLOCK_BYTES = 128

UNPACKING_16_ROWS_NARROW = Tiling(block_m=16, block_n=32, block_k=256, num_warps=4, num_stages=4)
UNPACKING_16_ROWS = Tiling(block_m=16, block_n=64, block_k=256, num_warps=4, num_stages=3)
UNPACKING_32_ROWS_NARROW = Tiling(block_m=32, block_n=64, block_k=256, num_warps=4, num_stages=3)
UNPACKING_32_ROWS = Tiling(block_m=32, block_n=128, block_k=128, num_warps=4, num_stages=3)
UNPACKING_64_ROWS = Tiling(block_m=64, block_n=128, block_k=128, num_warps=8, num_stages=3)
UNPACKING_128_ROWS = Tiling(block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3)
MIN_UNPACKING_BLOCK_K = 128  # its four FP4 scales are the least that an asynchronous copy moves


def dequantizing_tiling(expected_rows: float) -> Tiling:
    """Even in float32 these fit every GPU."""
    return DEQUANTIZING_SMALL if expected_rows <= 32 else DEQUANTIZING_LARGE


@functools.cache
def direct_tiling(
    expected_rows: float, out_features: int, in_features: int, element_size: int
) -> Tiling:
    if expected_rows > 256:
        tiling = DIRECT_LARGE
    elif expected_rows * out_features >= 1 << 20:
        tiling = DIRECT_MEDIUM
    else:
        tiling = DIRECT_SMALL
    tiling = replace(tiling, block_k=math.gcd(tiling.block_k // element_size, in_features))
    return _fit_stages(tiling, x_bytes=element_size, weight_bytes=element_size)


@functools.cache
def unpacking_tiling(
    expected_rows: float, out_features: int, in_features: int, is_routed: bool
) -> Tiling:
    """Few rows are bound by the weights' bytes, so their tiles keep many of those in flight."""
    # A narrow weight needs small tiles to reach most SMs. Experts' tiles run side by side.
    is_narrow = not is_routed and out_features < 8192
    if expected_rows <= 16:
        tiling = UNPACKING_16_ROWS_NARROW if is_narrow else UNPACKING_16_ROWS
    elif is_narrow and expected_rows <= 128:
        tiling = UNPACKING_32_ROWS_NARROW
    elif expected_rows <= 32:
        tiling = UNPACKING_32_ROWS
    elif expected_rows <= 128 or is_routed:  # with FP4 weights, 128 rows would spill registers
        tiling = UNPACKING_64_ROWS
    else:
        tiling = UNPACKING_128_ROWS
    tiling = replace(tiling, block_k=math.gcd(tiling.block_k, in_features))
    return _fit_stages(tiling, x_bytes=2, weight_bytes=1)


def _fit_stages(tiling: Tiling, x_bytes: int, weight_bytes: int) -> Tiling:
    """A stage holds a tile of x and one of the weights, at so many bytes an element."""
    stage_bytes = (tiling.block_m * x_bytes + tiling.block_n * weight_bytes) * tiling.block_k
    max_stages = current_gpu().max_stages(stage_bytes)
    return replace(tiling, num_stages=min(tiling.num_stages, max_stages))
