"""The only device branches: which twin of an operation runs, on which stream, and from which memory."""

import contextlib
import functools
import importlib
import mmap
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from minidsv4.errors import StartupError

P = ParamSpec("P")
T = TypeVar("T")


def runs_kernels(x: Tensor) -> bool:
    return x.is_cuda


@functools.cache
def kernel_of(twin: Callable[..., Any]) -> Any:
    """Imported on first use, so that a CPU needs no Triton."""
    return getattr(importlib.import_module(f"{twin.__module__}_triton"), twin.__name__)


def fused(twin: Callable[Concatenate[Tensor, P], T]) -> Callable[Concatenate[Tensor, P], T]:
    """On a GPU, run the function of the same name in the `_triton` module beside this one."""

    @functools.wraps(twin)
    def operation(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return (kernel_of(twin) if runs_kernels(x) else twin)(x, *args, **kwargs)

    return operation


@functools.cache
def _side_stream(job: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)


def beside(operation: Callable[..., T], x: Tensor, *args: Any) -> Callable[[], T]:
    """Start `operation(x, *args)` next to whatever follows. Call the result to wait for it.

    Only inside a graph: elsewhere the host's time for two more events is worth more than the overlap.
    """
    if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        result = operation(x, *args)
        return lambda: result
    stream = _side_stream(operation.__qualname__)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = operation(x, *args)

    def wait(_inputs_stay_allocated: Any = (x, args)) -> T:
        torch.cuda.current_stream().wait_stream(stream)
        return result

    return wait


def pinned(rows: int, width: int) -> Tensor:
    """Bytes in host memory that kernels can read in place. PyTorch's own pinning would round up to a power of two."""
    memory, runtime = mmap.mmap(-1, rows * width, mmap.MAP_PRIVATE), torch.cuda.cudart()
    with contextlib.suppress(OSError):  # large pages make scattered reads faster
        memory.madvise(mmap.MADV_HUGEPAGE)
    x = torch.frombuffer(memory, dtype=torch.uint8).view(rows, width)
    x.view(-1)[:: mmap.PAGESIZE].zero_()  # on all cores; the driver would fault the pages in on one
    if status := int(runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 0)):
        raise StartupError(
            f"cannot pin {x.nbytes / 2**30:.1f} GiB of host memory: CUDA error {status}"
        )
    weakref.finalize(x, runtime.cudaHostUnregister, x.data_ptr()).atexit = False
    return x
