"""The engine's processes on this machine: rank 0's, and unless torchrun started them, the other ranks'."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile

from minidsv4.configs.options import EngineOptions


class Processes:
    def __init__(self, options: EngineOptions, channel: socket.socket) -> None:
        size = 1 if "RANK" in os.environ else options.tensor_parallel_size
        self.all: list[subprocess.Popen[bytes]] = []
        # They find their modules where this process does, and not in the working directory besides (-P).
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with (
            tempfile.TemporaryFile() as meeting
        ):  # needs no port, and has no name that could be left behind
            for rank in range(size):
                if size > 1:
                    environment.setdefault(
                        "OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // size))
                    )
                    environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))
                    environment |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
                    environment["MINIDSV4_RENDEZVOUS"] = f"file:///dev/fd/{meeting.fileno()}"
                argument = options.model_dump_json() if rank else str(channel.fileno())
                files = [meeting.fileno()] + ([] if rank else [channel.fileno()])
                command = [sys.executable, "-P", "-m", "minidsv4.server.worker", argument]
                self.all.append(subprocess.Popen(command, env=environment, pass_fds=files))

    async def first_end(self) -> str:
        while not (
            ended := [
                (rank, own.returncode)
                for rank, own in enumerate(self.all)
                if own.poll() is not None
            ]
        ):
            await asyncio.sleep(0.2)
        rank, status = min(
            ended, key=lambda end: end[1]
        )  # one that was killed, before those that then gave up
        return f"the engine's process{f' of rank {rank}' * (len(self.all) > 1)} has died with status {status}"

    def kill(self) -> None:
        for process in self.all:
            process.kill()
        for process in self.all:
            process.wait()
