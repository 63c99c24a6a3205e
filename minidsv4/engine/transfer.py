"""Copies between host and device that make neither wait for the other."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Tree = TypeVar("Tree")


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """Apply a function to each tensor in nested dataclasses and tuples, and to its peers."""
    mapped: Any = tree
    if isinstance(tree, Tensor):
        mapped = function(tree, *others)
    elif isinstance(tree, tuple):
        peers = zip(tree, *cast(Any, others), strict=True)
        mapped = tuple(map_tensors(function, *items) for items in peers)
    elif dataclasses.is_dataclass(tree):
        fields = {
            name: map_tensors(function, value, *(getattr(other, name) for other in others))
            for name, value in vars(tree).items()
        }
        mapped = cast(Any, type(tree))(**fields)
    return cast(Tree, mapped)


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    return _staging_tensor(np.asarray(values, dtype), device).to(device, non_blocking=True)


def upload_into(target: Tensor, values: np.ndarray) -> None:
    target.copy_(_staging_tensor(values, target.device), non_blocking=True)


def _staging_tensor(values: np.ndarray, destination: torch.device) -> Tensor:
    """Only a copy from pinned memory lets the host go on at once."""
    host = torch.from_numpy(values)
    return host.pin_memory() if destination.type == "cuda" else host


@functools.cache
def _download_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Download(Generic[Tree]):
    """Starts copying at once, alongside the next step, which must not overwrite the tensors.

    `wait` waits for these tensors, and not for later steps.
    """

    def __init__(self, tensors: Tree, device: torch.device) -> None:
        self.tensors = tensors
        self.done: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._sources = tensors  # or the allocator would give their memory to the next step
            stream = _download_stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.tensors = map_tensors(lambda x: x.to("cpu", non_blocking=True), tensors)
            self.done = stream.record_event()

    def wait(self) -> Tree:
        if self.done:
            self.done.synchronize()
        return self.tensors
