"""The grammar of an answer in Harmony: an analysis message, then a final one or a tool call."""

import json
from collections.abc import Mapping, Sequence

from deepseek_recipe import ToolDefinition

from minidsv4.text.grammars import (
    ANY_TEXT,
    OutputConstraints,
    json_arguments_rules,
    thinking_and_content_rules,
)


def harmony_grammar(
    constraints: OutputConstraints,
    tools: Sequence[ToolDefinition],
    *,
    thinking: bool,
    in_final_channel: bool,
    special_token_ids: Mapping[str, int],
) -> str | None:
    """None if any answer will do. A call ends the answer, so there is never a second."""
    if in_final_channel or not constraints.needs_grammar(tools, thinking):
        return constraints.content.grammar()

    def token(name: str) -> str:
        token_id = special_token_ids[f"<|{name}|>"]
        return f"<[{token_id}]>"

    channel = token("channel")
    message = token("message")
    next_message = f'{token("end")} {token("start")} "assistant"'
    rules = thinking_and_content_rules(constraints)
    # The end of a header, which may name the content's type.
    rules.append(f'body: (" json" | " "? {token("constrain")} "json")? {message}')

    answers = [] if constraints.require_tool_call else [f'{channel} "final" body content']
    preamble = ""
    if constraints.allows_free_text:
        preamble = f'({channel} "commentary" {message} /{ANY_TEXT}/ {next_message})? '
    allowed_tools = constraints.allowed_tools(tools)
    rules += json_arguments_rules(constraints, allowed_tools)
    for index, tool in enumerate(allowed_tools):
        recipient = f" to=functions.{tool.name}"
        recipient_first = f'{json.dumps(recipient)} {channel} "commentary"'
        channel_first = f"{channel} {json.dumps('commentary' + recipient)}"
        answers.append(f"{preamble}({recipient_first} | {channel_first}) body arguments_{index}")

    analysis = f'({channel} "analysis" {message} thinking {next_message})? ' if thinking else ""
    any_answer = " | ".join(answers)
    return "\n".join([f"start: {analysis}({any_answer})", *rules])
