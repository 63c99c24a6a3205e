"""Grammars for JSON and for reasoning and tool calls, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deepseek_recipe import ToolDefinition

from minidsv4.configs.sampling import MAX_GRAMMAR_LENGTH
from minidsv4.errors import RequestError

MAX_SCHEMA_OBJECTS = 5000  # compiling takes time quadratic in these
# With free whitespace, a weak model can pad until it runs out of tokens.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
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
ANY = "(?s:.*)"
THINKING_END, DSML = "</think>", "｜DSML｜"
Tags = tuple[
    str, str, str
]  # what follows DSML in the tags of a block of calls, of a call and of a parameter


@dataclass(frozen=True)
class Demands:
    """What a request requires of its answer."""

    schema: dict[str, Any] | None = None  # of the content
    must_call: bool = False
    only_tool: str | None = None
    one_call: bool = False
    strict_tools: frozenset[str] = frozenset()
    thinking_budget: int | None = None

    def bind(self, tools: Sequence[ToolDefinition], thinking: bool) -> bool:
        """False if any answer will do, which then needs no grammar."""
        checks_calls = tools and (self.must_call or self.one_call or self.strict_tools)
        return bool(self.schema is not None or checks_calls or (self.thinking_budget and thinking))


def json_rule(schema: dict[str, Any], strict: bool = True) -> str:
    """A keyword that cannot be enforced is an error only if `strict`."""
    text = json.dumps(schema | {"x-guidance": JSON_OPTIONS | {"lenient": not strict}})
    if text.count("{") > MAX_SCHEMA_OBJECTS:
        raise RequestError(f"a schema holds more than {MAX_SCHEMA_OBJECTS} objects")
    return f"%json {text}"


def _text_rules(demands: Demands) -> list[str]:
    budget = f"[max_tokens={demands.thinking_budget}]" if demands.thinking_budget else ""
    content = f"/{ANY}/" if demands.schema is None else json_rule(demands.schema)
    return [f"thinking{budget}: /{ANY}/", f"content: {content}"]


def harmony_grammar(
    demands: Demands,
    tools: Sequence[ToolDefinition],
    thinking: bool,
    in_final: bool,
    ids: Mapping[str, int],
) -> str | None:
    """A call ends the answer, so there is never a second."""
    if in_final or not demands.bind(tools, thinking):
        return None if demands.schema is None else f"start: {json_rule(demands.schema)}"
    start, end, channel, message = (
        f"<[{ids[f'<|{name}|>']}]>" for name in ("start", "end", "channel", "message")
    )
    again = f'{end} {start} "assistant"'
    answers = [] if demands.must_call else [f'{channel} "final" body content']
    rules = [
        *_text_rules(demands),
        f'body: (" json" | " "? <[{ids["<|constrain|>"]}]> "json")? {message}',
    ]
    free = not demands.must_call and demands.schema is None
    preamble = f'({channel} "commentary" {message} /{ANY}/ {again})? ' if free else ""
    for index, tool in enumerate(tool for tool in tools if demands.only_tool in (None, tool.name)):
        strict, to = tool.name in demands.strict_tools, f" to=functions.{tool.name}"
        schema = tool.parameters if strict or demands.must_call else None
        rules.append(f"arguments_{index}: {json_rule({'type': 'object'} | (schema or {}), strict)}")
        header = (
            f'{json.dumps(to)} {channel} "commentary" | {channel} {json.dumps("commentary" + to)}'
        )
        answers.append(f"{preamble}({header}) body arguments_{index}")
    analysis = f'({channel} "analysis" {message} thinking {again})? ' if thinking else ""
    return "\n".join([f"start: {analysis}({' | '.join(answers)})", *rules])


def answer_grammar(
    demands: Demands,
    tools: Sequence[ToolDefinition],
    thinking_end: int | None,
    dsml: int | None,
    tags: Tags,
) -> str | None:
    """In DeepSeek's markup, if any. `thinking_end` is None if the answer starts outside reasoning."""
    if not demands.bind(tools, thinking_end is not None):
        return None
    answers, rules = [] if demands.must_call else ["content"], _text_rules(demands)
    if tools:
        # The lexer is greedy, so free text must take in the start of the tag that ends it.
        opening = '"\\n\\n<"' if demands.must_call or demands.schema is not None else f"/{ANY}</"
        answers.append(
            f'{opening} dsml "{tags[0]}>\\n" call{"" if demands.one_call else "+"} "</" dsml "{tags[0]}>"'
        )
        rules += [f"dsml: <[{dsml}]>", *_call_rules(demands, tools, *tags[1:])]
    start = (
        "start: answer" if thinking_end is None else f"start: thinking <[{thinking_end}]> answer"
    )
    return "\n".join([start, "answer: " + " | ".join(answers), *rules])


