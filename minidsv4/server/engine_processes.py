"""Starts and watches the engine's processes on this machine."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile

from minidsv4.configs.options import EngineOptions
from minidsv4.server.ipc import to_ascii_json

POLL_SECONDS = 0.2
# -P keeps the working directory off the module path, which is then exactly the front end's.
RUN_MODULE = [sys.executable, "-P", "-m"]
WORKER_MODULE = "minidsv4.server.worker"
# How long PyTorch's threads spin for each other before they sleep. With OpenMP's 300,000, one core
# that is busy with a client's large body makes an engine on the CPU ten times slower.
THREAD_SPINS = 10_000


def _worker_environment(rank: int, num_ranks: int, rendezvous_fd: int) -> dict[str, str]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment.setdefault("GOMP_SPINCOUNT", str(THREAD_SPINS))
    if num_ranks == 1:
        return environment
    threads_per_rank = max(1, (os.cpu_count() or 1) // num_ranks)
    environment.setdefault("OMP_NUM_THREADS", str(threads_per_rank))
    return environment | {
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "MINIDSV4_RENDEZVOUS": f"file:///dev/fd/{rendezvous_fd}",
    }


class EngineProcesses:
    """One process for each rank, or for rank 0 alone if torchrun has started the others."""

    def __init__(
        self,
        options: EngineOptions,
        engine_socket: socket.socket,
        compile_seconds: float,
        leader_module: str = WORKER_MODULE,
    ) -> None:
        """Rank 0 runs `leader_module`, and inherits `engine_socket`, its end of the connection.

        On Linux, the ranks are killed when the calling thread ends.
        """
        num_ranks = 1 if "RANK" in os.environ else options.tensor_parallel_size
        self.by_rank: list[subprocess.Popen[bytes]] = []
        # The ranks meet through a file, which needs no port and has no name to leave behind.
        with tempfile.TemporaryFile() as rendezvous:
            for rank in range(num_ranks):
                module = leader_module if rank == 0 else WORKER_MODULE
                command = [*RUN_MODULE, module, to_ascii_json(options)]
                inherited_fds = [rendezvous.fileno()]
                if rank == 0:
                    command += [str(engine_socket.fileno()), str(compile_seconds)]
                    inherited_fds.append(engine_socket.fileno())
                environment = _worker_environment(rank, num_ranks, rendezvous.fileno())
                process = subprocess.Popen(command, env=environment, pass_fds=inherited_fds)
                self.by_rank.append(process)

    async def wait_for_first_exit(self) -> str:
        """Wait until a process has ended, and say which and how."""
        while self.all_alive():
            await asyncio.sleep(POLL_SECONDS)
        return self.describe_exit()

    def all_alive(self) -> bool:
        return all(process.poll() is None for process in self.by_rank)

    def describe_exit(self) -> str:
        """Which process has ended, and how."""
        # A killed rank has a negative status, so it is blamed before those that then gave up.
        status, rank = min(
            (process.returncode, rank)
            for rank, process in enumerate(self.by_rank)
            if process.poll() is not None
        )
        of_rank = f" of rank {rank}" if len(self.by_rank) > 1 else ""
        return f"the engine's process{of_rank} has died with status {status}"

    def kill(self) -> None:
        # All are stopped first, or one that outlives another would report that as a failure.
        for process in self.by_rank:
            process.send_signal(signal.SIGSTOP)
        for process in self.by_rank:
            process.kill()
        for process in self.by_rank:
            process.wait()
