"""The reasoning parser and tool parser: from an answer's text to its protocol's events."""

import json
from copy import deepcopy
from typing import Any

import deepseek_recipe as recipe

from minidsv4.engine.outputs import FinishReason
from minidsv4.text.chat_format import ChatPrompt, starts_in_reasoning
from minidsv4.text.deepseek_parser import DeepseekToolParser
from minidsv4.text.harmony_parser import HarmonyParser, Section
from minidsv4.text.markup import MARKED_DSML, MARKED_THINKING_END, SENTINEL
from minidsv4.text.tool_calls import AnswerEnd, ParsedCall

RECIPE_FINISH_REASONS = {
    "stop": recipe.InferenceFinishReason.Stop,
    "length": recipe.InferenceFinishReason.Length,
}


class ChatParser:
    """Splits one answer into reasoning, content and tool calls.

    The format's `ToolParser` takes the calls out. deepseek-recipe parts the reasoning from the
    content, finds stop strings, and gets the calls only once they have been checked.

    `chunk_generator` writes the events of one protocol. If the answer is not streamed, they are
    added up in `full_response`. Call `start`, then `feed` for each token, then `finish`.
    """

    def __init__(self, chunk_generator: Any, prompt: ChatPrompt, full_response: Any = None) -> None:
        options = prompt.parsing_options
        self.num_reasoning_tokens = 0  # counted here, since the library undercounts them
        self._processor = recipe.StreamProcessor(chunk_generator, options)
        self._tool_parser = deepcopy(prompt.tool_parser)  # The choices share one prompt.
        if self._tool_parser is None and options.parse_tool_calls:
            self._tool_parser = DeepseekToolParser()
        self._full_response = full_response
        self._events: list[Any] = []
        self._in_reasoning = starts_in_reasoning(options)
        self._strips_leading_space = prompt.strips_leading_space
        self._calls: list[ParsedCall] = []

    @property
    def is_holding_back(self) -> bool:
        """Whether a tool call is being written, so that no more text comes before the end."""
        return self._tool_parser is not None and self._tool_parser.is_holding_back

    def start(self, prompt_tokens: int, cached_tokens: int) -> None:
        usage = recipe.PromptUsage(
            prompt_tokens=prompt_tokens, prompt_cache_hit_tokens=cached_tokens
        )
        self._push(recipe.InferenceChunk.ready(prompt_usage=usage))

    def feed(self, text: str, num_tokens: int) -> bool:
        """Take the text of the next `num_tokens` tokens. True if the answer must end here."""
        if self._strips_leading_space and text:
            self._strips_leading_space = False
            text = text.removeprefix(" ")
        if MARKED_THINKING_END in text:
            self._in_reasoning = False
        if isinstance(self._tool_parser, HarmonyParser):
            section_before = self._tool_parser.section
            text = self._tool_parser.feed(text)
            # The tokens of a header do not count as reasoning.
            self._in_reasoning = section_before == self._tool_parser.section == Section.REASONING
        elif self._tool_parser:
            text = self._tool_parser.feed(text)
        if self._in_reasoning:
            self.num_reasoning_tokens += num_tokens
        self._push(recipe.InferenceChunk.text(text, num_tokens))
        return self._processor.finished

    def finish(self, reason: FinishReason) -> None:
        if self._tool_parser:
            self._push_answer_end(self._tool_parser.finish(reason))
        self._push(recipe.InferenceChunk.finish(RECIPE_FINISH_REASONS[reason]))

    def take_events(self) -> list[dict[str, Any]]:
        """The events since the last call, or the full response alone if there is one."""
        pending = [self._full_response] if self._full_response else self._events
        self._events = []
        events = [json.loads(event.to_json().replace(SENTINEL, "")) for event in pending]
        if isinstance(self._full_response, recipe.MessagesResponse):
            # This response holds arguments as values, and the library would round long integers.
            blocks = [block for block in events[0]["content"] if block["type"] == "tool_use"]
            for block, call in zip(blocks, self._calls, strict=False):
                block["input"] = json.loads(call.arguments)
        return events

    def _push_answer_end(self, end: AnswerEnd) -> None:
        text = end.text
        if text and self._in_reasoning and self.is_holding_back:
            # A call ends the reasoning even without the token for that, and so does a damaged one.
            text = MARKED_THINKING_END + text
        if end.calls:
            self._calls = end.calls
            invokes = "".join(call.to_dsml() for call in end.calls)
            text += f"<{MARKED_DSML} calls>{invokes}</{MARKED_DSML} calls>"
        self._push(recipe.InferenceChunk.text(text))

    def _push(self, chunk: recipe.InferenceChunk) -> None:
        if self._processor.finished:
            return
        for event in self._processor.push(chunk):
            if self._full_response:
                self._full_response.accumulate(event)
            else:
                self._events.append(event)
