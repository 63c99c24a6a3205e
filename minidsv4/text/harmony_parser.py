"""Parses an answer in Harmony, and marks the end of its reasoning as DeepSeek's models do.

deepseek-recipe then writes every protocol's events from that.
"""

import re
from enum import IntEnum

from minidsv4.engine.outputs import FinishReason
from minidsv4.text.markup import HARMONY_TOKENS, MARKED_THINKING_END, SENTINEL
from minidsv4.text.tool_calls import AnswerEnd, ParsedCall, is_valid_arguments

SPECIAL_TOKEN = re.compile(f"({SENTINEL}(?:{'|'.join(map(re.escape, HARMONY_TOKENS))}))")
HEADER_END = SENTINEL + "<|message|>"
NEXT_MESSAGE = f"{SENTINEL}<|end|>{SENTINEL}<|start|>assistant"
RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")
JSON_SYNTAX = re.compile(r'[{}"]')  # which no header has
TOOL_RECIPIENT = re.compile(r"to=functions\.")


class Section(IntEnum):
    """The parts of an answer, in the order that every protocol requires."""

    REASONING = 0
    CONTENT = 1
    TOOL_CALL = 2


class HarmonyParser:
    """A `ToolParser` for an answer that is a series of messages, each with a header."""

    def __init__(self, *, thinking: bool, has_tools: bool, in_final_channel: bool) -> None:
        # The section of the current message, or None inside a header.
        self.section = Section.CONTENT if in_final_channel else None
        self._has_tools = has_tools
        self._furthest_section = Section.REASONING if thinking else Section.CONTENT
        self._keeps_message = in_final_channel
        self._held_back: list[str] = []  # a header; after a call's header, all the rest too
        self._call_header = ""  # once it has ended
        self._has_text = False  # whether a message with a header has been passed on

    @property
    def is_holding_back(self) -> bool:
        return self.section == Section.TOOL_CALL

    def feed(self, text: str) -> str:
        pieces = SPECIAL_TOKEN.split(text)
        return "".join(self._feed_piece(piece) for piece in pieces if piece)

    def finish(self, reason: FinishReason) -> AnswerEnd:
        markup = "".join(self._held_back)
        header = self._call_header or markup
        body = markup[len(header) :].removeprefix(HEADER_END)
        if not self._starts_call(header):
            return AnswerEnd()
        recipient = RECIPIENT.search(header)
        if not recipient:
            return AnswerEnd(self._enter(Section.CONTENT) + markup.removeprefix(NEXT_MESSAGE))
        arguments = SPECIAL_TOKEN.split(body, maxsplit=1)[0]
        after_call = body[len(arguments) :]
        if not body.strip() and reason == "stop":
            arguments = "{}"
        # A header whose end was lost takes in the arguments, and runs on into the next header.
        is_one_header = not JSON_SYNTAX.search(header) and len(set(RECIPIENT.findall(header))) == 1
        if not (self._call_header and is_one_header and is_valid_arguments(arguments)):
            return AnswerEnd(self._enter(Section.CONTENT) + markup[recipient.start() :])

        # The call should have ended the answer. What follows was written without its result.
        second_call = TOOL_RECIPIENT.search(after_call)
        text = ""
        if second_call:
            text = self._enter(Section.CONTENT) + after_call[second_call.start() :]
        elif self._furthest_section == Section.REASONING:
            text = MARKED_THINKING_END
        # deepseek-recipe drops a blank line before calls, which must not be the content's.
        return AnswerEnd(text + "\n\n", [ParsedCall(recipient[1], arguments)])

    def _starts_call(self, header: str) -> bool:
        """JSON in a header is what is left of a damaged call."""
        return self._has_tools and bool(RECIPIENT.search(header) or JSON_SYNTAX.search(header))

    def _feed_piece(self, piece: str) -> str:
        """`piece` is one special token, or text without any."""
        if self.section is None and piece == HEADER_END:
            return self._start_message()
        if self.section in (Section.REASONING, Section.CONTENT):
            if not SPECIAL_TOKEN.fullmatch(piece):
                return piece if self._keeps_message else ""
            self.section = None
        self._held_back.append(piece)
        return ""

    def _start_message(self) -> str:
        """Read the header that has just ended, and return the text that opens its message."""
        header = "".join(self._held_back)
        if self._starts_call(header):
            self.section = Section.TOOL_CALL
            self._call_header = header
            self._held_back.append(HEADER_END)
            return ""
        self._held_back = []
        is_reasoning = RECIPIENT.search(header) or "analysis" in header
        self.section = Section.REASONING if is_reasoning else Section.CONTENT
        # A message that would go back in the protocols' order is dropped.
        self._keeps_message = self._furthest_section <= self.section
        return self._enter(self.section) if self._keeps_message else ""

    def _enter(self, section: Section) -> str:
        """What parts a message in `section` from the previous one."""
        separator = "\n\n" if self._has_text else ""
        if section > self._furthest_section:
            separator = MARKED_THINKING_END
        self._furthest_section = section
        self._has_text = True
        return separator
