"""The arithmetic of a batch-invariant all-reduce. `distributed.py` moves the data."""

from torch import Tensor

from minidsv4.kernels.dispatch import custom_op


@custom_op
def sum_over_ranks(parts: Tensor) -> Tensor:
    """From [ranks, rows, width] to [rows, width]: added in float32 and in rank order."""
    total = parts[0].float()
    for part in parts[1:]:
        total = total + part
    return total.to(parts.dtype)
