"""Turns the engine's outputs for one request into a completion: its text, and where it ends."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import FinishReason, Logprobs, Output
from minidsv4.errors import RequestError
from minidsv4.text.detokenizer import IncrementalDetokenizer
from minidsv4.text.stop_strings import StopStringMatcher
from minidsv4.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Completion:
    """One answer. `token_ids` includes the token that stopped it; `text` ends before the stop."""

    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from `prompt_logprobs_from` on
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # prompt tokens that were found in the prefix cache

    _: KW_ONLY
    # Of a chat, whose `text` is the message's content.
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's format

    # On the CPU, if `SamplingParams` asked for them. `==` leaves them out. The positions are those
    # of the prompt and the answer, without the last.
    # [len(prompt_logprobs) + len(token_ids), vocabulary]: what each of those tokens came from.
    logits: "Tensor | None" = field(default=None, compare=False, repr=False)
    # Each layer's output, [positions, ...]; NaN where replay skipped the position.
    hidden_states: "dict[int, Tensor] | None" = field(default=None, compare=False, repr=False)
    # [positions, layers, experts per token]; -1 where replay skipped the position.
    routed_experts: "Tensor | None" = field(default=None, compare=False, repr=False)


class TextConsumer(Protocol):
    """Receives an output's text as it is decoded."""

    def feed(self, text: str, num_tokens: int) -> bool:
        """Take the text of the next `num_tokens` tokens. True if the output must end here."""


class OutputProcessor:
    """Detokenizes one request's outputs, and applies its stop strings.

    Tokens are taken one at a time, so the result does not depend on how many a step accepted.
    If there is a `parser`, it receives the text and searches it for the stop strings, and the
    completions have no text. `special_spellings` are the special tokens that appear in the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: list[int],
        params: SamplingParams,
        parser: TextConsumer | None = None,
        special_spellings: Mapping[int, bytes] | None = None,
    ) -> None:
        if params.stop:
            tokenizer.check_available("stop")
        self.prompt_token_ids = prompt_token_ids
        self.num_output_tokens = 0
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None

        self._special_tokens = tokenizer.special_tokens
        self._detokenizer = IncrementalDetokenizer(
            tokenizer, special_spellings or {}, prompt_token_ids
        )
        self._stop_strings = params.stop
        self._min_tokens = params.min_tokens
        self._stop_matcher = StopStringMatcher(params.stop, params.min_tokens)
        self._consumer = parser or self._stop_matcher
        self._delta = Completion(prompt_token_ids)

    def process(self, output: Output) -> bool:
        """Take one step's output. True once the completion has ended.

        The engine knows no stop strings, so the caller must then abort the request.
        """
        if output.error:
            raise RequestError(output.error)
        self.finish_reason = output.finish_reason
        num_kept = 0
        for token_id in output.tokens:
            num_kept += 1
            self.num_output_tokens += 1
            is_stop_token = output.finish_reason == "stop" and num_kept == len(output.tokens)
            if self._feed_token(token_id, is_stop_token):
                self.finish_reason = "stop"
                break
        if self.finish_reason:
            remainder = self._detokenizer.flush()
            if remainder and self._consumer.feed(remainder, 0):
                self.finish_reason = "stop"

        self.cached_tokens = output.cached_tokens
        self._delta.token_ids += output.tokens[:num_kept]
        self._delta.logprobs += output.logprobs[:num_kept]
        self._delta.prompt_logprobs += output.prompt_logprobs
        return self.finish_reason is not None

    def take_delta(self) -> Completion:
        """What was added since the last call."""
        delta = self._delta
        self._delta = Completion(self.prompt_token_ids)
        delta.text = self._stop_matcher.take_text(finished=self.finish_reason is not None)
        delta.finish_reason = self.finish_reason
        delta.cached_tokens = self.cached_tokens
        return delta

    def _feed_token(self, token_id: int, is_stop_token: bool) -> bool:
        """Pass on a token's text. True if a stop string or the parser ends the completion."""
        text = "" if is_stop_token else self._detokenizer.decode(token_id)
        if self._consumer.feed(text, 1):
            self._detokenizer.discard_pending()
            return True
        if self.num_output_tokens <= self._min_tokens:
            return False
        # Clients list a special token's spelling as a stop string, although it adds no text.
        is_skipped = self._detokenizer.is_skipped(token_id)
        return is_skipped and self._special_tokens[token_id] in self._stop_strings
