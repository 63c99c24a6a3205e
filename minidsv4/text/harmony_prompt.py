"""Prompts in Harmony, gpt-oss's chat format, rendered by the checkpoint's template."""

import json
from dataclasses import dataclass
from typing import Any

from deepseek_recipe import Conversation, Message, ToolCall, ToolDefinition
from pydantic_core import from_json

from minidsv4.errors import RequestError
from minidsv4.text.chat_template import ChatTemplate

# Harmony's level for each requested effort. Any other is "high".
EFFORT_LEVELS = {None: "medium", "none": "low", "minimal": "low", "low": "low", "medium": "medium"}
SUPPORTED_TEMPLATE_KWARGS = {"reasoning_effort", "model_identity"}


@dataclass(frozen=True)
class HarmonyPrompt:
    text: str
    in_final_channel: bool  # whether the text ends inside the final channel's message


def reasoning_effort(body: dict[str, Any]) -> str:
    """Harmony's level for a request body of any protocol.

    It is read from the body because deepseek-recipe turns both medium and no choice into high.
    """
    section = body.get("reasoning") or body.get("output_config") or {}
    requested = body.get("reasoning_effort") or section.get("effort")
    return EFFORT_LEVELS.get(requested, "high")


def render_harmony_prompt(
    template: ChatTemplate,
    conversation: Conversation,
    last_message: Message,
    *,
    thinking: bool,
    schema: dict[str, Any] | None,
    template_kwargs: dict[str, Any],
    add_generation_prompt: bool = True,
) -> HarmonyPrompt:
    """Render `conversation`. If `last_message` is marked as a prefix, the model continues it."""
    is_continued = last_message.prefix
    if is_continued and thinking:
        raise RequestError("this model's reasoning cannot be continued, only its content")
    unsupported = template_kwargs.keys() - SUPPORTED_TEMPLATE_KWARGS
    if unsupported:
        raise RequestError(f"chat_template_kwargs: {min(unsupported)} is not supported")

    tools = [_template_tool(tool) for tool in conversation.tools]
    messages = conversation.messages[:-1] if is_continued else conversation.messages
    text = template.render(
        _template_messages(messages, schema),
        add_generation_prompt=add_generation_prompt,
        template_kwargs=template.escape(template_kwargs | {"tools": tools or None}),
    )
    if not add_generation_prompt:
        return HarmonyPrompt(text, in_final_channel=False)

    reasoning = ""
    content = ""
    if is_continued:
        reasoning = template.escape(last_message.reasoning_content or "")
        content = template.escape(last_message.content)
    if not thinking:
        # The model has no switch for thinking, so its analysis is written for it.
        text += f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant"
    in_final_channel = is_continued or not (thinking or tools)
    if in_final_channel:
        text += f"<|channel|>final<|message|>{content}"
    return HarmonyPrompt(text, in_final_channel)


def _template_tool(tool: ToolDefinition) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters,
    }
    return {"type": "function", "function": function}


def _template_tool_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = from_json(call.arguments)
    except ValueError:
        # A model can write broken JSON, and must get to read the tool's complaint about it.
        arguments = call.arguments
    return {"function": {"name": call.name, "arguments": arguments}}


def _template_messages(
    messages: list[Message], schema: dict[str, Any] | None
) -> list[dict[str, Any]]:
    """Rearrange the messages so that the template loses none of them.

    It renders only the first system message and a message's first call, and it names a result
    after that call. So instructions are joined, and each call is put just before its result.
    """
    instructions = []
    history: list[dict[str, Any]] = []
    calls_by_id: dict[str, ToolCall] = {}
    thinking = ""
    for message in messages:
        if message.tool_calls:
            # deepseek-recipe has checked that their results follow.
            calls_by_id = {call.id: call for call in message.tool_calls}
            thinking = "\n\n".join(filter(None, [message.reasoning_content, message.content]))
        elif message.tool_call_id is not None:
            call = _template_tool_call(calls_by_id[message.tool_call_id])
            history.append({"role": "assistant", "thinking": thinking, "tool_calls": [call]})
            history.append({"role": "tool", "content": message.content})
            thinking = ""
        elif message.role in ("user", "assistant"):
            history.append({"role": message.role, "content": message.content})
        else:
            instructions.append(message.content)
    if schema is not None:
        schema_text = json.dumps(schema, ensure_ascii=False)
        instructions.append(f"# Response Formats\n\n## answer\n\n{schema_text}")
    return [{"role": "system", "content": "\n\n".join(instructions)}, *history]
