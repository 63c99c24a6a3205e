"""The processes that share one model. Each runs the same engine on the same requests, with its part of the weights."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Without groups, nothing is exchanged. Tensors go through the device's stream, so graphs can hold that."""

    rank: int = 0
    size: int = 1
    devices: Any = None  # the process group for tensors
    hosts: Any = None  # and the one for Python objects

    def own(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.devices:
            dist.all_reduce(x, group=self.devices)
        return x

    def side_by_side(self, x: Tensor) -> Tensor:
        """Every rank's columns."""
        if not self.devices:
            return x
        dist.all_gather_into_tensor(every := x.new_empty(self.size * len(x), x.shape[1]), x, group=self.devices)
        return every.view(self.size, *x.shape).transpose(0, 1).flatten(1)

    def agreed(self, x: Tensor) -> Tensor:
        """Rank 0's, in place. For what steers the steps, where a last bit's difference would part the ranks."""
        if self.devices:
            dist.broadcast(x, 0, group=self.devices)
        return x

    def announced(self, value: T) -> T:
        """Rank 0's."""
        values = [value]
        if self.hosts:
            dist.broadcast_object_list(values, 0, group=self.hosts)
        return values[0]

    def least(self, number: int) -> int:
        numbers = torch.tensor(number)
        if self.hosts:
            dist.all_reduce(numbers, dist.ReduceOp.MIN, group=self.hosts)
        return int(numbers)
