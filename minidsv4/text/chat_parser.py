"""The reasoning parser and tool parser: from an answer's text to its protocol's events."""

import json
import re
from copy import copy
from typing import Any

import deepseek_recipe as recipe

from minidsv4.engine.outputs import FinishReason
from minidsv4.text.chat_format import ChatPrompt, starts_in_reasoning
from minidsv4.text.harmony_parser import Section
from minidsv4.text.markup import MARKED_DSML, MARKED_THINKING_END, SENTINEL

UNFINISHED_TAG = re.compile(rf"</?({MARKED_DSML}[^>\n]*)?\Z")
RECIPE_FINISH_REASONS = {
    "stop": recipe.InferenceFinishReason.Stop,
    "length": recipe.InferenceFinishReason.Length,
}


class ChatParser:
    """Splits one answer into reasoning, content and tool calls, with deepseek-recipe's parser.

    `chunk_generator` writes the events of one protocol. If the answer is not streamed, they are
    added up in `full_response`. Call `start`, then `feed` for each token, then `finish`.
    """

    def __init__(self, chunk_generator: Any, prompt: ChatPrompt, full_response: Any = None) -> None:
        options = prompt.parsing_options
        self.num_reasoning_tokens = 0  # counted here, since the library undercounts them
        self._processor = recipe.StreamProcessor(chunk_generator, options)
        self._harmony_parser = copy(prompt.harmony_parser)  # The choices share one prompt.
        self._full_response = full_response
        self._events: list[Any] = []
        self._has_tools = options.parse_tool_calls
        self._in_reasoning = starts_in_reasoning(options)
        self._in_tool_calls = False
        self._unfinished_tag = ""

    def start(self, prompt_tokens: int, cached_tokens: int) -> None:
        usage = recipe.PromptUsage(
            prompt_tokens=prompt_tokens, prompt_cache_hit_tokens=cached_tokens
        )
        self._push(recipe.InferenceChunk.ready(prompt_usage=usage))

    def feed(self, text: str, num_tokens: int) -> bool:
        """Take the text of the next `num_tokens` tokens. True if the answer must end here."""
        if self._harmony_parser:
            section_before = self._harmony_parser.section
            text = self._harmony_parser.translate(text)
            # The tokens of a header do not count as reasoning.
            self._in_reasoning = section_before == self._harmony_parser.section == Section.REASONING
        text = self._unfinished_tag + text
        self._unfinished_tag = ""

        if MARKED_THINKING_END in text:
            self._in_reasoning = False
        if self._in_reasoning:
            self.num_reasoning_tokens += num_tokens
        if self._has_tools:
            if MARKED_DSML in text:
                self._in_tool_calls = True
            # If the answer were cut off inside a tag, the library would pass the tag on as text.
            tag = UNFINISHED_TAG.search(text)
            if tag:
                self._unfinished_tag = tag[0]
                text = text[: tag.start()]
        self._push(recipe.InferenceChunk.text(text, num_tokens))
        return self._processor.finished

    def finish(self, reason: FinishReason) -> None:
        if self._harmony_parser and reason == "stop":
            self._push(recipe.InferenceChunk.text(self._harmony_parser.finish()))
        if not self._in_tool_calls:
            # What looked like the start of a tag was text after all.
            self._push(recipe.InferenceChunk.text(self._unfinished_tag))
        self._push(recipe.InferenceChunk.finish(RECIPE_FINISH_REASONS[reason]))

    def take_events(self) -> list[dict[str, Any]]:
        """The events since the last call, or the full response alone if there is one."""
        events = [self._full_response] if self._full_response else self._events
        self._events = []
        return [json.loads(event.to_json().replace(SENTINEL, "")) for event in events]

    def _push(self, chunk: recipe.InferenceChunk) -> None:
        if self._processor.finished:
            return
        for event in self._processor.push(chunk):
            if self._full_response:
                self._full_response.accumulate(event)
            else:
                self._events.append(event)
