"""An engine's process, one for each rank: `python -m minidsv4.server.worker OPTIONS [SOCKET_FD]`.

Rank 0, the leader, has a socket to the front end. Before each step it broadcasts the commands that
it has received, so that every rank's engine gets the same calls in the same order. Reading, writing
and compiling grammars happen in threads, and no step waits for them.
"""

import contextlib
import ctypes
import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

import msgspec

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Output
from minidsv4.errors import RequestError, StartupError
from minidsv4.server import ipc
from minidsv4.server.options import configure_logging

log = logging.getLogger("minidsv4.worker")

PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
HEARTBEAT_SECONDS = 1


def _leave_shutdown_to_parent() -> None:
    # A terminal or a service manager signals every process, but the front end still needs the
    # engine to finish its open requests.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    if sys.platform == "linux":
        # The kernel then kills this process when its parent dies, even if it has hung.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _exit_with_error(cause: str) -> NoReturn:
    log.error("Rank %s stops: %s", os.environ.get("RANK", 0), cause)
    os._exit(1)


class Worker:
    """One rank's engine, driven by rank 0's commands."""

    def __init__(
        self, options: EngineOptions, requeue: Callable[[ipc.Command], None] | None = None
    ) -> None:
        """On rank 0, `requeue` puts a command back into the queue once its grammar is compiled."""
        _leave_shutdown_to_parent()
        # Importing torch takes seconds, so it comes after the signals are set.
        from minidsv4.engine.engine import Engine
        from minidsv4.engine.startup.cluster import watch_ranks

        self._requeue = requeue
        self._shutting_down = False
        self.engine = Engine(options)
        watch_ranks(self.engine.tp, self._on_rank_lost)
        gc.freeze()  # Otherwise each full collection walks all of torch, between two steps.

    def step(self, commands: list[ipc.Command]) -> list[Output]:
        """Execute rank 0's `commands`, and run one step. The other ranks pass an empty list."""
        outputs = []
        for command in self.engine.tp.broadcast_message(commands, list[ipc.Command]):
            match command:
                case ipc.AddRequests():
                    try:
                        self._add_requests(command)
                    except RequestError as error:
                        request_id = command.first_request_id
                        outputs.append(Output(request_id, cached_tokens=0, error=str(error)))
                case ipc.AbortRequests():
                    for request_id in command.request_ids:
                        self.engine.abort(request_id)
                case ipc.Shutdown():
                    self._shut_down()
        return outputs + self.engine.step()

    def stats(self) -> ipc.EngineStats:
        scheduler = self.engine.scheduler
        counters = self.engine.counters
        return ipc.EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            pages_in_use=self.engine.cache.pages_in_use,
            preemptions=scheduler.preemptions,
            steps=counters.steps,
            rows_skipped_by_replay=counters.rows_skipped_by_replay,
            drafts=counters.drafts,
            accepted_tokens=counters.accepted_tokens,
        )

    def _add_requests(self, command: ipc.AddRequests) -> None:
        params = command.sampling_params()
        if params.grammar is not None and not command.grammar_compiled:
            self._compile_and_requeue(params.grammar, command)
            return
        request_id = command.first_request_id
        for prompt in command.prompts:
            for choice in range(params.n):
                self.engine.add(request_id, prompt, params, choice)
                request_id += 1

    def _compile_and_requeue(self, grammar: str, command: ipc.AddRequests) -> None:
        """Every rank compiles in the background. Rank 0 decides when the requests are added."""
        compilation = self.engine.grammars.compile(grammar)
        requeue = self._requeue
        if requeue:
            compiled_command = msgspec.structs.replace(command, grammar_compiled=True)
            compilation.add_done_callback(lambda _: requeue(compiled_command))

    def _shut_down(self) -> NoReturn:
        self._shutting_down = True
        self.engine.tp.barrier()  # After this, each rank knows that the others leave on purpose.
        os._exit(0)

    def _on_rank_lost(self, rank: int) -> None:
        if not self._shutting_down:
            _exit_with_error(f"rank {rank} is gone")


class FrontEndConnection:
    """Rank 0's end of the socket pair, with one thread for reading and one for writing."""

    def __init__(self, engine_socket: socket.socket) -> None:
        self._socket = engine_socket
        self.commands: SimpleQueue[ipc.Command] = SimpleQueue()
        self._outgoing_frames: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._read_loop, daemon=True).start()
        threading.Thread(target=self._write_loop, daemon=True).start()

    def take_commands(self, wait: bool) -> list[ipc.Command]:
        """The commands that have arrived. If there is none, `wait` until the next heartbeat."""
        commands = [self.commands.get() for _ in range(self.commands.qsize())]
        if wait and not commands:
            with contextlib.suppress(Empty):
                commands.append(self.commands.get(timeout=HEARTBEAT_SECONDS))
        return commands

    def send(self, message: ipc.Message) -> None:
        self._outgoing_frames.put(ipc.encode_frame(message))

    def _read_loop(self) -> None:
        try:
            with self._socket.makefile("rb") as stream:
                while prefix := stream.read(ipc.LENGTH_PREFIX.size):
                    (length,) = ipc.LENGTH_PREFIX.unpack(prefix)
                    self.commands.put(ipc.COMMAND_DECODER.decode(stream.read(length)))
        finally:
            os._exit(0)  # The front end is gone.

    def _write_loop(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._socket.sendall(self._outgoing_frames.get())


def run_leader(options: EngineOptions, engine_socket: socket.socket) -> None:
    """Rank 0's loop. It returns only if the engine cannot start."""
    front_end = FrontEndConnection(engine_socket)
    try:
        worker = Worker(options, requeue=front_end.commands.put)
    except StartupError as error:
        # The process ends next, so this cannot be left to the writing thread.
        engine_socket.sendall(ipc.encode_frame(ipc.StartupFailed.create(error)))
        return
    front_end.send(ipc.EngineReady(worker.engine.limits))
    while True:
        commands = front_end.take_commands(wait=not worker.engine.busy)
        outputs = worker.step(commands)
        front_end.send(ipc.StepReport.create(outputs, worker.stats()))


def run_follower(options: EngineOptions) -> NoReturn:
    """The loop of every other rank. Its outputs equal rank 0's, and are dropped."""
    logging.getLogger("minidsv4").setLevel(logging.WARNING)
    try:
        worker = Worker(options)
    except StartupError as error:
        _exit_with_error(str(error))
    while True:
        worker.step([])


def main() -> None:
    configure_logging()
    options = EngineOptions.model_validate(json.loads(sys.argv[1]))
    if len(sys.argv) > 2:
        run_leader(options, socket.socket(fileno=int(sys.argv[2])))
    else:
        run_follower(options)


if __name__ == "__main__":
    main()
