"""How a process finds the other ranks. `serve` and `torchrun` tell it through the environment."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from minidsv4.configs.options import EngineOptions
from minidsv4.distributed import TensorParallelGroup
from minidsv4.errors import StartupError

log = logging.getLogger(__name__)

# Once all ranks have met, one may wait long for another's download. The front end notices a hang,
# and a dead rank's sockets close.
NO_TIMEOUT = timedelta(days=10_000)


def num_local_ranks(options: EngineOptions) -> int:
    return min(options.tensor_parallel_size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def join_ranks(options: EngineOptions, device: torch.device) -> TensorParallelGroup:
    world_size = options.tensor_parallel_size
    if world_size == 1:
        return TensorParallelGroup()
    if os.environ.get("WORLD_SIZE") != str(world_size):
        raise StartupError(
            f"--tensor-parallel-size {world_size} needs as many processes, "
            "from `minidsv4 serve` or torchrun"
        )
    backend = _choose_backend(options, device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if num_local_ranks(options) == world_size:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    # As other engines do: NCCL's registration of buffers is not needed for captured collectives.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if not dist.is_initialized():
        rank = int(os.environ["RANK"])
        store = _meet(rank, world_size, options.distributed_timeout_seconds)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=NO_TIMEOUT
        )
    device_group = dist.new_group(backend=backend, timeout=NO_TIMEOUT)
    return TensorParallelGroup(dist.get_rank(), world_size, device_group, dist.group.WORLD)


def _meet(rank: int, world_size: int, seconds: int) -> dist.Store:
    """Returns the ranks' shared store, once all of them have reached it."""
    log.info("Waiting up to %d seconds for all %d ranks to arrive", seconds, world_size)
    timeout = timedelta(seconds=seconds)
    remedy = f"within {seconds} seconds (--distributed-timeout-seconds)"
    url = os.environ.get("MINIDSV4_RENDEZVOUS", "env://")
    try:
        store, _, _ = next(dist.rendezvous(url, rank, world_size, timeout=timeout))
    except (RuntimeError, ValueError) as error:
        cause, _, _ = str(error).partition("\n")
        raise StartupError(f"the {world_size} ranks did not meet {remedy}: {cause}") from None

    keys = [f"minidsv4/arrived/{other}" for other in range(world_size)]
    store.set(keys[rank], "")
    try:
        store.wait(keys, timeout)
    except RuntimeError:
        missing = [str(other) for other, key in enumerate(keys) if not store.check([key])]
        raise StartupError(f"rank {', '.join(missing)} did not arrive {remedy}") from None
    return store


def wait_for_ranks(tp: TensorParallelGroup, task: str) -> None:
    """This rank has done the task. Say so, since the others may take much longer."""
    if not tp.cpu_group:
        return
    log.info("Waiting for the other ranks to %s", task)
    try:
        tp.barrier()
    except RuntimeError:
        raise StartupError(f"another rank ended before it could {task}") from None


def _choose_backend(options: EngineOptions, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    backend = options.distributed_backend
    if backend == "auto":
        backend = "nccl" if on_gpu else "gloo"
    num_gpus = torch.cuda.device_count() if on_gpu else 0
    if backend == "nccl" and num_gpus < num_local_ranks(options):
        raise StartupError(
            f"NCCL needs a GPU for each of this machine's {num_local_ranks(options)} ranks, "
            f"but has {num_gpus}"
        )
    if backend == "gloo" and on_gpu and not options.enforce_eager:
        raise StartupError("CUDA graphs cannot hold gloo's collectives: pass --enforce-eager")
    return backend


def watch_ranks(tp: TensorParallelGroup, on_death: Callable[[int], None]) -> None:
    """A rank that waits on its GPU would not notice another's death.

    So each has a thread receive from the next rank, which never sends: it returns when that dies.
    """
    if not tp.cpu_group:
        return
    group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
    next_rank = (tp.rank + 1) % tp.world_size

    def listen() -> None:
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.empty(1), next_rank, group)
        on_death(next_rank)

    threading.Thread(target=listen, daemon=True).start()
