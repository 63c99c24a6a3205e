"""An engine whose ranks all run in processes of their own, which start as the server's do.

Rank 0 is not the caller. A collective cannot be interrupted, and under NCCL it waits for ever for a
dead rank. A process group would also claim the caller's environment and `torch.distributed`.
"""

import contextlib
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import msgspec
import safetensors.torch
from torch import Tensor

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Output
from minidsv4.engine.sampling.grammar_client import COMPILE_SECONDS
from minidsv4.engine.startup.loading import Weights
from minidsv4.errors import StartupError
from minidsv4.llm.answers import PromptGroup
from minidsv4.server import ipc, library_leader
from minidsv4.server.engine_processes import POLL_SECONDS, EngineProcesses
from minidsv4.server.library_leader import CheckWeights, RunStep, TakeTrace

LAST_WORDS_SECONDS = 2  # After another rank's death, rank 0 may be about to report the cause.


@dataclass(frozen=True)
class Exchange:
    message: bytes | None  # None only waits for rank 0's first message
    reply: SimpleQueue[bytes | None] = field(default_factory=SimpleQueue)  # None for a failure


class RankConnection:
    """The ranks' processes and the socket to rank 0, which one thread owns.

    Ctrl-C reaches only the main thread, so it cannot cut a message short. The ranks also need a
    thread that lives as long as they do, which the one that creates the `LLM` may not.
    """

    def __init__(self, options: EngineOptions) -> None:
        self._exchanges: SimpleQueue[Exchange | None] = SimpleQueue()
        self._closed = False
        self._failure = "the ranks have been stopped"
        self._thread = threading.Thread(target=self._run, args=[options], daemon=True)
        self._thread.start()

    def exchange(self, message: ipc.Message | None) -> bytes:
        """Send a message, and wait for its reply. Raises a `RuntimeError` if a rank has died."""
        if not self._thread.is_alive():
            raise RuntimeError("the ranks belong to the process that created this LLM")
        exchange = Exchange(None if message is None else msgspec.msgpack.encode(message))
        self._exchanges.put(exchange)
        reply = exchange.reply.get()
        if reply is None:
            raise RuntimeError(self._failure)
        return reply

    def close(self) -> None:
        self._closed = True
        self._exchanges.put(None)
        if threading.current_thread() is not self._thread:  # Any thread may collect garbage.
            self._thread.join()

    def _run(self, options: EngineOptions) -> None:
        exchange = self._exchanges.get()
        try:
            with contextlib.ExitStack() as stack:
                caller_socket, engine_socket = socket.socketpair()
                with engine_socket:
                    caller_socket.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                    engine_socket.setblocking(True)
                    connection = stack.enter_context(Connection(caller_socket.detach()))
                    processes = EngineProcesses(
                        options, engine_socket, COMPILE_SECONDS, library_leader.__name__
                    )
                    stack.callback(processes.kill)
                while exchange:
                    exchange.reply.put(self._transfer(exchange.message, connection, processes))
                    exchange = self._exchanges.get()
        except Exception as error:  # The caller waits, and gets whatever it was.
            self._failure = str(error)
        while exchange:
            exchange.reply.put(None)
            exchange = self._exchanges.get()

    def _transfer(
        self, message: bytes | None, connection: Connection, processes: EngineProcesses
    ) -> bytes:
        with contextlib.suppress(EOFError, OSError):
            if message is not None:
                connection.send_bytes(message)
            while processes.all_alive() and not self._closed:
                if connection.poll(POLL_SECONDS):
                    return connection.recv_bytes()
            if not self._closed and connection.poll(LAST_WORDS_SECONDS):
                return connection.recv_bytes()
        while not self._closed:
            if not processes.all_alive():
                raise RuntimeError(processes.describe_exit())
            time.sleep(POLL_SECONDS)  # A process's socket closes before it has ended.
        raise RuntimeError("the ranks have been stopped")


class RemoteEngine:
    """It has the methods of `LocalEngine`. Commands travel with the next step."""

    def __init__(self, connection: RankConnection) -> None:
        self._connection = connection
        self._commands: list[ipc.Command] = []
        self._folders = contextlib.ExitStack()  # of weights on their way to the ranks
        try:
            message = ipc.STARTUP_DECODER.decode(connection.exchange(None))
        except RuntimeError as error:
            raise StartupError(str(error)) from None
        if isinstance(message, ipc.StartupFailed):
            raise message.error()
        self.limits = message.limits

    def add(self, first_request_id: int, groups: list[PromptGroup], streamed: bool) -> None:
        request_id = first_request_id
        for group in groups:
            caller = request_id if streamed else first_request_id
            command = ipc.AddRequests.create(request_id, [group.token_ids], group.params, caller)
            self._commands.append(command)
            request_id += group.params.n

    def step(self) -> list[Output]:
        message = RunStep(self._commands)
        self._commands = []
        return ipc.REPORT_DECODER.decode(self._connection.exchange(message)).outputs()

    def take_trace(self, request_id: int, num_positions: int, num_logits: int) -> dict[str, Tensor]:
        message = TakeTrace(request_id, num_positions, num_logits)
        return safetensors.torch.load(self._connection.exchange(message))

    def abort(self, request_ids: Iterable[int]) -> None:
        self._commands.append(ipc.AbortRequests(list(request_ids)))

    def reset(self) -> None:
        self._commands = [ipc.Reset()]

    def prepare_weights(self, weights: Weights) -> str:
        """Returns a folder that rank 0 has checked."""
        if isinstance(weights, str):
            cause = self._connection.exchange(CheckWeights(os.fsencode(weights)))
            if cause:
                raise StartupError(os.fsdecode(cause))
            return weights
        # An interrupt must not remove the files under the ranks, so they stay until a load ends.
        folder = tempfile.TemporaryDirectory(prefix="minidsv4-")
        self._folders.push(folder)
        try:
            _save_tensors(weights, Path(folder.name, "model.safetensors"))
            return self.prepare_weights(folder.name)
        except StartupError:
            folder.cleanup()
            raise

    def load_weights(self, folder: Weights) -> None:
        assert isinstance(folder, str), "it comes from `prepare_weights`"
        self._commands.append(ipc.LoadWeights(os.fsencode(folder)))
        self.step()

    def release_weights(self) -> None:
        self._folders.close()


def _save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # The format refuses tensors that share memory, as tied weights do.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(copies, path)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:  # KeyError: for a dtype
        raise StartupError(f"cannot write the tensors to {path}: {error}") from None
