"""A request inside the engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import FinishReason

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(eq=False)
class Request:
    id: int
    tokens: list[int]  # the prompt, then the output so far
    params: SamplingParams
    prompt_length: int
    limit: int  # of len(tokens)
    stop_tokens: frozenset[int]
    key: int  # of the sampling noise
    replay_start: int
    next_scored: int  # the first prompt token whose logprob is wanted and not yet planned; else prompt_length
    page_keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # found at the first admission
    matcher: "LLMatcher | None" = None  # its grammar, after the output so far

    # While it runs:
    prefill_end: int = 0  # len(tokens) at admission
    length: int = 0  # positions that the host knows to have run
    in_flight: int = 0  # at most this many more have been launched

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.limit else None
