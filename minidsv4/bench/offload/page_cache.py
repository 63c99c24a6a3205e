"""Drops a memory-mapped file from Linux's page cache, so that the next reads go to the disk."""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidsv4.bench.results import CaseError

MS_SYNC = 4  # these two from <sys/mman.h>
MADV_PAGEOUT = 21
MAX_CACHED_SHARE = 0.01  # of a file that counts as cold


def make_cold(mapped: NDArray[np.uint8]) -> None:
    """`posix_fadvise` would not do: it leaves the pages that a process has mapped."""
    _call_on_pages("msync", mapped, MS_SYNC)  # Unwritten pages cannot be dropped.
    # Linux lists the last pages that a core has read with that core, and only it can drop them.
    cores = os.sched_getaffinity(0)
    try:
        for core in cores:
            os.sched_setaffinity(0, {core})
            _call_on_pages("madvise", mapped, MADV_PAGEOUT)
    finally:
        os.sched_setaffinity(0, cores)
    share = cached_share(mapped)
    if share > MAX_CACHED_SHARE:
        raise CaseError(f"{share:.0%} of a table stays in memory: is TMPDIR on a disk?")


def cached_share(mapped: NDArray[np.uint8]) -> float:
    flags = np.zeros(len(_pages(mapped)), np.uint8)
    _call_on_pages("mincore", mapped, ctypes.c_void_p(flags.ctypes.data))
    return float(np.mean(flags & 1))


def file_system_of(folder: Path) -> str:
    """Its type, such as ext4. Of the mounts that hold the folder, the last hides the others."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    folder = folder.resolve()
    return [kind for _, point, kind, *_ in mounts if folder.is_relative_to(point)][-1]


def _pages(mapped: NDArray[np.uint8]) -> range:
    """Their addresses."""
    address = mapped.ctypes.data
    return range(address - address % mmap.PAGESIZE, address + mapped.nbytes, mmap.PAGESIZE)


def _call_on_pages(name: str, mapped: NDArray[np.uint8], argument: Any) -> None:
    pages = _pages(mapped)
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    if function(ctypes.c_void_p(pages.start), ctypes.c_size_t(pages.stop - pages.start), argument):
        raise CaseError(f"{name} failed on a table: {os.strerror(ctypes.get_errno())}")
