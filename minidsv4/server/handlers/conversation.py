"""What the handlers of the three chat protocols have in common.

deepseek-recipe gets only the conversation. The handlers read the sampling fields and whatever must
be enforced themselves, since the library would override or ignore some of them.
"""

import time
import uuid
from typing import Any, ClassVar

from minidsv4.engine.outputs import Output
from minidsv4.server.handlers.base import GenerationHandler
from minidsv4.server.protocol import GenerationRequest
from minidsv4.server.serialization import sse_event
from minidsv4.server.served_model import ServedModel
from minidsv4.text.chat_format import ChatPrompt
from minidsv4.text.chat_parser import ChatParser
from minidsv4.text.output_processor import OutputProcessor


class ConversationHandler(GenerationHandler):
    """A handler with one prompt, whose choices are parsed into reasoning, content and calls."""

    id_prefix: ClassVar[str]
    recipe_request_class: ClassVar[Any]
    recipe_response_class: ClassVar[Any]

    def __init__(
        self,
        model: ServedModel,
        request: GenerationRequest,
        prompt: ChatPrompt,
        *,
        max_tokens: int | None,
        logprobs: int | None = None,
        prompt_logprobs_from: int | None = None,
    ) -> None:
        if max_tokens is not None:
            # Agents send a constant. Only a prompt that leaves no room at all is refused.
            room = model.limits.max_model_len - len(prompt.token_ids)
            max_tokens = min(max_tokens, max(room, request.min_tokens, 1))
        stop_token_ids = list(request.stop_token_ids)
        if not request.ignore_eos:
            stop_token_ids += model.chat_format.stop_token_ids
        params = request.to_sampling_params(
            max_tokens=max_tokens,
            logprobs=logprobs,
            prompt_logprobs_from=prompt_logprobs_from,
            grammar=prompt.grammar,
            stop_token_ids=stop_token_ids,
        )
        super().__init__(
            model, [prompt.token_ids], params, request.stream, request.return_engine_stats
        )
        self.response_id = self.id_prefix + uuid.uuid4().hex
        self.created = int(time.time())

        # The parser applies the stop strings, since only the content is searched for them.
        prompt.parsing_options.stop_sequences = params.stop
        self.parsers = [self._make_parser(prompt) for _ in range(params.n)]
        spellings = model.chat_format.markup_spellings
        self.processors = [
            OutputProcessor(model.tokenizer, prompt.token_ids, params, parser, spellings)
            for parser in self.parsers
        ]
        self._started_choices: set[int] = set()

    def _make_parser(self, prompt: ChatPrompt) -> ChatParser:
        full_response = None
        if not self.stream:
            cached_tokens = 0  # The parser's first event brings the real count.
            full_response = self.recipe_response_class(
                self.response_id,
                self.model.name,
                self.created,
                self.num_prompt_tokens,
                cached_tokens,
            )
        return ChatParser(self.make_chunk_generator(prompt), prompt, full_response)

    def make_chunk_generator(self, prompt: ChatPrompt) -> Any:
        """deepseek-recipe's writer of this protocol's events."""
        return self.recipe_request_class.chunk_generator(
            prompt.request, self.response_id, self.model.name
        )

    def process_output(self, index: int, output: Output) -> bool:
        parser = self.parsers[index]
        processor = self.processors[index]
        if index not in self._started_choices:
            self._started_choices.add(index)
            parser.start(self.num_prompt_tokens, output.cached_tokens)
        finished = super().process_output(index, output)
        if processor.finish_reason:
            parser.finish(processor.finish_reason)
        return finished

    def take_events(self, index: int) -> list[dict[str, Any]]:
        """The new events of choice `index`, or its full response if it is not streamed."""
        return self.parsers[index].take_events()

    def stream_events(self, index: int) -> bytes:
        events = b"".join(sse_event(event, event.get("type")) for event in self.take_events(index))
        if not events and self.parsers[index].is_holding_back:
            return (
                b": keep-alive\n\n"  # A proxy would close a stream that a long call keeps silent.
            )
        return events

    def final_events(self) -> bytes:
        return b""

    def full_response(self) -> dict[str, Any]:
        (response,) = self.take_events(0)
        return response
