"""A request inside the engine, and what comes out for it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from minidsv4.configs.sampling import SamplingParams
from minidsv4.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

FinishReason = Literal["stop", "length"]


class Logprobs(NamedTuple):
    """Of the model's own distribution, before temperature, penalties and filters."""

    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), best first


@dataclass
class Output:
    """What one step added to one request."""

    request_id: int
    cached_tokens: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[Logprobs] = field(
        default_factory=list
    )  # the next ones from `prompt_logprobs_from` on
    finish_reason: FinishReason | None = None
    error: str | None = None  # why the request could not go on


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int

    def check(self, prompt: list[int], params: SamplingParams) -> None:
        if not prompt:
            raise RequestError("the prompt is empty")
        wanted = 1 if params.max_tokens is None else params.max_tokens
        if len(prompt) + wanted > self.max_model_len:
            raise RequestError(
                f"the prompt's {len(prompt)} tokens and {wanted} to generate exceed "
                f"the maximum context length of {self.max_model_len}"
            )
        self.check_ids("prompt", prompt)
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias)

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{name}: token id {token} is outside the vocabulary of {self.vocab_size}"
                )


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
