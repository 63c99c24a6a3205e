"""Overlap of independent operations on the GPU."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor


class SideStream:
    """A CUDA stream for work that runs while the main stream goes on.

    It forks only while a CUDA graph is captured. In an eager step the host is the limit, and its
    time for two more events is worth more than the overlap, so the work simply runs in order.
    Work that takes milliseconds is worth them, and asks for `forks_eagerly`.
    """

    def __init__(self, forks_eagerly: bool = False) -> None:
        self._forks_eagerly = forks_eagerly
        # Held until the join: the allocator would give their memory to the main stream's next work.
        self._inputs: list[Tensor] = []

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    @contextlib.contextmanager
    def fork(self, *inputs: Tensor) -> Iterator[None]:
        """Run the block after all work so far. Its results may be read only after `join`.

        `inputs` are the temporaries that the block reads.
        """
        on_gpu = inputs[0].is_cuda
        if not (on_gpu and (self._forks_eagerly or torch.cuda.is_current_stream_capturing())):
            yield
            return
        self._inputs += inputs
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Make the current stream wait for whatever was forked since the last join."""
        if self._inputs:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._inputs.clear()