def _call_rules(
    demands: Demands, tools: Sequence[ToolDefinition], invoke: str, parameter: str
) -> list[str]:
    """A call is held to its tool's schema if the tool is strict or the call is forced."""
    rules = [
        f'any_parameter: "<" dsml /{parameter} name="[^"<>\\n]+/ (any_text | any_json) dsml "{parameter}>\\n"',
        f'any_text: "\\" string=\\"true\\">" /{ANY}<\\//',
        'any_json: "\\" string=\\"false\\">" any_value "</"',
        "any_value: " + json_rule({}),
    ]
    calls, size = [], 0
    for tool in tools:
        if demands.only_tool not in (None, tool.name):
            continue
        schema, strict = tool.parameters or {}, tool.name in demands.strict_tools
        parameters = ["any_parameter*"]
        if (strict or demands.must_call) and (properties := _properties(schema)) is not None:
            parameters = []
            for name, value in properties.items():
                rule, head = f"value_{len(rules)}", json.dumps(f'{parameter} name="{name}')
                rules.append(f"{rule}: {json_rule(_standalone(value, schema), strict)}")
                if (size := size + len(rules[-1])) > MAX_GRAMMAR_LENGTH:
                    raise RequestError(f"the tools' schemas exceed {MAX_GRAMMAR_LENGTH} characters")
                forms = " | ".join(
                    [*_bare_strings(value), f'"\\" string=\\"false\\">" {rule} "</"']
                )
                optional = "" if name in schema.get("required", []) else "?"
                parameters.append(f'("<" dsml {head} ({forms}) dsml "{parameter}>\\n"){optional}')
        elif strict:
            raise RequestError(
                f"the strict tool {tool.name} needs a plain object schema that lists its properties"
            )
        calls.append(json.dumps(f'{invoke} name="{tool.name}">\n') + " " + " ".join(parameters))
    return [f'call: "<" dsml ({" | ".join(calls)}) ("</" | "\\n</") dsml "{invoke}>\\n"', *rules]


def _properties(schema: dict[str, Any]) -> dict[str, Any] | None:
    """None if the schema says more of the whole object than one tag for each property can."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    plain = schema.keys() <= ANNOTATIONS | {
        "type",
        "properties",
        "required",
        "additionalProperties",
    }
    if not (plain and isinstance(properties, dict) and isinstance(required, list)):
        return None
    listed = all(isinstance(name, str) and name in properties for name in required)
    return properties if listed and not any('"' in name for name in properties) else None


def _standalone(value: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A property's schema, with the references into its tool's schema still resolving."""
    text = json.dumps({"allOf": [value]})
    if '"$ref": "#' not in text:
        return json.loads(text)
    text = json.dumps({"allOf": [value], "$defs": {"tool": root}})
    return json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))


def _bare_strings(schema: Any) -> list[str]:
    """The model writes a string without quotes. Any string that these forms miss can be written as JSON."""
    if not isinstance(schema, dict):
        return []
    keywords, kinds = schema.keys() - ANNOTATIONS, schema.get("type", "string")
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [form for branch in schema["anyOf"] for form in _bare_strings(branch)]
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]) or not keywords <= {
        "type",
        "enum",
    }:
        return []
    if not isinstance(options := schema.get("enum"), list):
        return ["any_text"]
    return [
        '"\\" string=\\"true\\">" ' + json.dumps(f"{option}</")
        for option in options
        if isinstance(option, str)
    ]
