"""The engine's handles on the processes of `grammar_worker`. Only rank 0 has any."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from minidsv4.configs.model import ModelConfig
from minidsv4.engine.sampling import grammar_worker
from minidsv4.engine.sampling.grammar_worker import Compile, ComputeMasks, Reply
from minidsv4.errors import RequestError

COMPILE_SECONDS = 5.0  # of CPU time
MEMORY_LIMIT = f"{grammar_worker.MEMORY_BYTES >> 20} MiB"


class GrammarLimitError(RequestError):
    """A worker was ended while it compiled."""


class Grammars:
    """Starts workers, from any thread. The process that forks them starts with the first."""

    def __init__(self, tokenizer_folder: Path, config: ModelConfig) -> None:
        self._tokenizer_folder = tokenizer_folder
        self._config = config
        self._lock = threading.Lock()
        self._fork_server: subprocess.Popen[bytes] | None = None

    def start_worker(self) -> "GrammarProcess":
        engine_end, worker_end = socket.socketpair()
        with self._lock, worker_end:
            if self._fork_server is None or self._fork_server.poll() is not None:
                self._start_fork_server()
            socket.send_fds(self._control, [b"\0"], [worker_end.fileno()])
        return GrammarProcess(Connection(engine_end.detach()))

    def _start_fork_server(self) -> None:
        self._control, server_end = socket.socketpair()
        arguments = [server_end.fileno(), self._tokenizer_folder, self._config.vocab_size]
        arguments += self._config.eos_token_id
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TOKENIZERS_PARALLELISM": "false",  # A thread pool would not survive the forks.
        }
        with server_end:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_worker.__name__, *map(str, arguments)],
                env=environment,
                pass_fds=[server_end.fileno()],
                process_group=0,  # Ctrl-C is for the engine's caller to handle.
            )
        weakref.finalize(self, _stop_fork_server, self._fork_server, self._control)


def _stop_fork_server(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


class GrammarProcess:
    """The worker of one HTTP request or one call of the library. It ends with its last matcher."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._grammar_indices: dict[str, int] = {}
        self._matcher_ids = itertools.count()
        self._released_ids: deque[int] = deque()

    def compile(self, grammar: str, cpu_seconds: float = COMPILE_SECONDS) -> None:
        """Wait until `grammar` is compiled, which happens once, or raise a `RequestError`."""
        if grammar in self._grammar_indices:
            return
        self._send(Compile(grammar, cpu_seconds))
        reply = self.receive()
        refusal = "the schema or grammar cannot be enforced"
        if reply is None:
            raise GrammarLimitError(
                f"{refusal}: compiling it exceeds the limit of {cpu_seconds:g} s or {MEMORY_LIMIT}"
            )
        if reply.error:
            raise RequestError(f"{refusal}: {reply.error}")
        self._grammar_indices[grammar] = len(self._grammar_indices)

    def matcher(self, grammar: str) -> "Matcher":
        """A matcher at the beginning of a grammar that has been compiled."""
        matcher = Matcher(self, self._grammar_indices[grammar], next(self._matcher_ids))
        weakref.finalize(matcher, self._released_ids.append, matcher.id)
        return matcher

    def request_masks(self, matcher: "Matcher", proposals: list[int]) -> None:
        released_ids = [self._released_ids.popleft() for _ in range(len(self._released_ids))]
        self._send(
            ComputeMasks(
                grammar_index=matcher.grammar_index,
                matcher_id=matcher.id,
                new_token_ids=matcher.new_token_ids,
                proposals=proposals,
                released_ids=released_ids,
            )
        )

    def receive(self) -> Reply | None:
        """None if the worker has been ended."""
        try:
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=Reply)
        except (EOFError, OSError):
            return None

    def cancel(self) -> None:
        """End the worker, from any thread."""
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
            end.shutdown(socket.SHUT_RDWR)

    def _send(self, command: Compile | ComputeMasks) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a worker that has been ended.
            self._connection.send_bytes(msgspec.msgpack.encode(command))


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, process: GrammarProcess, grammar_index: int, matcher_id: int) -> None:
        self.process = process
        self.grammar_index = grammar_index
        self.id = matcher_id
        self.new_token_ids: list[int] = []  # The worker gets them with the next request for masks.
        self.error: str | None = None  # Once set, the output is unconstrained and must be dropped.

    def advance(self, token_ids: list[int]) -> str | None:
        """Take the tokens sampled under the last masks. Returns an error if those failed."""
        self.new_token_ids += token_ids
        return self.error

    def request_masks(self, proposals: list[int]) -> None:
        self.process.request_masks(self, proposals)
        self.new_token_ids = []

    def receive_masks(self) -> list[bytes]:
        """The mask before each proposal that the grammar allows, and the one after the last."""
        reply = self.process.receive()
        if reply is None:
            seconds = grammar_worker.MASK_ALLOWANCE_SECONDS
            reply = Reply([], f"its masks exceed the limit of {seconds:g} s or {MEMORY_LIMIT}")
        if reply.error:
            self.error = self.error or f"the grammar failed: {reply.error}"
        return reply.masks
