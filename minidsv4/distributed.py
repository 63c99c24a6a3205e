"""Tensor parallelism: each rank runs the same engine on the same requests, with its own shard."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from minidsv4.kernels.invariance import is_batch_invariant
from minidsv4.kernels.ops.collectives import sum_over_ranks

Message = TypeVar("Message")

# Up to this size, a second collective's latency should cost more than the bytes that it saves.
MAX_GATHERED_BYTES = 256 << 10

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
        """The sum over the ranks of x, which may be overwritten. Floats are [rows, columns]."""
        if not self.device_group:
            return x
        if is_batch_invariant() and x.is_floating_point():
            return self._all_reduce_in_rank_order(x)
        dist.all_reduce(x, group=self.device_group)
        return x

    def _all_reduce_in_rank_order(self, x: Tensor) -> Tensor:
        """A library's order of additions follows the tensor's size, and an element's place in it.

        So here its collectives only move data. Both ways give the same bits.
        """
        num_rows, num_columns = x.shape
        if x.nbytes <= MAX_GATHERED_BYTES or num_columns % self.world_size:
            return sum_over_ranks(self._all_gather(x))
        # Each rank adds up one share of the elements, which moves as many bytes as a ring does.
        shares = x.view(self.world_size, num_rows, -1)
        received = torch.empty_like(shares)
        dist.all_to_all_single(received, shares, group=self.device_group)
        return self._all_gather(sum_over_ranks(received)).view(x.shape)

    def all_gather_columns(self, x: Tensor) -> Tensor:
        """From [rows, columns] on each rank to [rows, world_size * columns]."""
        if not self.device_group:
            return x
        return self._all_gather(x).transpose(0, 1).flatten(1)

    def _all_gather(self, x: Tensor) -> Tensor:
        """From [rows, columns] on each rank to [world_size, rows, columns]."""
        gathered = x.new_empty(self.world_size, *x.shape)
        _all_gather_single(gathered.flatten(0, 1), x, group=self.device_group)
        return gathered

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
