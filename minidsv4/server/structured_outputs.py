"""vLLM's `structured_outputs` field: the JSON schema or the grammar rule that it asks for."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from minidsv4.configs.sampling import MAX_GRAMMAR_LENGTH
from minidsv4.errors import RequestError
from minidsv4.server.bounded_json import parse_json
from minidsv4.server.protocol import ApiRequest, GenerationRequest, JsonObject
from minidsv4.text.grammars import ContentFormat

# GBNF is translated in Python, outside the limits of the grammars' processes.
MAX_GBNF_CHARS = 1 << 13
GBNF_ROOT = re.compile(r"(?m)^[ \t]*root[ \t]*::=")


def content_format(request: GenerationRequest) -> ContentFormat:
    """From the protocol's response format, or from `structured_outputs`."""
    schema = request.response_schema()
    wanted = request.structured_outputs
    formats = [] if schema is None else [ContentFormat(schema=schema)]
    if wanted.json_schema is not None:
        formats.append(ContentFormat(schema=_read_schema(wanted.json_schema)))
    if wanted.json_object:
        formats.append(ContentFormat(schema={"type": "object"}))
    if wanted.regex is not None:
        formats.append(ContentFormat(rule=f"/{regex_to_lark(wanted.regex)}/"))
    if wanted.choice is not None:
        formats.append(ContentFormat(rule=_choice_rule(wanted.choice)))
    if wanted.grammar is not None:
        formats.append(ContentFormat(rule=f"%lark {{\n{_as_lark(wanted.grammar)}\n}}"))
    if len(formats) > 1:
        raise RequestError(
            "structured_outputs takes one of json, json_object, regex, choice and grammar, "
            "and cannot go with a response format"
        )
    return formats[0] if formats else ContentFormat()


def _read_schema(schema: JsonObject | str) -> JsonObject:
    if isinstance(schema, dict):
        return schema
    parsed = parse_json(schema.encode(), ApiRequest.max_values, name="structured_outputs.json")
    if not isinstance(parsed, dict):
        raise RequestError("structured_outputs.json must be a JSON schema")
    return parsed


def _choice_rule(choices: list[str]) -> str:
    if sum(map(len, choices)) > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"structured_outputs.choice exceeds {MAX_GRAMMAR_LENGTH} characters")
    return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)


def _as_lark(grammar: str) -> str:
    if not GBNF_ROOT.search(grammar):
        return grammar
    if len(grammar) > MAX_GBNF_CHARS:
        raise RequestError(
            f"structured_outputs.grammar exceeds the limit of {MAX_GBNF_CHARS} characters of GBNF; "
            "one in Lark's syntax may be longer"
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The library raises the bare base class.
        raise RequestError(f"structured_outputs.grammar is not valid GBNF: {error}") from None
