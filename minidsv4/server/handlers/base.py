"""What the handlers of all four generating routes have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Output
from minidsv4.errors import RequestError
from minidsv4.server.serialization import SSE_DONE, sse_event
from minidsv4.server.served_model import ServedModel
from minidsv4.text.output_processor import Completion, OutputProcessor

# These bound the memory of one request. A logprob takes some hundred bytes until it is sent.
MAX_PROMPT_TOKENS = 1 << 24  # over all choices
MAX_LOGPROB_ENTRIES = 1 << 22


@dataclass(frozen=True, slots=True)
class RankedLogprob:
    """vLLM's entry in `prompt_logprobs`."""

    logprob: float
    rank: int | None  # None for a token that is not among the most likely
    decoded_token: str


class GenerationHandler(ABC):
    """One HTTP request: its checked prompts, and how its protocol formats the answer.

    The request has `params.n` choices for each prompt, numbered prompt by prompt.
    """

    processors: list[OutputProcessor]  # one for each choice, made by the subclass

    def __init__(
        self,
        model: ServedModel,
        prompts: list[list[int]],
        params: SamplingParams,
        stream: bool,
        return_engine_stats: bool = False,
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.params = params
        self.stream = stream
        self.return_engine_stats = return_engine_stats
        self._last_outputs: dict[int, Output] = {}  # by choice
        self.num_prompt_tokens = sum(map(len, prompts))

        num_tokens = self.num_prompt_tokens * params.n
        if num_tokens > MAX_PROMPT_TOKENS:
            raise RequestError(f"prompt tokens times n is {num_tokens}, above {MAX_PROMPT_TOKENS}")
        for prompt in prompts:
            model.limits.check(prompt, params)
        self._num_scored_tokens = 0
        if params.logprobs is not None:
            num_echoed = 0
            if params.prompt_logprobs_from:
                first = params.prompt_logprobs_from
                num_echoed = sum(max(0, len(prompt) - first) for prompt in prompts)
            num_generated = len(prompts) * (params.max_tokens or 0)
            self._check_logprobs(params.n * (num_echoed + num_generated))

    def _check_logprobs(self, num_tokens: int) -> None:
        num_entries = num_tokens * (1 + (self.params.logprobs or 0))
        if num_entries > MAX_LOGPROB_ENTRIES:
            raise RequestError(
                f"n times the generated and echoed logprobs is {num_entries}, above the limit of "
                f"{MAX_LOGPROB_ENTRIES}; lower n, max_tokens or logprobs"
            )

    def process_output(self, index: int, output: Output) -> bool:
        """Take one step's output for choice `index`. True once that choice has ended."""
        # Without `max_tokens`, the size of an answer is known only as it grows.
        self._num_scored_tokens += len(output.logprobs)
        self._check_logprobs(self._num_scored_tokens)
        self._last_outputs[index] = output
        return self.processors[index].process(output)

    @abstractmethod
    def stream_events(self, index: int) -> bytes:
        """The server-sent events for what is new in choice `index`."""

    @abstractmethod
    def final_events(self) -> bytes:
        """The events that end the stream, after every choice has ended."""

    @abstractmethod
    def full_response(self) -> dict[str, Any]:
        """The body of a response that is not streamed."""

    def usage(self) -> dict[str, Any]:
        """OpenAI's usage object. A prompt counts once, however many choices it has."""
        completion_tokens = sum(processor.num_output_tokens for processor in self.processors)
        first_choices = self.processors[:: self.params.n]
        cached_tokens = sum(processor.cached_tokens for processor in first_choices)
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.num_prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        } | self.engine_stats()

    def engine_stats(self) -> dict[str, Any]:
        """What `return_engine_stats` adds to the usage of any protocol: sums over the choices."""
        if not self.return_engine_stats:
            return {}
        outputs = self._last_outputs.values()
        drafts = sum(output.drafts for output in outputs)
        accepted_tokens = sum(output.accepted_tokens for output in outputs)
        stats = {
            "replay_skipped_rows": sum(output.skipped_rows for output in outputs),
            "spec_drafts": drafts,
            "spec_accepted_tokens": accepted_tokens,
            "spec_acceptance_length": 1 + accepted_tokens / drafts if drafts else None,
        }
        return {"engine_stats": stats}

    def format_prompt_logprobs(
        self, completion: Completion, num_top: int
    ) -> list[dict[int, RankedLogprob] | None]:
        """For each prompt token: it and the most likely ones by id, or None if it is not scored."""
        token_text = self.model.tokenizer.token_text
        num_unscored = len(completion.prompt_token_ids) - len(completion.prompt_logprobs)
        scored_ids = completion.prompt_token_ids[num_unscored:]
        entries: list[dict[int, RankedLogprob] | None] = [None] * num_unscored
        for token_id, logprobs in zip(scored_ids, completion.prompt_logprobs, strict=True):
            # Clients take the first entry for the prompt's token.
            entry = {token_id: RankedLogprob(logprobs.logprob, None, token_text(token_id))}
            for rank, (top_id, logprob) in enumerate(logprobs.top[:num_top], start=1):
                entry[top_id] = RankedLogprob(logprob, rank, token_text(top_id))
            entries.append(entry)
        return entries

    def usage_and_done_events(self, envelope: dict[str, Any], include_usage: bool | None) -> bytes:
        """How the streams of Completions and Chat Completions end."""
        if not (include_usage or self.return_engine_stats):
            return SSE_DONE
        return sse_event(envelope | {"choices": [], "usage": self.usage()}) + SSE_DONE
