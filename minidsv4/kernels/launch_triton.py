# mypy: allow-untyped-defs, allow-incomplete-defs
"""How every Triton kernel starts.

From Hopper on, a kernel is launched while the one before it still runs, and waits for it on the GPU. That hides most
of the gap between the hundreds of small kernels of a decode step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

EARLY_LAUNCH = tl.constexpr(
    torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
)
PROGRAMS = 256  # about enough to fill a large GPU


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def padded(n: int) -> int:
    """The next power of two. Triton's own takes microseconds on the host."""
    return 1 << (n - 1).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    kernel[grid](*args, launch_pdl=EARLY_LAUNCH.value, **options)


@triton.jit
def begin(SETTLES: tl.constexpr = False):
    """Before this, a kernel may read only weights. Gives the program's first index, wide enough for any offset.

    Kernels after one that SETTLES start only when all before it have ended.
    """
    if EARLY_LAUNCH:
        if not SETTLES:
            gdc_launch_dependents()
        gdc_wait()
        if SETTLES:
            gdc_launch_dependents()
    return tl.program_id(0).to(tl.int64)


@triton.jit
def dot(a, b, total=None):
    """Float32 stays float32: by default Triton would round it to 10 bits."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)
