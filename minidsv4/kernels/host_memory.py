"""Host memory that kernels read in place."""

import contextlib
import mmap
import weakref

import torch
from torch import Tensor

from minidsv4.errors import StartupError


def host_tensor(num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros [num_rows, width], in host memory that the device can read. Views do not keep it so."""
    if device.type == "cuda" and num_rows:
        return _pinned_tensor(num_rows, width, dtype)
    return torch.zeros(num_rows, width, dtype=dtype, device=device)


def _pinned_tensor(num_rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """PyTorch's own pinning would round the size up to a power of two."""
    memory = mmap.mmap(-1, num_rows * width * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # huge pages make scattered reads faster, but are optional
        memory.madvise(mmap.MADV_HUGEPAGE)
    x = torch.frombuffer(memory, dtype=dtype).view(num_rows, width)
    # This faults the pages in on all cores. The driver would do so on one.
    x.view(-1)[:: mmap.PAGESIZE // dtype.itemsize].zero_()

    runtime = torch.cuda.cudart()
    status = int(runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    if status:
        gib = x.nbytes / 2**30
        raise StartupError(f"cannot pin {gib:.1f} GiB of host memory: CUDA error {status}")
    weakref.finalize(x, runtime.cudaHostUnregister, x.data_ptr()).atexit = False
    return x
