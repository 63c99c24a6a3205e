"""Parses DeepSeek's tool calls, whose markup `deepseek_grammar.py` shows.

deepseek-recipe's own parser skips whatever it does not expect, and so can merge two calls or lose
an argument. This one takes a call only if every character of it is accounted for.
"""

import json
import re

from minidsv4.engine.outputs import FinishReason
from minidsv4.text.markup import DSML, MARKED_DSML, MARKED_THINKING_END, THINKING_END
from minidsv4.text.tool_calls import AnswerEnd, ParsedCall, is_valid_arguments, is_valid_json

TAG_START = f"<{MARKED_DSML}"
# V4.1 has a space before a tag's name, and V4 has none. Either model may write either.
OPEN = f"<{MARKED_DSML} ?"
CLOSE = f"</{MARKED_DSML} ?"
CALLS_START = re.compile(rf"{OPEN}\w*calls>")
CALLS_END = re.compile(rf"{CLOSE}\w*calls>")
BEFORE_INVOKE = re.compile(f"(?={OPEN}invoke)")
INVOKE_START = re.compile(rf'{OPEN}invoke\s+name="(?P<name>[\w.:-]+)"\s*(?P<self_closing>/)?>')
INVOKE_END = re.compile(rf"\s*{CLOSE}invoke\s*>")
# A DSML token in a value means that a tag was lost.
PARAMETER = re.compile(
    rf'\s*{OPEN}parameter\s+name="(?P<name>[^"\n]*)"\s+string="(?P<is_string>true|false)"\s*>'
    rf"(?P<value>(?s:(?!{MARKED_DSML}).)*?){CLOSE}parameter\s*>"
)
PART_OF_CALL = re.compile(f"{MARKED_DSML} ?(parameter|invoke)")
UNFINISHED_TAG = re.compile(rf"</?({MARKED_DSML} ?\w*)?")


class DeepseekToolParser:
    """A `ToolParser` for DeepSeek V4 and V4.1."""

    def __init__(self) -> None:
        self._held_back: list[str] = []
        self._possible_tag = ""  # a last "<", until the next token shows what it begins

    @property
    def is_holding_back(self) -> bool:
        return bool(self._held_back)

    def feed(self, text: str) -> str:
        if self._held_back:
            self._held_back.append(text)
            return ""
        text, tag_start, rest = (self._possible_tag + text).partition(TAG_START)
        self._possible_tag = ""
        if tag_start:
            self._held_back.append(tag_start + rest)
        elif text.endswith("<"):
            self._possible_tag = "<"
            return text[:-1]
        return text

    def finish(self, reason: FinishReason) -> AnswerEnd:
        markup = self._possible_tag + "".join(self._held_back)
        # An answer has one block of calls. Any other is text.
        block, *after_block = CALLS_END.split(markup, maxsplit=1)
        before_calls, *invokes = BEFORE_INVOKE.split(block)
        calls = []
        unparsed = [CALLS_START.sub("", before_calls)]
        for invoke in invokes:
            parsed = _parse_invoke(invoke)
            calls += parsed.calls
            unparsed.append(parsed.text)
        if not calls:
            return AnswerEnd(_spell_dsml(markup))
        text = "".join(part for part in [*unparsed, *after_block] if part.strip())
        return AnswerEnd(_spell_dsml(text), calls)


def _parse_invoke(markup: str) -> AnswerEnd:
    """Parse the markup from one `invoke` tag up to the next."""
    damaged = AnswerEnd(markup)
    start = INVOKE_START.match(markup)
    if not start:
        return damaged
    position = start.end()
    members = []
    if not start["self_closing"]:
        while parameter := PARAMETER.match(markup, position):
            key = json.dumps(_spell_thinking_end(parameter["name"]), ensure_ascii=False)
            value = _spell_thinking_end(parameter["value"])
            if parameter["is_string"] == "true":
                value = json.dumps(value, ensure_ascii=False)
            # Each value is checked alone, since `1, "b": 2` would pass inside the object.
            if MARKED_DSML in key or not is_valid_json(value):
                return damaged
            members.append(f"{key}: {value}")
            position = parameter.end()
        end = INVOKE_END.match(markup, position)
        if not end:
            return damaged
        position = end.end()

    arguments = "{" + ", ".join(members) + "}"
    rest = markup[position:]
    was_closed_early = PART_OF_CALL.search(rest)
    if was_closed_early or not is_valid_arguments(arguments):
        return damaged
    if UNFINISHED_TAG.fullmatch(rest.strip()):
        rest = ""
    return AnswerEnd(rest, [ParsedCall(start["name"], arguments)])


def _spell_thinking_end(text: str) -> str:
    """Inside an argument, the token that ends reasoning is only its spelling."""
    return text.replace(MARKED_THINKING_END, THINKING_END)


def _spell_dsml(text: str) -> str:
    """Text in which deepseek-recipe will find no call."""
    return text.replace(MARKED_DSML, DSML)
