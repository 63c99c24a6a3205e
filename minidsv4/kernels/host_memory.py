"""Host memory that kernels read in place."""

import contextlib
import mmap
import weakref

import torch
from torch import Tensor

from minidsv4.errors import StartupError


def pinned_bytes(num_rows: int, width: int) -> Tensor:
    """uint8 [num_rows, width]. PyTorch's own pinning would round the size up to a power of two."""
    memory = mmap.mmap(-1, num_rows * width, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # huge pages make scattered reads faster, but are optional
        memory.madvise(mmap.MADV_HUGEPAGE)
    x = torch.frombuffer(memory, dtype=torch.uint8).view(num_rows, width)
    # This faults the pages in on all cores. The driver would do so on one.
    x.view(-1)[:: mmap.PAGESIZE].zero_()

    runtime = torch.cuda.cudart()
    status = int(runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    if status:
        gib = x.nbytes / 2**30
        raise StartupError(f"cannot pin {gib:.1f} GiB of host memory: CUDA error {status}")
    weakref.finalize(x, runtime.cudaHostUnregister, x.data_ptr()).atexit = False
    return x
