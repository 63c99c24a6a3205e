"""A table that stays in a file, and of which a step reads a few scattered rows."""

import ctypes
import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from minidsv4.errors import StartupError
from minidsv4.kernels.ops.quantization import QuantizedTensor

# A thread waits for each page that is not in memory, and a disk is fast only with many reads open.
NUM_READERS = 16
MIN_ROWS_PER_READER = 4

_readers = ThreadPoolExecutor(NUM_READERS, "table-reader")


class DiskTable:
    def __init__(self, mapped: QuantizedTensor) -> None:
        """`mapped` is [table rows, width], and views memory-mapped files."""
        self.data = mapped.data.numpy()
        self.scale = mapped.scale.numpy()
        _advise_random_access(mapped.data)
        _advise_random_access(mapped.scale)

    def read(self, rows: Tensor, out: QuantizedTensor) -> None:
        """Copy the rows, int64 [n], to the first n of `out`. All are in host memory."""
        indices = rows.numpy()
        rows_per_reader = max(MIN_ROWS_PER_READER, len(indices) // NUM_READERS + 1)

        def read_share(start: int) -> None:
            share = slice(start, min(start + rows_per_reader, len(indices)))
            # NumPy releases the GIL here. With any other mode it would copy through a buffer.
            np.take(self.data, indices[share], 0, out.data.numpy()[share], mode="clip")
            np.take(self.scale, indices[share], 0, out.scale.numpy()[share], mode="clip")

        list(_readers.map(read_share, range(0, len(indices), rows_per_reader)))


def _advise_random_access(x: Tensor) -> None:
    """Or the kernel would read megabytes around each row."""
    start = x.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = x.data_ptr() + x.nbytes - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_RANDOM)


def temporary_file_bytes(num_rows: int, width: int) -> Tensor:
    """uint8 [num_rows, width], in a file in TMPDIR that lasts as long as the tensor."""
    num_bytes = num_rows * width
    with tempfile.TemporaryFile() as file:
        try:
            os.posix_fallocate(file.fileno(), 0, num_bytes)
        except OSError as error:
            raise StartupError(
                f"cannot write {num_bytes / 2**30:.1f} GiB of Engram's tables "
                f"to {tempfile.gettempdir()}: {error.strerror}"
            ) from None
        memory = mmap.mmap(file.fileno(), num_bytes)
    return torch.frombuffer(memory, dtype=torch.uint8).view(num_rows, width)
