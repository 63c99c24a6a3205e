"""Copies between host and device that make neither wait for the other."""

import dataclasses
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
    host = torch.from_numpy(np.asarray(values, dtype))
    if device.type != "cuda":
        return host
    return host.pin_memory().to(device, non_blocking=True)


class Download(Generic[Tree]):
    """Starts copying at once. `wait` waits for these tensors, and not for later steps."""

    def __init__(self, tensors: Tree, device: torch.device) -> None:
        self.tensors = map_tensors(lambda x: x.to("cpu", non_blocking=True, copy=True), tensors)
        self.done = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> Tree:
        if self.done:
            self.done.synchronize()
        return self.tensors
