"""What the handlers of all four generating routes have in common."""

from abc import ABC, abstractmethod
from typing import Any

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Output
from minidsv4.errors import RequestError
from minidsv4.server.serialization import SSE_DONE, sse_event
from minidsv4.server.served_model import ServedModel
from minidsv4.text.output_processor import OutputProcessor

# Bounds the memory that one request's prompts and their logprobs can take.
MAX_PROMPT_ENTRIES = 1 << 24


class GenerationHandler(ABC):
    """One HTTP request: its checked prompts, and how its protocol formats the answer.

    The request has `params.n` choices for each prompt, numbered prompt by prompt.
    """

    processors: list[OutputProcessor]  # one for each choice, made by the subclass

    def __init__(
        self, model: ServedModel, prompts: list[list[int]], params: SamplingParams, stream: bool
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.params = params
        self.stream = stream
        self.num_prompt_tokens = sum(map(len, prompts))

        num_entries = self.num_prompt_tokens * params.n
        if params.prompt_logprobs_from and params.logprobs:
            num_entries *= 1 + params.logprobs
        if num_entries > MAX_PROMPT_ENTRIES:
            raise RequestError(
                f"prompt tokens times n times echoed logprobs is {num_entries}, "
                f"above {MAX_PROMPT_ENTRIES}"
            )
        for prompt in prompts:
            model.limits.check(prompt, params)

    def process_output(self, index: int, output: Output) -> bool:
        """Take one step's output for choice `index`. True once that choice has ended."""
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
        }

    def usage_and_done_events(self, envelope: dict[str, Any], include_usage: bool | None) -> bytes:
        """How the streams of Completions and Chat Completions end."""
        if not include_usage:
            return SSE_DONE
        return sse_event(envelope | {"choices": [], "usage": self.usage()}) + SSE_DONE
