"""A request inside the engine."""

import time
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import FinishReason
from minidsv4.engine.sampling.grammar_client import Matcher
from minidsv4.engine.trace import Trace


@dataclass(eq=False, slots=True)
class Request:
    id: int
    # The prompt, then the output so far. They are packed, so hashing and uploading are quick.
    token_ids: "array[int]"
    params: SamplingParams
    num_prompt_tokens: int
    max_num_tokens: int  # prompt included
    stop_token_ids: frozenset[int]
    noise_seed: int
    replay_start: int  # fixed when it arrives, whatever the chunks and preemptions
    # The first prompt token whose logprob is wanted and not yet given, or the prompt's length.
    next_scored_token: int
    caller: Hashable = None  # equal for the requests of one API call
    arrival_order: int = 0
    num_cached_tokens: int | None = None  # the hit that is reported: of its first admission
    matcher: Matcher | None = None  # its grammar, after the output so far; on rank 0 only
    trace: Trace | None = None

    # For its statistics. Ranks have different clocks, so no decision may rest on these.
    arrival_time: float = field(default_factory=time.monotonic)
    queue_seconds: float = 0.0
    num_skipped_rows: int = 0
    num_drafts: int = 0
    num_accepted_tokens: int = 0

    # While it runs:
    admission_order: int | None = None  # no two admissions have the same
    prefill_end: int = 0  # len(token_ids) at its latest admission
    num_computed_tokens: int = 0  # positions that the host knows to have run
    num_in_flight: int = 0  # at most this many more have been launched

    @property
    def num_scheduled_tokens(self) -> int:
        """Exact during a prefill. While it decodes with proposals, an upper bound."""
        return self.num_computed_tokens + self.num_in_flight

    @property
    def num_prefill_rows(self) -> int:
        """Those that are still to be scheduled."""
        return max(0, self.prefill_end - self.num_scheduled_tokens)

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_num_tokens else None
