"""Grammars for JSON and for DeepSeek's reasoning and tool calls, in llguidance's Lark syntax."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deepseek_recipe import ToolDefinition

from minidsv4.configs.sampling import MAX_GRAMMAR_LENGTH
from minidsv4.errors import RequestError

MAX_SCHEMA_OBJECTS = 5000  # compiling takes time quadratic in these
# With free whitespace, a weak model can pad until it runs out of tokens.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions"}
ANY = "(?s:.*)"


@dataclass(frozen=True)
class Demands:
    """What a request requires of its answer."""

    schema: dict[str, Any] | None = None  # of the content
    must_call: bool = False
    only_tool: str | None = None
    one_call: bool = False
    strict_tools: frozenset[str] = frozenset()
    thinking_budget: int | None = None


def json_rule(schema: dict[str, Any], strict: bool = True) -> str:
    """A keyword that cannot be enforced is an error only if `strict`."""
    text = json.dumps(schema | {"x-guidance": JSON_OPTIONS | {"lenient": not strict}})
    if text.count("{") > MAX_SCHEMA_OBJECTS:
        raise RequestError(f"a schema holds more than {MAX_SCHEMA_OBJECTS} objects")
    return f"%json {text}"


def answer_grammar(
    demands: Demands, tools: Sequence[ToolDefinition], thinking_end: int | None, dsml: int | None
) -> str | None:
    """`thinking_end` is None if the answer starts outside reasoning. Gives None if any answer will do."""
    checks_calls = tools and (demands.must_call or demands.one_call or demands.strict_tools)
    if demands.schema is None and not checks_calls and not (demands.thinking_budget and thinking_end is not None):
        return None
    answers = [] if demands.must_call else ["content"]
    rules = ["content: " + (f"/{ANY}/" if demands.schema is None else json_rule(demands.schema))]
    if tools:
        # The lexer is greedy, so free text must take in the start of the tag that ends it.
        opening = '"\\n\\n<"' if demands.must_call or demands.schema is not None else f"/{ANY}</"
        answers.append(f'{opening} dsml " calls>\\n" call{"" if demands.one_call else "+"} "</" dsml " calls>"')
        rules += [f"dsml: <[{dsml}]>", *_call_rules(demands, tools)]
    start = "start: answer"
    if thinking_end is not None:
        start = f"start: thinking <[{thinking_end}]> answer"
        rules.append(f"thinking{f'[max_tokens={demands.thinking_budget}]' * bool(demands.thinking_budget)}: /{ANY}/")
    return "\n".join([start, "answer: " + " | ".join(answers), *rules])


def _call_rules(demands: Demands, tools: Sequence[ToolDefinition]) -> list[str]:
    """A call is held to its tool's schema if the tool is strict or the call is forced."""
    rules = [
        'any_parameter: "<" dsml / parameter name="[^"<>\\n]+/ (any_text | any_json) dsml " parameter>\\n"',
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
                rule, head = f"value_{len(rules)}", json.dumps(f' parameter name="{name}')
                rules.append(f"{rule}: {json_rule(_standalone(value, schema), strict)}")
                if (size := size + len(rules[-1])) > MAX_GRAMMAR_LENGTH:
                    raise RequestError(f"the tools' schemas exceed {MAX_GRAMMAR_LENGTH} characters")
                forms = " | ".join([*_bare_strings(value), f'"\\" string=\\"false\\">" {rule} "</"'])
                optional = "" if name in schema.get("required", []) else "?"
                parameters.append(f'("<" dsml {head} ({forms}) dsml " parameter>\\n"){optional}')
        elif strict:
            raise RequestError(f"the strict tool {tool.name} needs a plain object schema that lists its properties")
        calls.append(json.dumps(f' invoke name="{tool.name}">\n') + " " + " ".join(parameters))
    return [f'call: "<" dsml ({" | ".join(calls)}) ("</" | "\\n</") dsml " invoke>\\n"', *rules]


def _properties(schema: dict[str, Any]) -> dict[str, Any] | None:
    """None if the schema says more of the whole object than one tag for each property can."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    plain = schema.keys() <= ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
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
    if "string" not in (kinds if isinstance(kinds, list) else [kinds]) or not keywords <= {"type", "enum"}:
        return []
    if not isinstance(options := schema.get("enum"), list):
        return ["any_text"]
    return ['"\\" string=\\"true\\">" ' + json.dumps(f"{option}</") for option in options if isinstance(option, str)]
