"""The grammar of an answer in DeepSeek's format: reasoning, then content or tool calls.

With D for the DSML token, V4.1 writes a call like this:

    <D calls>
    <D invoke name="weather">
    <D parameter name="city" string="true">Paris</D parameter>
    <D parameter name="days" string="false">3</D parameter>
    </D invoke>
    </D calls>
"""

import json
from collections.abc import Sequence
from typing import Any

from deepseek_recipe import ToolDefinition

from minidsv4.configs.sampling import MAX_GRAMMAR_LENGTH
from minidsv4.errors import RequestError
from minidsv4.text.grammars import (
    ANY_TEXT,
    OutputConstraints,
    json_rule,
    thinking_and_content_rules,
)
from minidsv4.text.markup import DsmlTags
from minidsv4.text.schema_patterns import PatternFilter

# The keywords of a JSON schema that constrain nothing.
ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$schema",
    "$defs",
    "definitions",
}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}

# Lark literals for the rest of a parameter's opening tag, after its name.
STRING_VALUE_START = json.dumps('" string="true">')
JSON_VALUE_START = json.dumps('" string="false">')


def deepseek_grammar(
    constraints: OutputConstraints,
    tools: Sequence[ToolDefinition],
    *,
    thinking_end_id: int | None,
    dsml_id: int | None,
    tags: DsmlTags,
) -> str | None:
    """None if any answer will do. `thinking_end_id` is None if the answer has no reasoning."""
    thinking = thinking_end_id is not None
    if not constraints.needs_grammar(tools, thinking):
        return None
    answers = [] if constraints.require_tool_call else ["content"]
    rules = thinking_and_content_rules(constraints)
    if tools:
        # The lexer is greedy, so free text must take in the start of the tag that ends it.
        opening = f"/{ANY_TEXT}</" if constraints.allows_free_text else json.dumps("\n\n<")
        calls = "call" if constraints.single_tool_call else "call+"
        answers.append(f'{opening} dsml "{tags.calls}>\\n" {calls} "</" dsml "{tags.calls}>"')
        rules.append(f"dsml: <[{dsml_id}]>")
        rules += _CallRules(constraints, tags).build(tools)
    start = f"start: thinking <[{thinking_end_id}]> answer" if thinking else "start: answer"
    return "\n".join([start, "answer: " + " | ".join(answers), *rules])


class _CallRules:
    """Builds the rule named `call`, and the rules that it refers to."""

    def __init__(self, constraints: OutputConstraints, tags: DsmlTags) -> None:
        self.constraints = constraints
        self.tags = tags
        self.parameter_end = f'dsml "{tags.parameter}>\\n"'
        self.num_schema_chars = 0
        self.pattern_filter = PatternFilter()
        any_name = f'/{tags.parameter} name="[^"<>\\n]+/'
        self.rules = [
            f'any_parameter: "<" dsml {any_name} (any_text | any_json) {self.parameter_end}',
            f"any_text: {STRING_VALUE_START} /{ANY_TEXT}<\\//",
            f'any_json: {JSON_VALUE_START} any_value "</"',
            f"any_value: {json_rule({})}",
        ]

    def build(self, tools: Sequence[ToolDefinition]) -> list[str]:
        calls = []
        for tool in self.constraints.allowed_tools(tools):
            opening = json.dumps(f'{self.tags.invoke} name="{tool.name}">\n')
            calls.append(f"{opening} {self._parameters(tool)}")
        any_call = " | ".join(calls)
        call_end = f'("</" | "\\n</") dsml "{self.tags.invoke}>\\n"'
        return [f'call: "<" dsml ({any_call}) {call_end}', *self.rules]

    def _parameters(self, tool: ToolDefinition) -> str:
        """A call is held to its tool's schema if the tool is strict or the call is forced."""
        strict = tool.name in self.constraints.strict_tools
        if not (strict or self.constraints.require_tool_call):
            return "any_parameter*"
        schema = self.pattern_filter.apply(tool.parameters or {})
        if _is_plain_object(schema):
            names = schema.get("properties", {})
            return " ".join(self._parameter(name, schema, strict) for name in names)
        if strict:
            raise RequestError(
                f"the strict tool {tool.name} needs a plain object schema that lists its properties"
            )
        return "any_parameter*"

    def _parameter(self, name: str, tool_schema: dict[str, Any], strict: bool) -> str:
        value_schema = tool_schema["properties"][name]
        value_rule = self._add_json_rule(_self_contained(value_schema, tool_schema), strict)
        json_form = f'{JSON_VALUE_START} {value_rule} "</"'
        any_form = " | ".join([*_unquoted_string_forms(value_schema), json_form])
        opening = json.dumps(f'{self.tags.parameter} name="{name}')
        parameter = f'("<" dsml {opening} ({any_form}) {self.parameter_end})'
        return parameter if name in tool_schema.get("required", []) else f"{parameter}?"

    def _add_json_rule(self, schema: dict[str, Any], strict: bool) -> str:
        """Add a rule for `schema`, and return its name."""
        name = f"value_{len(self.rules)}"
        rule = f"{name}: {json_rule(schema, strict)}"
        # Each rule may copy its tool's whole schema, so the size is checked as it grows.
        self.num_schema_chars += len(rule)
        if self.num_schema_chars > MAX_GRAMMAR_LENGTH:
            raise RequestError(f"the tools' schemas exceed {MAX_GRAMMAR_LENGTH} characters")
        self.rules.append(rule)
        return name


def _is_plain_object(schema: dict[str, Any]) -> bool:
    """Whether one tag for each property can express all that the schema says."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    return (
        schema.keys() <= ANNOTATIONS | OBJECT_KEYWORDS
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not any('"' in name for name in properties)
    )


def _self_contained(value_schema: Any, tool_schema: dict[str, Any]) -> dict[str, Any]:
    """A property's schema, in which references into its tool's schema still resolve."""
    local_reference = '"$ref": "#'
    wrapped = {"allOf": [value_schema]}
    if local_reference not in json.dumps(wrapped):
        return wrapped
    text = json.dumps(wrapped | {"$defs": {"tool": tool_schema}})
    return json.loads(text.replace(local_reference, local_reference + "/$defs/tool"))


def _unquoted_string_forms(schema: Any) -> list[str]:
    """The ways to write a value of `schema` as the model writes strings: without quotes.

    Any string that these forms miss can still be written as JSON.
    """
    if not isinstance(schema, dict):
        return []
    keywords = schema.keys() - ANNOTATIONS
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [form for branch in schema["anyOf"] for form in _unquoted_string_forms(branch)]
    types = schema.get("type", "string")
    if not isinstance(types, list):
        types = [types]
    if "string" not in types or not keywords <= {"type", "enum"}:
        return []
    options = schema.get("enum")
    if not isinstance(options, list):
        return ["any_text"]
    literals = [json.dumps(f"{option}</") for option in options if isinstance(option, str)]
    return [f"{STRING_VALUE_START} {literal}" for literal in literals]
