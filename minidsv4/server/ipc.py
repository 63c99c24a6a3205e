"""The messages between the front end and the engine's process, and between ranks.

Each is a tagged msgspec Struct in msgpack. On the socket pair that joins the front end to rank 0,
a message follows its length.

msgpack holds neither integers beyond 64 bits, which a seed may be, nor lone surrogates, which a
Python string may contain. So pydantic models travel as ASCII JSON, and error texts are escaped.
"""

import json
import struct
from collections.abc import Callable
from typing import Self

import msgspec
from pydantic import BaseModel

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Limits, Output
from minidsv4.errors import StartupError

LENGTH_PREFIX = struct.Struct("<Q")


def to_ascii_json(model: BaseModel) -> str:
    """Unlike pydantic's encoder, the standard library's can write a lone surrogate."""
    return json.dumps(dict(model))


def _escape(text: str) -> str:
    return text.encode("unicode_escape").decode("ascii")


def _unescape(text: str) -> str:
    return text.encode("ascii").decode("unicode_escape")


def _convert_errors(outputs: list[Output], convert: Callable[[str], str]) -> list[Output]:
    return [
        msgspec.structs.replace(output, error=convert(output.error)) if output.error else output
        for output in outputs
    ]


class Message(msgspec.Struct, tag=True, frozen=True):
    """The base of all messages. The class's name is its tag."""


# From the front end to rank 0, which passes them on to the other ranks.


class AddRequests(Message, frozen=True):
    """Adds `n` requests for each prompt, with consecutive ids."""

    first_request_id: int
    prompts: list[list[int]]
    params_json: str
    caller: int  # the first request id of the API call, which may need several commands

    @classmethod
    def create(
        cls, first_request_id: int, prompts: list[list[int]], params: SamplingParams, caller: int
    ) -> Self:
        return cls(first_request_id, prompts, to_ascii_json(params), caller)

    def sampling_params(self) -> SamplingParams:
        """The front end has validated these, so the step loop spends no time on doing it again."""
        fields = json.loads(self.params_json)
        # The keys of a JSON object are strings.
        fields["logit_bias"] = {int(token): bias for token, bias in fields["logit_bias"].items()}
        return SamplingParams.model_construct(**fields)


class AbortRequests(Message, frozen=True):
    """Ends requests. Ids that the engine does not know are ignored."""

    request_ids: list[int]


class Shutdown(Message, frozen=True):
    """Tells every rank to exit with status 0."""


class Reset(Message, frozen=True):
    """Drops all requests and the prefix cache. Only the library sends it."""


class LoadWeights(Message, frozen=True):
    """Replaces the weights with a folder's, which the library has checked."""

    folder: bytes  # a path need not be UTF-8


Command = AddRequests | AbortRequests | Shutdown | Reset | LoadWeights


# From rank 0 to the front end: one of the first two messages, and then reports.


class EngineReady(Message, frozen=True):
    """The model is loaded, and the engine takes requests."""

    limits: Limits


class StartupFailed(Message, frozen=True):
    """The engine raised a `StartupError`."""

    escaped_cause: str

    @classmethod
    def create(cls, error: StartupError) -> Self:
        return cls(_escape(str(error)))

    def error(self) -> StartupError:
        return StartupError(_unescape(self.escaped_cause))


class EngineStats(msgspec.Struct, frozen=True, kw_only=True):
    """What the metrics show of the engine."""

    # The present load.
    num_running: int = 0
    num_waiting: int = 0
    pages_in_use: int = 0
    cache_usage: float = 0.0  # from 0 to 1
    prefill_tokens: int = 0  # of the prefills under way
    prefilled_tokens: int = 0  # those of them that are cached or computed
    # The cache's size.
    page_size: int = 0
    num_pages: int = 0
    # Totals since start-up.
    preemptions: int = 0
    steps: int = 0
    rows_skipped_by_replay: int = 0
    drafts: int = 0
    proposed_tokens: int = 0
    accepted_tokens: int = 0
    expert_hits: int = 0
    expert_misses: int = 0
    expert_bytes_moved: int = 0


class StepReport(Message, frozen=True):
    """Sent after each step, and once a second as a heartbeat while the engine is idle."""

    escaped_outputs: list[Output]
    stats: EngineStats

    @classmethod
    def create(cls, outputs: list[Output], stats: EngineStats) -> Self:
        return cls(_convert_errors(outputs, _escape), stats)

    def outputs(self) -> list[Output]:
        return _convert_errors(self.escaped_outputs, _unescape)


COMMAND_DECODER: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
STARTUP_DECODER: msgspec.msgpack.Decoder[EngineReady | StartupFailed] = msgspec.msgpack.Decoder(
    EngineReady | StartupFailed
)
REPORT_DECODER = msgspec.msgpack.Decoder(StepReport)


def encode_frame(message: Message) -> bytes:
    """A message with its length prefix, ready for the socket."""
    payload = msgspec.msgpack.encode(message)
    return LENGTH_PREFIX.pack(len(payload)) + payload
