"""The front end's handle on the engine: it submits requests, and routes their outputs back."""

import asyncio
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Limits, Output
from minidsv4.errors import StartupError
from minidsv4.server import ipc
from minidsv4.server.countdown import Countdown
from minidsv4.server.engine_processes import EngineProcesses
from minidsv4.server.options import ServerOptions


@dataclass(eq=False)
class RequestGroup:
    """The engine requests of one HTTP request, and the outputs that it has yet to read."""

    request_ids: range
    unread_outputs: list[Output] = field(default_factory=list)
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)  # set by an output or a failure


class EngineClient:
    """Starts the engine's processes, and talks to rank 0. Use it from the event loop only."""

    def __init__(self, options: ServerOptions, engine_options: EngineOptions) -> None:
        self.options = options
        self.stats = ipc.EngineStats()  # from the latest report
        self.failure: str | None = None  # why no request can be served any more
        self._open_requests: dict[int, RequestGroup] = {}  # by request id
        self._next_request_id = 0
        self._socket, engine_socket = socket.socketpair()
        with engine_socket:
            self.processes = EngineProcesses(engine_options, engine_socket, options.grammar_timeout)

    async def wait_until_ready(self) -> Limits:
        """Wait for the model to load. Raises a `StartupError` if a rank fails or dies first."""
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._first_exit = asyncio.create_task(self.processes.wait_for_first_exit())
        first_frame = asyncio.create_task(self._receive_frame())
        await asyncio.wait([self._first_exit, first_frame], return_when=asyncio.FIRST_COMPLETED)
        # Even if a rank has died, rank 0 may be about to report the cause.
        await asyncio.wait([first_frame], timeout=1)
        if not first_frame.done() or first_frame.exception():
            raise StartupError(await self._first_exit)
        message = ipc.STARTUP_DECODER.decode(first_frame.result())
        if isinstance(message, ipc.StartupFailed):
            raise message.error()
        return message.limits

    async def run_output_loop(self) -> None:
        """Route the engine's outputs. Returns only when the engine has died or hung."""
        step_timeout = self.options.step_timeout
        try:
            async with asyncio.timeout(None) as timeout:
                watchdog = Countdown(step_timeout, on_expiry=lambda: timeout.reschedule(0))
                with closing(watchdog):
                    await self._route_reports(watchdog)
        except TimeoutError:
            self.fail(f"the engine has hung: no step for {step_timeout:g} seconds")
        except (EOFError, OSError):
            self.fail(await self._first_exit)

    async def _route_reports(self, watchdog: Countdown) -> None:
        while True:
            report = ipc.REPORT_DECODER.decode(await self._receive_frame())
            watchdog.restart()
            self.stats = report.stats
            self._route_outputs(report.outputs())

    async def announce_shutdown(self) -> None:
        """Ranks that torchrun started must be told, or they would take the end for a failure."""
        if "RANK" in os.environ:
            self._send(ipc.Shutdown())
            await asyncio.wait([self._first_exit], timeout=2)

    def close(self) -> None:
        self.processes.kill()

    def fail(self, cause: str) -> None:
        """Answer every open and future request with 503. The first cause is the one reported."""
        self.failure = self.failure or cause
        for group in self._open_requests.values():
            group.wakeup.set()

    def check_health(self) -> None:
        if self.failure:
            raise HTTPException(503, self.failure)

    def check_capacity(self) -> None:
        """Raise 503 or 429 unless another request can be submitted."""
        self.check_health()
        num_open = len(self._open_requests)
        if num_open >= self.options.max_open_requests:
            raise HTTPException(
                429, f"the queue is full: {num_open} requests are open", {"Retry-After": "1"}
            )

    @contextmanager
    def submit(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[RequestGroup]:
        """Add `params.n` requests for each prompt, and abort those left at the end of the block."""
        self.check_capacity()
        first_request_id = self._next_request_id
        self._next_request_id += len(prompts) * params.n
        group = RequestGroup(range(first_request_id, self._next_request_id))
        self._open_requests |= dict.fromkeys(group.request_ids, group)
        try:
            caller = first_request_id
            self._send(ipc.AddRequests.create(first_request_id, prompts, params, caller))
            yield group
        finally:
            self.abort(group.request_ids)

    async def wait_for_outputs(self, group: RequestGroup) -> list[Output]:
        """All of the group's outputs since the last call, as soon as there is one."""
        self.check_health()
        await group.wakeup.wait()
        self.check_health()
        group.wakeup.clear()
        outputs = group.unread_outputs
        group.unread_outputs = []
        return outputs

    def abort(self, request_ids: Iterable[int]) -> None:
        """Abort those of the requests that are still open."""
        open_ids = [request_id for request_id in request_ids if request_id in self._open_requests]
        for request_id in open_ids:
            del self._open_requests[request_id]
        if open_ids and not self.failure:
            self._send(ipc.AbortRequests(open_ids))

    def _route_outputs(self, outputs: list[Output]) -> None:
        for output in outputs:
            group = self._open_requests.get(output.request_id)
            if group is None:
                continue  # It has been aborted.
            group.unread_outputs.append(output)
            group.wakeup.set()
            if output.finish_reason:
                del self._open_requests[output.request_id]

    def _send(self, command: ipc.Command) -> None:
        self._writer.write(ipc.encode_frame(command))

    async def _receive_frame(self) -> bytes:
        prefix = await self._reader.readexactly(ipc.LENGTH_PREFIX.size)
        (length,) = ipc.LENGTH_PREFIX.unpack(prefix)
        return await self._reader.readexactly(length)
