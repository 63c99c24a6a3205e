"""Rank 0's requests that wait for their grammar to be compiled."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from queue import PriorityQueue

from minidsv4.engine.sampling.grammar_client import GrammarLimitError, GrammarProcess, Grammars
from minidsv4.errors import RequestError
from minidsv4.server import ipc

# A grammar first gets this much CPU time, which is enough for all usual ones. One that needs more
# starts again in the slow lane, where it holds up only its like.
QUICK_SECONDS = 0.25
# Each thread keeps one core busy, and the engine must still find one.
NUM_CORES = os.cpu_count() or 1
NUM_QUICK_THREADS = min(max(NUM_CORES // 2, 1), 8)
NUM_SLOW_THREADS = min(max(NUM_CORES // 8, 1), 2)
MAX_PROCESSES = 512  # Further requests wait until one has ended.


@dataclass(eq=False)
class Compilation:
    command: ipc.AddRequests
    grammar: str
    process: GrammarProcess | None = None
    error: str | None = None
    cancelled: bool = False


# Entries are (grammar length, request id, compilation), so the shortest grammar goes first.
Lane = PriorityQueue[tuple[int, int, Compilation]]


class GrammarQueue:
    """Its threads only wait for the workers, and call `on_done` when one has finished."""

    def __init__(
        self, grammars: Grammars, compile_seconds: float, on_done: Callable[[Compilation], None]
    ) -> None:
        self._grammars = grammars
        self._on_done = on_done
        self._pending: dict[int, Compilation] = {}  # by first request id
        self._free_processes = threading.Semaphore(MAX_PROCESSES)
        self._quick_lane = Lane()
        self._slow_lane = Lane()
        quick = (self._quick_lane, min(QUICK_SECONDS, compile_seconds))
        slow = (self._slow_lane, compile_seconds)
        for arguments in [quick] * NUM_QUICK_THREADS + [slow] * NUM_SLOW_THREADS:
            threading.Thread(target=self._serve_lane, args=arguments, daemon=True).start()

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def num_busy_cores(self) -> int:
        """At most this many grammars are compiling."""
        return min(len(self), NUM_QUICK_THREADS + NUM_SLOW_THREADS)

    def submit(self, command: ipc.AddRequests, grammar: str) -> None:
        compilation = Compilation(command, grammar)
        self._pending[command.first_request_id] = compilation
        _enqueue(self._quick_lane, compilation)

    def cancel(self, request_id: int) -> None:
        compilation = self._pending.pop(request_id, None)
        if compilation:
            compilation.cancelled = True
            process = compilation.process
            if process:
                process.cancel()

    def take(self, compilation: Compilation) -> bool:
        """Remove a finished compilation. False if it has been cancelled meanwhile."""
        return self._pending.pop(compilation.command.first_request_id, None) is not None

    def _serve_lane(self, lane: Lane, cpu_seconds: float) -> None:
        while True:
            # No variable holds the compilation afterwards, since that would keep its worker alive.
            self._compile(lane.get()[-1], lane, cpu_seconds)

    def _compile(self, compilation: Compilation, lane: Lane, cpu_seconds: float) -> None:
        if compilation.cancelled:
            return
        try:
            compilation.process = self._start_worker()
            if not compilation.cancelled:  # `cancel` may just have missed the process.
                compilation.process.compile(compilation.grammar, cpu_seconds)
        except (RequestError, OSError) as error:
            compilation.process = None
            if isinstance(error, GrammarLimitError) and lane is self._quick_lane:
                _enqueue(self._slow_lane, compilation)
                return
            compilation.error = str(error)
        self._on_done(compilation)

    def _start_worker(self) -> GrammarProcess:
        self._free_processes.acquire()
        try:
            process = self._grammars.start_worker()
        except OSError:
            self._free_processes.release()
            raise
        weakref.finalize(process, self._free_processes.release)
        return process


def _enqueue(lane: Lane, compilation: Compilation) -> None:
    lane.put((len(compilation.grammar), compilation.command.first_request_id, compilation))
