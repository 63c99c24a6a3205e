"""The front end's side of the engine's process: starts it, and routes its outputs to the open requests."""

import asyncio
import os
import pickle
import socket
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
from minidsv4.server.processes import Processes
from minidsv4.server.wire import HEADER, Abort, Add, Stats, Stop, pack


class Job:
    """The engine requests of one HTTP request, and their outputs that it has yet to read."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.unread: list[Output] = []
        self.changed = asyncio.Event()


class EngineClient:
    def __init__(self, options: ServerOptions, engine: EngineOptions) -> None:
        self.options, self.engine = options, engine
        self.jobs: dict[int, Job] = {}  # by request id
        self.next_id = 0
        self.stats = Stats()
        self.failure: str | None = None
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.processes = Processes(engine, theirs)

    async def start(self) -> tuple[Limits, ModelConfig]:
        self.reader, self.writer = await asyncio.open_connection(sock=self.channel)
        self.writer.write(pack(self.engine))
        self.ended, answer = (
            asyncio.create_task(self.processes.first_end()),
            asyncio.create_task(self._receive()),
        )
        await asyncio.wait([self.ended, answer], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([answer], timeout=1)  # rank 0 may know the cause
        if not answer.done() or answer.exception():
            raise StartupError(await self.ended)
        if isinstance(answer.result(), StartupError):
            raise answer.result()
        return answer.result()

    async def stop(self) -> None:
        """Ranks on other machines must be told, or they would take the end for a failure."""
        if "RANK" in os.environ:
            self.writer.write(pack(Stop()))
            await asyncio.wait([self.ended], timeout=2)

    def close(self) -> None:
        self.processes.kill()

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
            self.fail(await self.ended)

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
            raise HTTPException(
                429, f"the queue is full: {len(self.jobs)} requests are open", {"Retry-After": "1"}
            )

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
        self._send_abort(
            [output.request_id for output in outputs if output.request_id not in self.jobs]
        )
        for output in outputs:
            if job := self.jobs.get(output.request_id):
                job.unread.append(output)
                job.changed.set()
                if output.finish_reason:
                    del self.jobs[output.request_id]

    async def _receive(self) -> Any:
        header = await self.reader.readexactly(HEADER.size)
        return pickle.loads(await self.reader.readexactly(*HEADER.unpack(header)))
