"""What a request requires of its output, and the grammar rules that every chat format shares.

Grammars are written in llguidance's Lark syntax, in which `<[7]>` is the token with id 7.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deepseek_recipe import ToolDefinition

from minidsv4.errors import RequestError
from minidsv4.text.schema_patterns import PatternFilter

MAX_SCHEMA_OBJECTS = 5000  # Compiling takes time quadratic in their number.
# With free whitespace, a weak model can pad until it runs out of tokens.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANY_TEXT = "(?s:.*)"


@dataclass(frozen=True)
class ContentFormat:
    """What the content of an answer must be. At most one field is set."""

    schema: dict[str, Any] | None = None
    rule: str | None = None  # the body of a rule

    @property
    def is_free(self) -> bool:
        return self.schema is None and self.rule is None

    def rule_body(self) -> str:
        if self.schema is not None:
            return json_rule(self.schema)
        return f"/{ANY_TEXT}/" if self.rule is None else self.rule

    def grammar(self) -> str | None:
        """The grammar of an output that is the content alone. None if any text will do."""
        return None if self.is_free else f"start: {self.rule_body()}"


@dataclass(frozen=True, kw_only=True)
class OutputConstraints:
    """What a chat request requires of its answer, whichever protocol it came in."""

    content: ContentFormat = ContentFormat()
    require_tool_call: bool = False
    named_tool: str | None = None  # the only tool that may be called
    single_tool_call: bool = False
    strict_tools: frozenset[str] = frozenset()  # those whose arguments must follow their schema
    thinking_budget: int | None = None  # in tokens

    @property
    def allows_free_text(self) -> bool:
        return self.content.is_free and not self.require_tool_call

    def allowed_tools(self, tools: Sequence[ToolDefinition]) -> list[ToolDefinition]:
        return [tool for tool in tools if self.named_tool in (None, tool.name)]

    def needs_grammar(self, tools: Sequence[ToolDefinition], thinking: bool) -> bool:
        """False if any answer will do."""
        limits_calls = tools and (
            self.require_tool_call or self.single_tool_call or self.strict_tools
        )
        limits_thinking = thinking and self.thinking_budget
        return bool(not self.content.is_free or limits_calls or limits_thinking)


def json_rule(schema: dict[str, Any], strict: bool = True) -> str:
    """A rule body for JSON. A keyword that cannot be enforced is an error only if `strict`."""
    options = JSON_OPTIONS | {"lenient": not strict}
    text = json.dumps(schema | {"x-guidance": options})
    if text.count("{") > MAX_SCHEMA_OBJECTS:
        raise RequestError(f"a schema holds more than {MAX_SCHEMA_OBJECTS} objects")
    return f"%json {text}"


def thinking_and_content_rules(constraints: OutputConstraints) -> list[str]:
    """The rules named `thinking` and `content`."""
    budget = f"[max_tokens={constraints.thinking_budget}]" if constraints.thinking_budget else ""
    return [f"thinking{budget}: /{ANY_TEXT}/", f"content: {constraints.content.rule_body()}"]


def json_arguments_rules(
    constraints: OutputConstraints, tools: Sequence[ToolDefinition]
) -> list[str]:
    """The rules named `arguments_0` and so on, for formats in which arguments are a JSON object.

    A call is held to its tool's schema if the tool is strict or the call is forced.
    """
    pattern_filter = PatternFilter()
    rules = []
    for index, tool in enumerate(tools):
        strict = tool.name in constraints.strict_tools
        schema = {"type": "object"}
        if strict or constraints.require_tool_call:
            schema |= pattern_filter.apply(tool.parameters or {})
        rules.append(f"arguments_{index}: {json_rule(schema, strict)}")
    return rules
