# mypy: allow-untyped-defs, allow-incomplete-defs
"""The product of two tiles."""

import triton
import triton.language as tl


@triton.jit
def dot(a, b, acc=None):
    """`tl.dot`, but float32 stays float32: by default Triton would round it to TF32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)
