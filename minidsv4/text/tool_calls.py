"""What the tool parsers of all chat formats share.

A streamed call cannot be taken back, and no text may follow one. So a parser holds an answer back
from its first call to its end, and then gives the calls that are whole, and the rest as text.
"""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, Protocol

from minidsv4.engine.outputs import FinishReason
from minidsv4.text.markup import MARKED_DSML, SENTINEL

MAX_ARGUMENT_DEPTH = 100  # The client could not send a deeper call back in its next request.
FIRST_ARGUMENT = re.compile(r'\{\s*(?P<key>"(?:[^"\\]|\\.)*")\s*:\s*')
JSON_WHITESPACE = " \t\r\n"


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: str  # a JSON object that `is_valid_arguments`, spelled as the model wrote it

    def to_dsml(self) -> str:
        """Markup from which deepseek-recipe writes the events of this call, in any protocol."""
        invoke = f'<{MARKED_DSML} invoke name="{self.name}">'
        invoke_end = f"</{MARKED_DSML} invoke>"
        # Sentinels are removed from the events, so one that the model wrote is escaped.
        arguments = self.arguments.strip().replace(SENTINEL, f"\\u{ord(SENTINEL):04x}")
        first = FIRST_ARGUMENT.match(arguments)
        if not first:
            return invoke + invoke_end
        # The library copies a key up to its first space, and a JSON value without reading it. So
        # all the rest of the object can pass for the first argument's value.
        key = first["key"].replace(" ", "\\u0020")
        rest = arguments[first.end() :].removesuffix("}")
        parameter = f'<{MARKED_DSML} parameter name={key} string="false">{rest}'
        return f"{invoke}{parameter}</{MARKED_DSML} parameter>{invoke_end}"


@dataclass(frozen=True)
class AnswerEnd:
    """What a parser has made of the output that it held back."""

    text: str = ""  # all that is no call
    calls: list[ParsedCall] = field(default_factory=list)


class ToolParser(Protocol):
    """Takes the tool calls out of one answer."""

    @property
    def is_holding_back(self) -> bool:
        """Whether a call may have begun, so that nothing more is passed on before the end."""

    def feed(self, text: str) -> str:
        """Take the next piece of the answer, and return what cannot be part of a call."""

    def finish(self, reason: FinishReason) -> AnswerEnd: ...


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _is_portable(value: Any, depth: int = 0) -> bool:
    """False for what Python's JSON reader allows, but other readers refuse or change."""
    match value:
        case float():
            return math.isfinite(value)
        case str():
            return not re.search(r"[\ud800-\udfff]", value)
        case list():
            return depth < MAX_ARGUMENT_DEPTH and all(_is_portable(x, depth + 1) for x in value)
        case dict():
            return _is_portable([*value, *value.values()], depth)
    return True


def is_valid_json(text: str) -> bool:
    """Whether `text` is one JSON value, which every client will read alike."""
    try:
        return _is_portable(json.loads(text, object_pairs_hook=_without_duplicates))
    except (ValueError, RecursionError):
        return False


def is_valid_arguments(text: str) -> bool:
    return text.lstrip(JSON_WHITESPACE).startswith("{") and is_valid_json(text)
