"""The engine's process. Threads read, write and compile grammars, so that no step waits for any of that."""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from minidsv4.engine.request import Output
from minidsv4.errors import RequestError, StartupError
from minidsv4.server.options import configure_logging
from minidsv4.server.wire import HEADER, Abort, Add, Report, Stats, pack

if TYPE_CHECKING:
    from minidsv4.engine.engine import Engine

PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.outbox: SimpleQueue[bytes] = SimpleQueue()
        for job in (self._read, self._write):
            threading.Thread(target=job, daemon=True).start()

    def run(self) -> None:
        from minidsv4.engine.engine import Engine  # takes seconds, so it comes after the signals are set

        try:
            engine = Engine(self.inbox.get())
        except StartupError as error:
            self.channel.sendall(pack(error))
            return
        gc.freeze()  # else each full collection walks all of torch, between two steps
        self.outbox.put(pack((engine.limits, engine.config)))
        while True:
            outputs = self._obey(engine)
            outputs += engine.step()
            scheduler = engine.scheduler
            load = len(scheduler.running), len(scheduler.waiting), engine.cache.pages_in_use, scheduler.preemptions
            stats = Stats(*load, **vars(engine.counters))
            self.outbox.put(pack(Report([tuple(vars(output).values()) for output in outputs], stats)))

    def _obey(self, engine: "Engine") -> list[Output]:
        commands = [self.inbox.get() for _ in range(self.inbox.qsize())]
        if not commands and not engine.busy:
            with contextlib.suppress(Empty):
                commands.append(self.inbox.get(timeout=1))
        refusals = []
        for command in commands:
            match command:
                case Abort(ids):
                    for request_id in ids:
                        engine.abort(request_id)
                case Add(first, prompts, params, compiled) if compiled or params.grammar is None:
                    try:
                        for index in range(len(prompts) * params.n):
                            engine.add(first + index, prompts[index // params.n], params, index % params.n)
                    except RequestError as error:
                        refusals.append(Output(first, 0, error=str(error)))
                case Add():
                    self._add_later(command, engine.grammars.compile(command.params.grammar))
        return refusals

    def _add_later(self, command: Add, compiling: Future[Any]) -> None:
        compiling.add_done_callback(lambda _: self.inbox.put(command._replace(compiled=True)))

    def _read(self) -> None:
        try:
            with self.channel.makefile("rb") as stream:
                while header := stream.read(HEADER.size):
                    self.inbox.put(pickle.loads(stream.read(*HEADER.unpack(header))))
        finally:
            os._exit(0)  # the front end is gone

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.channel.sendall(self.outbox.get())


def main() -> None:
    # A terminal or a service manager signals both processes, and the front end still needs this one to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # die with the front end even when hung
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    configure_logging()
    Worker(socket.socket(fileno=int(sys.argv[1]))).run()


if __name__ == "__main__":
    main()
