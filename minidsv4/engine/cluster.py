"""How a process finds its device and the other ranks. `serve` and `torchrun` both tell it through the environment."""

import contextlib
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.errors import StartupError

# A rank may wait long for another's download. The front end notices a hang, and a dead rank's sockets close.
PATIENCE = timedelta(days=10_000)


def local_ranks(options: EngineOptions) -> int:
    return min(options.tensor_parallel_size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was asked for, but PyTorch sees no GPU")
    return torch.device("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")


def join(options: EngineOptions, device: torch.device) -> TensorParallelGroup:
    size, gpu = options.tensor_parallel_size, device.type == "cuda"
    if size == 1:
        return TensorParallelGroup()
    if os.environ.get("WORLD_SIZE") != str(size):
        raise StartupError(
            f"--tensor-parallel-size {size} needs as many processes, from `minidsv4 serve` or torchrun"
        )
    nccl = options.distributed_backend == "nccl" or (options.distributed_backend == "auto" and gpu)
    if nccl and (gpus := torch.cuda.device_count() * gpu) < local_ranks(options):
        raise StartupError(
            f"NCCL needs a GPU for each of this machine's {local_ranks(options)} ranks, but has {gpus}"
        )
    if gpu and not nccl and not options.enforce_eager:
        raise StartupError("CUDA graphs cannot hold gloo's collectives: pass --enforce-eager")
    if gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if local_ranks(options) == size:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if not dist.is_initialized():
        meeting = os.environ.get("MINIDSV4_RENDEZVOUS", "env://")
        dist.init_process_group("gloo", meeting, PATIENCE, size, int(os.environ["RANK"]))
    devices = dist.new_group(backend="nccl" if nccl else "gloo", timeout=PATIENCE)
    return TensorParallelGroup(dist.get_rank(), size, devices, dist.group.WORLD)


def watch(ranks: TensorParallelGroup, on_death: Callable[[int], None]) -> None:
    """Each rank listens to the next, which never speaks. A rank that waits on its GPU would not notice a death."""

    def listen(group: Any, neighbour: int) -> None:
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.empty(1), neighbour, group)
        on_death(neighbour)

    if ranks.cpu_group:
        arguments = (
            dist.new_group(backend="gloo", timeout=PATIENCE),
            (ranks.rank + 1) % ranks.world_size,
        )
        threading.Thread(target=listen, args=arguments, daemon=True).start()
