"""An engine's process, one for each rank: `python -m minidsv4.server.worker OPTIONS [LEADER_ARGS]`.

Rank 0, the leader, is also given a socket to the front end, and the time limit for compiling a
grammar. Before each step it broadcasts the commands that it has received, so that every rank's
engine gets the same calls in the same order. It alone runs grammars, and holds a request back until
its grammar is compiled. No step waits for reading, writing or compiling.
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
from collections.abc import Mapping
from queue import Empty, SimpleQueue
from typing import NoReturn

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Output
from minidsv4.engine.sampling.grammar_client import GrammarProcess, Grammars
from minidsv4.errors import RequestError, StartupError
from minidsv4.server import ipc
from minidsv4.server.grammar_queue import Compilation, GrammarQueue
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

    def __init__(self, options: EngineOptions) -> None:
        _leave_shutdown_to_parent()
        # Importing torch takes seconds, so it comes after the signals are set.
        import torch

        from minidsv4.engine.engine import Engine
        from minidsv4.engine.startup.cluster import watch_ranks

        self._shutting_down = False
        self.engine = Engine(options)
        self._max_threads = torch.get_num_threads()
        watch_ranks(self.engine.tp, self._on_rank_lost)
        gc.freeze()  # Otherwise each full collection walks all of torch, between two steps.

    def step(
        self, commands: list[ipc.Command], grammar_processes: Mapping[int, GrammarProcess]
    ) -> list[Output]:
        """Execute rank 0's `commands`, and run one step. The other ranks pass empty arguments.

        `grammar_processes` hold the commands' compiled grammars, by first request id.
        """
        outputs = []
        for command in self.engine.tp.broadcast_message(commands, list[ipc.Command]):
            match command:
                case ipc.AddRequests():
                    request_id = command.first_request_id
                    try:
                        self._add_requests(command, grammar_processes.get(request_id))
                    except RequestError as error:
                        outputs.append(Output(request_id, cached_tokens=0, error=str(error)))
                case ipc.AbortRequests():
                    for request_id in command.request_ids:
                        self.engine.abort(request_id)
                case ipc.Reset():
                    self.engine.reset()
                case ipc.LoadWeights():
                    self.engine.load_weights(os.fsdecode(command.folder))
                    self.engine.tp.barrier()  # The folder may be removed once rank 0 has replied.
                case ipc.Shutdown():
                    self._shut_down()
        return outputs + self.engine.step()

    def leave_cores_free(self, num_cores: int) -> None:
        """PyTorch's threads meet after each operation, so one that shares a core stalls all."""
        import torch

        num_threads = max(1, self._max_threads - num_cores)
        # Ranks must round alike, and a sum's order depends on the number of threads.
        if num_threads != torch.get_num_threads() and self.engine.tp.world_size == 1:
            torch.set_num_threads(num_threads)

    def stats(self, num_compiling: int) -> ipc.EngineStats:
        scheduler = self.engine.scheduler
        counters = self.engine.counters
        experts = self.engine.expert_stats
        cache = self.engine.cache
        prefills = [
            request
            for request in scheduler.running
            if request.num_computed_tokens < request.prefill_end
        ]
        return ipc.EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + num_compiling,
            pages_in_use=cache.pages_in_use,
            cache_usage=cache.usage,
            prefill_tokens=sum(request.prefill_end for request in prefills),
            prefilled_tokens=sum(request.num_computed_tokens for request in prefills),
            page_size=cache.page_size,
            num_pages=max(allocator.num_pages for allocator in cache.allocators.values()),
            preemptions=scheduler.preemptions,
            steps=counters.steps,
            rows_skipped_by_replay=counters.rows_skipped_by_replay,
            drafts=counters.drafts,
            proposed_tokens=counters.proposed_tokens,
            accepted_tokens=counters.accepted_tokens,
            expert_hits=experts.hits,
            expert_misses=experts.misses,
            expert_bytes_moved=experts.bytes_moved,
        )

    def _add_requests(self, command: ipc.AddRequests, process: GrammarProcess | None) -> None:
        params = command.sampling_params()
        request_id = command.first_request_id
        for prompt in command.prompts:
            for choice in range(params.n):
                matcher = None
                if process and params.grammar is not None:
                    matcher = process.matcher(params.grammar)
                self.engine.add(request_id, prompt, params, choice, matcher, command.caller)
                self.on_added(request_id)
                request_id += 1

    def on_added(self, request_id: int) -> None:
        """Called for each new request, which the same step may already end."""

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
        self.commands: SimpleQueue[ipc.Command | Compilation] = SimpleQueue()
        self._outgoing_frames: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._read_loop, daemon=True).start()
        threading.Thread(target=self._write_loop, daemon=True).start()

    def take_commands(self, wait: bool) -> list[ipc.Command | Compilation]:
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


def _leader_step(worker: Worker, front_end: FrontEndConnection, compiling: GrammarQueue) -> None:
    """One step, with the commands that have arrived and those whose grammar is now compiled."""
    commands: list[ipc.Command] = []
    grammar_processes = {}
    outputs = []
    for item in front_end.take_commands(wait=not worker.engine.busy):
        match item:
            case Compilation() if not compiling.take(item):
                pass
            case Compilation(process=GrammarProcess() as process):
                grammar_processes[item.command.first_request_id] = process
                commands.append(item.command)
            case Compilation():
                request_id = item.command.first_request_id
                outputs.append(Output(request_id, cached_tokens=0, error=item.error))
            case ipc.AddRequests():
                grammar = item.sampling_params().grammar
                if grammar is None:
                    commands.append(item)
                else:
                    compiling.submit(item, grammar)
            case ipc.AbortRequests():
                for request_id in item.request_ids:
                    compiling.cancel(request_id)
                commands.append(item)
            case ipc.Shutdown():
                commands.append(item)
    worker.leave_cores_free(compiling.num_busy_cores)
    outputs += worker.step(commands, grammar_processes)
    front_end.send(ipc.StepReport.create(outputs, worker.stats(len(compiling))))


def run_leader(
    options: EngineOptions, engine_socket: socket.socket, compile_seconds: float
) -> None:
    """Rank 0's loop. It returns only if the engine cannot start."""
    front_end = FrontEndConnection(engine_socket)
    try:
        worker = Worker(options)
    except StartupError as error:
        # The process ends next, so this cannot be left to the writing thread.
        engine_socket.sendall(ipc.encode_frame(ipc.StartupFailed.create(error)))
        return
    grammars = Grammars(options.tokenizer_folder(), worker.engine.config)
    compiling = GrammarQueue(grammars, compile_seconds, on_done=front_end.commands.put)
    front_end.send(ipc.EngineReady(worker.engine.limits))
    while True:
        _leader_step(worker, front_end, compiling)


def run_follower(options: EngineOptions) -> NoReturn:
    """The loop of every other rank. Its tokens equal rank 0's, and are dropped."""
    logging.getLogger("minidsv4").setLevel(logging.WARNING)
    try:
        worker = Worker(options)
    except StartupError as error:
        _exit_with_error(str(error))
    while True:
        worker.step([], {})


def main() -> None:
    configure_logging()
    options = EngineOptions.model_validate(json.loads(sys.argv[1]))
    if len(sys.argv) > 2:
        run_leader(options, socket.socket(fileno=int(sys.argv[2])), float(sys.argv[3]))
    else:
        run_follower(options)


if __name__ == "__main__":
    main()
