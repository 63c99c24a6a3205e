"""Makes glibc give freed memory back. It would keep each thread's largest use of it for good."""

import asyncio
import ctypes
import platform

M_MMAP_THRESHOLD = -3  # from <malloc.h>
TRIM_SECONDS = 5


async def release_freed_memory_forever() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # A large buffer then has its own mapping, and goes back as soon as it is freed.
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)
    while True:
        await asyncio.sleep(TRIM_SECONDS)
        # The small pieces of a large body leave holes between longer-lived ones.
        libc.malloc_trim(0)
