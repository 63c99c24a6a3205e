"""Tensor parallelism: each rank runs the same engine on the same requests, with its own shard."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

Message = TypeVar("Message")

# PyTorch 2.13 deprecates the old name, and 2.11 lacks the new one.
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class TensorParallelGroup:
    """Without process groups, every collective returns its input.

    Collectives on tensors run on the device's stream, so CUDA graphs can capture them.
    """

    rank: int = 0
    world_size: int = 1
    device_group: dist.ProcessGroup | None = None  # NCCL or gloo, for tensors
    cpu_group: dist.ProcessGroup | None = None  # gloo, for messages

    def shard(self, count: int) -> range:
        """This rank's share of `count` items."""
        start = count * self.rank // self.world_size
        stop = count * (self.rank + 1) // self.world_size
        return range(start, stop)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.device_group:
            dist.all_reduce(x, group=self.device_group)
        return x

    def all_gather_columns(self, x: Tensor) -> Tensor:
        """From [rows, columns] on each rank to [rows, world_size * columns]."""
        if not self.device_group:
            return x
        num_rows, num_columns = x.shape
        gathered = x.new_empty(self.world_size * num_rows, num_columns)
        _all_gather_single(gathered, x, group=self.device_group)
        by_rank = gathered.view(self.world_size, num_rows, num_columns)
        return by_rank.transpose(0, 1).flatten(1)

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's tensor, in place.

        Whatever steers later steps goes through here: ranks that differed in one last bit would
        go on with different tokens.
        """
        if self.device_group:
            dist.broadcast(x, 0, group=self.device_group)
        return x

    def broadcast_message(self, message: Message, kind: type[Message]) -> Message:
        """Rank 0's message, which the other ranks decode as a `kind`."""
        if not self.cpu_group:
            return message
        payload = bytearray(msgspec.msgpack.encode(message))
        size = torch.tensor(len(payload))
        dist.broadcast(size, 0, group=self.cpu_group)
        if self.rank > 0:
            payload = bytearray(int(size))
        dist.broadcast(torch.frombuffer(payload, dtype=torch.uint8), 0, group=self.cpu_group)
        return message if self.rank == 0 else msgspec.msgpack.decode(payload, type=kind)

    def min(self, number: int) -> int:
        """The least of the ranks' numbers."""
        least = torch.tensor(number)
        if self.cpu_group:
            dist.all_reduce(least, dist.ReduceOp.MIN, group=self.cpu_group)
        return int(least)

    def barrier(self) -> None:
        if self.cpu_group:
            dist.barrier(self.cpu_group)
