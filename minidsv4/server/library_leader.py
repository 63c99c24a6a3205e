"""Rank 0 for an `LLM` that has started its ranks. The others run `worker`, as for the server.

Unlike the server's rank 0, it steps only when asked to. So requests share steps just as they would
in the caller's process, and a stream that is not read costs nothing.
"""

import contextlib
import json
import os
import sys
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import msgspec

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.outputs import Output
from minidsv4.engine.sampling.grammar_client import GrammarProcess, Grammars
from minidsv4.errors import RequestError, StartupError
from minidsv4.server import ipc
from minidsv4.server.worker import Worker

if TYPE_CHECKING:
    from minidsv4.engine.trace import Trace


class RunStep(ipc.Message, frozen=True):
    """Every rank executes the commands and runs one step. The reply is a `StepReport`."""

    commands: list[ipc.Command]


class TakeTrace(ipc.Message, frozen=True):
    """The reply is a safetensors file with the result of `stack_trace`."""

    request_id: int
    num_positions: int
    num_logits: int


class LibraryLeader(Worker):
    """Also compiles grammars, and keeps each trace until it is taken or its request aborted."""

    def __init__(self, options: EngineOptions, compile_seconds: float) -> None:
        super().__init__(options)
        self._grammars = Grammars(options.tokenizer or options.model, self.engine.config)
        self._compile_seconds = compile_seconds
        self._traces: dict[int, Trace] = {}

    def on_added(self, request_id: int) -> None:
        trace = self.engine.requests[request_id].trace
        if trace:
            self._traces[request_id] = trace

    def reply_to(self, message: RunStep | TakeTrace) -> bytes:
        if isinstance(message, RunStep):
            report = ipc.StepReport.create(self._run_step(message.commands), self.stats(0))
            return msgspec.msgpack.encode(report)
        # These import torch, which must wait until the signals are set.
        import safetensors.torch

        from minidsv4.engine.trace_tensors import stack_trace

        trace = self._traces.pop(message.request_id)
        return safetensors.torch.save(stack_trace(trace, message.num_positions, message.num_logits))

    def _run_step(self, commands: list[ipc.Command]) -> list[Output]:
        process: GrammarProcess | None = None
        grammar_processes = {}
        for index, command in enumerate(commands):
            match command:
                case ipc.AddRequests():
                    grammar = command.sampling_params().grammar
                    if grammar is None:
                        continue
                    process = process or self._grammars.start_worker()
                    try:
                        process.compile(grammar, self._compile_seconds)
                    except RequestError as error:
                        # The whole call fails, so its later requests are not needed.
                        failure = Output(command.first_request_id, 0, error=str(error))
                        return [failure, *self.step(commands[:index], grammar_processes)]
                    grammar_processes[command.first_request_id] = process
                case ipc.AbortRequests():
                    for request_id in command.request_ids:
                        self._traces.pop(request_id, None)
                case ipc.Reset():
                    self._traces.clear()
        return self.step(commands, grammar_processes)


def main() -> None:
    options = EngineOptions.model_validate(json.loads(sys.argv[1]))
    connection = Connection(int(sys.argv[2]))
    try:
        leader = LibraryLeader(options, compile_seconds=float(sys.argv[3]))
    except StartupError as error:
        connection.send_bytes(msgspec.msgpack.encode(ipc.StartupFailed.create(error)))
        return
    decoder = msgspec.msgpack.Decoder(RunStep | TakeTrace)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send_bytes(msgspec.msgpack.encode(ipc.EngineReady(leader.engine.limits)))
        while True:
            connection.send_bytes(leader.reply_to(decoder.decode(connection.recv_bytes())))
    os._exit(0)  # The `LLM` is gone.


if __name__ == "__main__":
    main()
