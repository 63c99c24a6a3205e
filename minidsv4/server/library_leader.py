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


class CheckWeights(ipc.Message, frozen=True):
    """The reply says why the folder's weights do not fit, and is empty if they do."""

    folder: bytes


Question = RunStep | TakeTrace | CheckWeights


class LibraryLeader(Worker):
    """Also compiles grammars, and keeps each trace until it is taken or its request aborted."""

    def __init__(self, options: EngineOptions, compile_seconds: float) -> None:
        super().__init__(options)
        self._grammars = Grammars(options.tokenizer_folder(), self.engine.config)
        self._compile_seconds = compile_seconds
        self._traces: dict[int, Trace] = {}

    def on_added(self, request_id: int) -> None:
        trace = self.engine.requests[request_id].trace
        if trace:
            self._traces[request_id] = trace

    def reply_to(self, message: Question) -> bytes:
        # These import torch, which must wait until the signals are set.
        import safetensors.torch

        from minidsv4.engine.startup.reloading import check_weights
        from minidsv4.engine.trace_tensors import stack_trace

        match message:
            case RunStep():
                report = ipc.StepReport.create(self._run_step(message.commands), self.stats(0))
                return msgspec.msgpack.encode(report)
            case TakeTrace():
                trace = self._traces.pop(message.request_id)
                tensors = stack_trace(trace, message.num_positions, message.num_logits)
                return safetensors.torch.save(tensors)
            case CheckWeights():
                folder = os.fsdecode(message.folder)
                try:
                    check_weights(self.engine.options, self.engine.config, folder)
                except StartupError as error:
                    return os.fsencode(str(error))
                return b""

    def _run_step(self, commands: list[ipc.Command]) -> list[Output]:
        process: GrammarProcess | None = None
        grammar_processes: dict[int, GrammarProcess] = {}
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
    decoder = msgspec.msgpack.Decoder(Question)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send_bytes(msgspec.msgpack.encode(ipc.EngineReady(leader.engine.limits)))
        while True:
            connection.send_bytes(leader.reply_to(decoder.decode(connection.recv_bytes())))
    os._exit(0)  # The `LLM` is gone.


if __name__ == "__main__":
    main()
