"""An engine's process. Threads read, write and compile grammars, so that no step waits for any of that.

Rank 0 talks to the front end. Before each step it tells the other ranks what it heard, and they do the same.
"""

import contextlib
import ctypes
import gc
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.request import Output
from minidsv4.errors import RequestError, StartupError
from minidsv4.server.options import configure_logging
from minidsv4.server.wire import HEADER, Abort, Add, Report, Stats, Stop, pack

if TYPE_CHECKING:
    from minidsv4.engine.engine import Engine

log = logging.getLogger("minidsv4.worker")

PR_SET_PDEATHSIG = 1
stopping = threading.Event()


def start(options: Callable[[], EngineOptions]) -> "Engine":
    # A terminal or a service manager signals every process, and the front end still needs these to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # die with the parent even when hung
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    from minidsv4.engine.cluster import watch
    from minidsv4.engine.engine import (
        Engine,  # takes seconds, so it comes after the signals are set
    )

    engine = Engine(options())
    watch(engine.tp, lambda rank: None if stopping.is_set() else _give_up(f"rank {rank} is gone"))
    gc.freeze()  # else each full collection walks all of torch, between two steps
    return engine


def _give_up(cause: str) -> NoReturn:
    log.error("Rank %s stops: %s", os.environ.get("RANK", 0), cause)
    os._exit(1)


def obey(engine: "Engine", commands: list[Any], resend: Callable[[Add], object]) -> list[Output]:
    """Rank 0's commands, whatever the other ranks pass. Gives the refusals."""
    refusals = []
    for command in engine.tp.announced(commands):
        match command:
            case Stop():
                stopping.set()
                engine.tp.barrier()  # by now each knows that the others leave on purpose
                os._exit(0)
            case Abort(ids):
                for request_id in ids:
                    engine.abort(request_id)
            case Add(first, prompts, params, compiled) if compiled or params.grammar is None:
                try:
                    for index in range(len(prompts) * params.n):
                        engine.add(
                            first + index, prompts[index // params.n], params, index % params.n
                        )
                except RequestError as error:
                    refusals.append(Output(first, 0, error=str(error)))
            case Add():
                _when_done(
                    engine.grammars.compile(command.params.grammar),
                    resend,
                    command._replace(compiled=True),
                )
    return refusals


def _when_done(compiling: Future[Any], resend: Callable[[Add], object], command: Add) -> None:
    compiling.add_done_callback(lambda _: resend(command))


def follow(options: EngineOptions) -> NoReturn:
    logging.getLogger("minidsv4").setLevel(logging.WARNING)
    try:
        engine = start(lambda: options)
    except StartupError as error:
        _give_up(str(error))
    while True:
        obey(engine, [], lambda _: None)
        engine.step()


class Leader:
    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.outbox: SimpleQueue[bytes] = SimpleQueue()
        for job in (self._read, self._write):
            threading.Thread(target=job, daemon=True).start()

    def run(self) -> None:
        try:
            engine = start(self.inbox.get)
        except StartupError as error:
            self.channel.sendall(pack(error))
            return
        self.outbox.put(pack((engine.limits, engine.config)))
        while True:
            commands = [self.inbox.get() for _ in range(self.inbox.qsize())]
            if not commands and not engine.busy:
                with contextlib.suppress(Empty):
                    commands.append(self.inbox.get(timeout=1))
            outputs = obey(engine, commands, self.inbox.put)
            outputs += engine.step()
            scheduler = engine.scheduler
            load = (
                len(scheduler.running),
                len(scheduler.waiting),
                engine.cache.pages_in_use,
                scheduler.preemptions,
            )
            stats = Stats(*load, **vars(engine.counters))
            self.outbox.put(
                pack(Report([tuple(vars(output).values()) for output in outputs], stats))
            )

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


if __name__ == "__main__":
    configure_logging()
    if sys.argv[1].isdigit():
        Leader(socket.socket(fileno=int(sys.argv[1]))).run()
    else:
        follow(EngineOptions.model_validate_json(sys.argv[1]))
