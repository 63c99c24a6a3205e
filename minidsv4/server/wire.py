"""What the front end and the engine's process tell each other, over a socket pair that only they hold."""

import pickle
import struct
from typing import Any, NamedTuple

from minidsv4.configs.sampling import SamplingParams

HEADER = struct.Struct("<Q")  # the length of what follows


class Add(NamedTuple):
    """`params.n` requests for each prompt, with consecutive ids."""

    first_id: int
    prompts: list[list[int]]
    params: SamplingParams
    compiled: bool = False  # set by the worker once the grammar is ready


class Stop:
    pass


class Abort(NamedTuple):
    ids: list[int]


class Stats(NamedTuple):
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    preemptions: int = 0
    steps: int = 0
    rows_skipped_by_replay: int = 0
    drafts: int = 0
    accepted_tokens: int = 0


class Report(NamedTuple):
    """One for each step, and one a second when idle."""

    outputs: list[tuple[Any, ...]]  # each `Output`'s fields: tuples pickle several times faster
    stats: Stats


def pack(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
