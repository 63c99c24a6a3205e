"""The front end's side of the engine's process: starts it, and routes its outputs to the open requests."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException

from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.request import Limits, Output
from minidsv4.errors import StartupError
from minidsv4.server.options import ServerOptions
from minidsv4.server.wire import HEADER, Abort, Add, Stats, pack


class Job:
    """The engine requests of one HTTP request, and their outputs that it has yet to read."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.unread: list[Output] = []
        self.changed = asyncio.Event()


class EngineClient:
    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.jobs: dict[int, Job] = {}  # by request id
        self.next_id = 0
        self.stats = Stats()
        self.failure: str | None = None
        self.channel, theirs = socket.socketpair()
        # The engine finds its modules where this process does, and not in the working directory besides (-P).
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            command = [sys.executable, "-P", "-m", "minidsv4.server.worker", str(theirs.fileno())]
            self.process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])

    async def start(self, options: EngineOptions) -> tuple[Limits, ModelConfig]:
        self.reader, self.writer = await asyncio.open_connection(sock=self.channel)
        self.writer.write(pack(options))
        try:
            answer = await self._receive()
        except (EOFError, OSError):
            raise StartupError(f"the engine's process ended with status {self.process.wait()}") from None
        if isinstance(answer, StartupError):
            raise answer
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    async def listen(self) -> None:
        """Returns only when the engine has died or hung."""
        try:
            while True:
                async with asyncio.timeout(self.options.step_timeout):
                    outputs, self.stats = await self._receive()
                self._route([Output(*fields) for fields in outputs])
        except TimeoutError:
            self.fail(f"the engine has hung: no step for {self.options.step_timeout:g} seconds")
        except (EOFError, OSError):
            self.fail("the engine's process has died")

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        for job in self.jobs.values():
            job.changed.set()

    def check_health(self) -> None:
        if self.failure:
            raise HTTPException(503, self.failure)

    def check_room(self) -> None:
        self.check_health()
        if len(self.jobs) >= self.options.max_open_requests:
            raise HTTPException(429, f"the queue is full: {len(self.jobs)} requests are open", {"Retry-After": "1"})

    @contextmanager
    def submit(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[Job]:
        """Whatever still runs when the block is left is aborted."""
        self.check_room()
        job = Job(range(self.next_id, self.next_id + len(prompts) * params.n))
        self.next_id = job.ids.stop
        self.jobs |= dict.fromkeys(job.ids, job)
        self.writer.write(pack(Add(job.ids.start, prompts, params)))
        try:
            yield job
        finally:
            self.abort(list(job.ids))

    async def read(self, job: Job) -> list[Output]:
        self.check_health()
        await job.changed.wait()
        self.check_health()
        job.changed.clear()
        outputs, job.unread = job.unread, []
        return outputs

    def abort(self, ids: list[int]) -> None:
        self._send_abort([request_id for request_id in ids if self.jobs.pop(request_id, None)])

    def _send_abort(self, ids: list[int]) -> None:
        if ids and not self.failure:
            self.writer.write(pack(Abort(ids)))

    def _route(self, outputs: list[Output]) -> None:
        # An abort can overtake a request whose grammar was still compiling.
        self._send_abort([output.request_id for output in outputs if output.request_id not in self.jobs])
        for output in outputs:
            if job := self.jobs.get(output.request_id):
                job.unread.append(output)
                job.changed.set()
                if output.finish_reason:
                    del self.jobs[output.request_id]

    async def _receive(self) -> Any:
        header = await self.reader.readexactly(HEADER.size)
        return pickle.loads(await self.reader.readexactly(*HEADER.unpack(header)))
