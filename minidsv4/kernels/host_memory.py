"""Host memory that kernels read in place."""

import contextlib
import mmap
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from minidsv4.errors import StartupError
from minidsv4.progress import ProgressBar

MEMORY_INFO = Path("/proc/meminfo")
FAULTED_BYTES_AT_ONCE = 1 << 26


def host_tensor(num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros [num_rows, width], in host memory that the device can read while this object lives."""
    if device.type == "cuda" and num_rows:
        return _pinned_tensor(num_rows, width, dtype)
    return torch.zeros(num_rows, width, dtype=dtype, device=device)


def _pinned_tensor(num_rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """PyTorch's own pinning would round the size up to a power of two."""
    num_bytes = num_rows * width * dtype.itemsize
    failure = f"cannot pin {num_bytes / 2**30:.1f} GiB of host memory"
    # Pinned pages cannot be swapped out, so Linux would kill some process to find them.
    available = re.search(r"MemAvailable: *(\d+) kB", MEMORY_INFO.read_text())
    if available and int(available[1]) * 1024 < num_bytes:
        raise StartupError(f"{failure}: only {int(available[1]) / 2**20:.1f} GiB are free")

    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # huge pages make scattered reads faster, but are optional
        memory.madvise(mmap.MADV_HUGEPAGE)
    _fault_in(memory)
    x = torch.frombuffer(memory, dtype=dtype).view(num_rows, width)

    runtime = torch.cuda.cudart()
    status = int(runtime.cudaHostRegister(x.data_ptr(), num_bytes, 0))
    if status:
        raise StartupError(f"{failure}: CUDA error {status}")
    weakref.finalize(x, runtime.cudaHostUnregister, x.data_ptr()).atexit = False
    return x


def _fault_in(memory: mmap.mmap) -> None:
    """On all cores. The driver would do so on one."""
    all_bytes = np.frombuffer(memory, np.uint8)

    def touch_pages(start: int) -> int:
        part = all_bytes[start : start + FAULTED_BYTES_AT_ONCE]
        part[:: mmap.PAGESIZE] = 0
        return len(part)

    progress = ProgressBar(desc="Pinning host memory", total=len(memory), unit="B", unit_scale=True)
    with ThreadPoolExecutor() as threads, progress:
        for num_bytes in threads.map(touch_pages, range(0, len(memory), FAULTED_BYTES_AT_ONCE)):
            progress.update(num_bytes)
