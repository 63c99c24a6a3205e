"""What the engine gives its callers. The front end imports this, so it must not import torch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from minidsv4.configs.sampling import SamplingParams
from minidsv4.errors import ContextLengthError, RequestError

FinishReason = Literal["stop", "length"]


class Logprobs(NamedTuple):
    """One token's logprobs under the model itself, before temperature, penalties and filters."""

    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), best first


class Output(msgspec.Struct, omit_defaults=True):
    """What one step added to one request."""

    request_id: int
    cached_tokens: int  # prompt tokens that were found in the prefix cache
    tokens: list[int] = msgspec.field(default_factory=list)
    # One for each token, if the request asked for logprobs.
    logprobs: list[Logprobs] = msgspec.field(default_factory=list)
    # Those of the next prompt tokens, from `prompt_logprobs_from` on.
    prompt_logprobs: list[Logprobs] = msgspec.field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None  # why the request could not go on
    # The request's totals so far.
    queue_seconds: float = 0.0  # from its arrival in the engine to its first admission
    skipped_rows: int = 0  # by replay
    drafts: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Limits:
    """The bounds that a running engine puts on every request."""

    vocab_size: int
    max_model_len: int

    def check(self, prompt: list[int], params: SamplingParams) -> None:
        """Raise a `RequestError` if the engine cannot serve this request."""
        if not prompt:
            raise RequestError("the prompt is empty")
        num_output_tokens = 1 if params.max_tokens is None else params.max_tokens
        if len(prompt) + num_output_tokens > self.max_model_len:
            raise ContextLengthError(
                f"the prompt's {len(prompt)} tokens and {num_output_tokens} to generate exceed "
                f"the maximum context length of {self.max_model_len}",
                num_prompt_tokens=len(prompt),
                num_output_tokens=num_output_tokens,
            )
        self.check_ids("prompt", prompt)
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias)

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        """Raise a `RequestError` that names the field if an id is outside the vocabulary."""
        if not ids:
            return
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{name}: token id {token} is outside the vocabulary of {self.vocab_size}"
                )
