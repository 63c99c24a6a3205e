"""Parses an answer in Harmony, and translates it into DeepSeek's markup.

deepseek-recipe then writes every protocol's events from that, as it does for DeepSeek's models.
"""

import re
from enum import IntEnum

from minidsv4.text.markup import HARMONY_TOKENS, MARKED_DSML, MARKED_THINKING_END, SENTINEL

SPECIAL_TOKEN = re.compile(f"({SENTINEL}(?:{'|'.join(map(re.escape, HARMONY_TOKENS))}))")
HEADER_END = SENTINEL + "<|message|>"
RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")
EMPTY_ARGUMENTS = re.compile(r"\s*(\{\s*\}\s*)?")
FIRST_ARGUMENT = re.compile(r'(?s)\s*\{\s*"(?P<name>[^"]*)"\s*:\s*(?P<rest>\S.*)')


class Section(IntEnum):
    """The parts of an answer, in the order that every protocol requires."""

    REASONING = 0
    CONTENT = 1
    TOOL_CALL = 2


class HarmonyParser:
    """Translates one answer as it arrives: a series of messages, each with a header."""

    def __init__(self, *, thinking: bool, has_tools: bool, in_final_channel: bool) -> None:
        # The section of the current message, or None inside a header.
        self.section = Section.CONTENT if in_final_channel else None
        self._has_tools = has_tools
        self._furthest_section = Section.REASONING if thinking else Section.CONTENT
        self._keeps_message = in_final_channel
        self._header = ""
        self._separator = ""  # between two messages of one section
        # A call's arguments, held back until their first key is complete.
        self._pending_arguments: str | None = None

    def translate(self, text: str) -> str:
        """DeepSeek's markup for the next piece of the answer."""
        pieces = SPECIAL_TOKEN.split(text)
        return "".join(self._translate_piece(piece) for piece in pieces if piece)

    def finish(self) -> str:
        """The markup that ends a call whose arguments never had a first key."""
        if self._pending_arguments is None:
            return ""
        call_end = f"\n</{MARKED_DSML} invoke>"
        if EMPTY_ARGUMENTS.fullmatch(self._pending_arguments):
            return call_end
        # DeepSeek's markup holds only objects, so any other text is wrapped in one.
        return (
            f'<{MARKED_DSML} parameter name="arguments" string="true">'
            f"{self._pending_arguments}</{MARKED_DSML} parameter>{call_end}"
        )

    def _translate_piece(self, piece: str) -> str:
        """`piece` is one special token, or text without any."""
        if self.section is None and piece == HEADER_END:
            return self._start_message()
        if self.section is None or SPECIAL_TOKEN.fullmatch(piece):
            self.section = None
            self._header += piece
            return ""
        if not self._keeps_message:
            return ""
        if self._pending_arguments is None:
            return piece

        self._pending_arguments += piece
        first = FIRST_ARGUMENT.match(self._pending_arguments)
        if not first:
            return ""
        # deepseek-recipe copies a JSON value without reading it, so all the rest of the object can
        # pass for the first argument's value.
        self._pending_arguments = None
        return f'<{MARKED_DSML} parameter name="{first["name"]}" string="false">{first["rest"]}'

    def _start_message(self) -> str:
        """Read the header that has just ended, and return the markup that opens its message."""
        recipient = RECIPIENT.search(self._header)
        tool_name = recipient[1] if recipient and self._has_tools else None
        if tool_name:
            self.section = Section.TOOL_CALL
        elif recipient or "analysis" in self._header:
            self.section = Section.REASONING
        else:
            self.section = Section.CONTENT
        self._header = ""

        # A message that would go back in the protocols' order is dropped, as is any after a call.
        previous = self._furthest_section
        self._furthest_section = max(previous, self.section)
        self._keeps_message = previous <= self.section and previous != Section.TOOL_CALL
        if not self._keeps_message:
            return ""

        markup = ""
        if self.section == previous:
            markup = self._separator
        elif previous == Section.REASONING:
            markup = MARKED_THINKING_END
        self._separator = "\n\n"
        if tool_name:
            self._pending_arguments = ""
            markup += f'\n\n<{MARKED_DSML} calls>\n<{MARKED_DSML} invoke name="{tool_name}">\n'
        return markup
