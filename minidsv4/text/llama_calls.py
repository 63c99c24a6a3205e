"""The parser and the grammar of tool calls in the JSON format of Llama 3.1 to 3.3.

A call is `{"name": "weather", "parameters": {"city": "Paris"}}`. It is either the start of the
answer, or follows the token `<|python_tag|>`.
"""

import json
import re
from collections.abc import Sequence

from deepseek_recipe import ToolDefinition

from minidsv4.engine.outputs import FinishReason
from minidsv4.text.grammars import ANY_TEXT, OutputConstraints, json_arguments_rules
from minidsv4.text.markup import MARKED_PYTHON_TAG, PYTHON_TAG
from minidsv4.text.tool_calls import AnswerEnd, ParsedCall, is_valid_arguments

# The models sometimes copy the "type" from the tools' definitions, or say "arguments".
BEFORE_NAME = r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
CALL_START = re.compile(
    rf'({re.escape(MARKED_PYTHON_TAG)})?{BEFORE_NAME}"(?P<name>[\w.:-]+)"\s*,'
    r'\s*"(parameters|arguments)"\s*:\s*'
)
# Anything else after the brace suggests that it closed the call too early.
CALL_END = re.compile(rf"\s*\}}[\s;]*(?=\{{|{re.escape(MARKED_PYTHON_TAG)}|\Z)")


class LlamaToolParser:
    """A `ToolParser` for Llama. Without `allows_untagged`, JSON that has no tag is content."""

    def __init__(self, tool_names: frozenset[str], *, allows_untagged: bool) -> None:
        self._tool_names = tool_names
        self._may_start_call = allows_untagged
        self._held_back: list[str] = []
        self.is_holding_back = False

    def feed(self, text: str) -> str:
        if not self._tool_names:
            return text.replace(MARKED_PYTHON_TAG, "")
        if self._may_start_call and text.strip():
            self._may_start_call = False
            self.is_holding_back = text.lstrip().startswith("{")
        self._held_back.append(text)
        if self.is_holding_back or self._may_start_call:
            return ""
        text, tag, rest = "".join(self._held_back).partition(MARKED_PYTHON_TAG)
        self.is_holding_back = bool(tag)
        self._held_back = [tag + rest]
        return text

    def finish(self, reason: FinishReason) -> AnswerEnd:
        markup = "".join(self._held_back)
        calls = []
        position = 0
        decoder = json.JSONDecoder()
        while start := CALL_START.match(markup, position):
            try:
                _, arguments_end = decoder.raw_decode(markup, start.end())
            except (ValueError, RecursionError):
                break
            arguments = markup[start.end() : arguments_end].replace(MARKED_PYTHON_TAG, PYTHON_TAG)
            end = CALL_END.match(markup, arguments_end)
            # An answer in JSON may well have a "name", so only a tool's name makes it a call.
            if not (end and start["name"] in self._tool_names and is_valid_arguments(arguments)):
                break
            calls.append(ParsedCall(start["name"], arguments))
            position = end.end()
        return AnswerEnd(markup[position:].removeprefix(MARKED_PYTHON_TAG), calls)


def llama_grammar(
    constraints: OutputConstraints,
    tools: Sequence[ToolDefinition],
    *,
    python_tag_id: int,
    allows_untagged: bool,
) -> str | None:
    """None if any answer will do. Like the templates, it has one call in an answer."""
    if not constraints.needs_grammar(tools, thinking=False):
        return None
    allowed_tools = constraints.allowed_tools(tools)
    calls = []
    for index, tool in enumerate(allowed_tools):
        opening = json.dumps(f'{{"name": "{tool.name}", "parameters": ')
        calls.append(f'{opening} arguments_{index} "}}"')
    rules = ["call: " + " | ".join(calls), *json_arguments_rules(constraints, allowed_tools)]
    if not constraints.content.is_free:
        rules.append(f"content: {constraints.content.rule_body()}")

    tag = f"<[{python_tag_id}]>"
    answers = [f"{tag}? call" if allows_untagged else f"{tag} call"]
    if constraints.allows_free_text:
        # Free text must not pass for a call, which would then escape its schema.
        names = "|".join(re.escape(tool.name) for tool in tools)
        rules.append(f'TEXT: /{ANY_TEXT}/ & ~/{BEFORE_NAME}"({names})"{ANY_TEXT}/')
        answers.append(f"TEXT ({tag} call)?")
    elif not constraints.require_tool_call:
        answers.append("content")
    return "\n".join(["start: " + " | ".join(answers), *rules])
