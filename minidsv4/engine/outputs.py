"""What the engine gives its callers. The front end imports this, so it must not import torch."""

import contextlib
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from minidsv4.configs.sampling import SamplingParams
from minidsv4.errors import ContextLengthError, RequestError

FinishReason = Literal["stop", "length"]


class Logprobs(NamedTuple):
    """One token's logprobs under the model itself, before temperature, penalties and filters."""

    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), best first


class Output(msgspec.Struct, omit_defaults=True, gc=False):
    """What one step added to one request.

    The garbage collector tracks neither this nor a tuple of ids. A thousand lists in each step
    would set off a full collection every few dozen steps, which stalls the GPU.
    """

    request_id: int
    cached_tokens: int  # prompt tokens that were found in the prefix cache
    tokens: Sequence[int] = ()
    # One for each token, if the request asked for logprobs.
    logprobs: Sequence[Logprobs] = ()
    # Those of the next prompt tokens, from `prompt_logprobs_from` on.
    prompt_logprobs: Sequence[Logprobs] = ()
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

    def check(self, prompt: list[int], params: SamplingParams) -> "array[int]":
        """Raise a `RequestError` if the engine cannot serve this request. Else pack its prompt."""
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
        token_ids = self.check_ids("prompt", prompt)
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias)
        return token_ids

    def check_ids(self, name: str, ids: Collection[int]) -> "array[int]":
        """Raise a `RequestError` that names the field if an id is outside the vocabulary.

        Returns the ids as uint32, since packing them is the quickest pass over a long list.
        """
        with contextlib.suppress(OverflowError):  # a negative or a huge id
            packed = array("I", ids)
            if not packed or np.asarray(packed).max() < self.vocab_size:
                return packed
        token = min(ids) if min(ids) < 0 else max(ids)
        raise RequestError(
            f"{name}: token id {token} is outside the vocabulary of {self.vocab_size}"
        )
