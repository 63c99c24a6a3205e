"""Brings the history that an agent sends into the form that deepseek-recipe insists on.

The prompt formats have no call ids, so each call must be followed at once by its result. Agents
break this when their user interrupts them. What has the wrong shape is passed on, to be refused.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from minidsv4.errors import RequestError
from minidsv4.server.field_policy import log_ignored, log_unread_fields
from minidsv4.server.handlers.content import (
    OMITTED_TYPES,
    STRUCTURED_TYPES,
    TEXT_TYPES,
    read_content,
    unreadable,
)
from minidsv4.server.handlers.custom_tools import ToolKey, arguments_of_input
from minidsv4.server.protocol import JsonObject

NO_RESULT = "[This call returned no result.]"
MAX_UNANSWERED_CALLS = 1024  # Each makes the history larger than its body.
CHAT_MESSAGE_FIELDS = (
    "role",
    "content",
    "reasoning",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "prefix",
)
RESPONSES_ITEM_FIELDS = (
    "type",
    "id",
    "status",
    "role",
    "content",
    "call_id",
    "name",
    "namespace",
    "arguments",
    "input",
    "output",
    "execution",
    "tools",
)
RESPONSES_CALL_TYPES = ("function_call", "custom_tool_call", "tool_search_call")
RESPONSES_RESULT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_search_output")


@dataclass
class _Turn:
    """Messages or items that stay together, and the results of their calls."""

    items: list[JsonObject] = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    results: list[JsonObject] = field(default_factory=list)
    unanswered_ids: dict[str, None] = field(default_factory=dict)  # an ordered set


class _TurnSorter:
    """Sorts a history into turns, in linear time."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._by_call_id: dict[str, _Turn] = {}

    @property
    def _awaits_results(self) -> bool:
        return bool(self._turns and self._turns[-1].unanswered_ids)

    def add_message(self, item: JsonObject, by_assistant: bool) -> None:
        if by_assistant and self._awaits_results and not self._turns[-1].results:
            self._turns[-1].items.append(item)  # It was said with the calls, and goes before them.
        else:
            self._turns.append(_Turn(items=[item]))

    def add_calls(self, item: JsonObject, call_ids: list[Any], parallel: bool = False) -> None:
        """With `parallel`, the calls join those that still await their results."""
        if not (parallel and self._awaits_results):
            self._turns.append(_Turn())
        turn = self._turns[-1]
        turn.calls.append(item)
        for call_id in call_ids:
            if isinstance(call_id, str):
                turn.unanswered_ids[call_id] = None
                self._by_call_id[call_id] = turn

    def add_result(self, item: JsonObject, call_id: Any) -> None:
        turn = self._by_call_id.pop(call_id, None) if isinstance(call_id, str) else None
        if turn is None:
            self._turns.append(_Turn(results=[item]))  # deepseek-recipe will name its id.
            return
        del turn.unanswered_ids[call_id]
        turn.results.append(item)

    def finish(self) -> list[_Turn]:
        if sum(len(turn.unanswered_ids) for turn in self._turns) > MAX_UNANSWERED_CALLS:
            raise RequestError(
                f"the tool calls without a result exceed the limit of {MAX_UNANSWERED_CALLS}"
            )
        return self._turns


def _arguments_text(arguments: Any) -> Any:
    """Clients have several ways to say that a call had no arguments."""
    if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        return "{}"
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def chat_history(messages: list[JsonObject]) -> list[JsonObject]:
    """The `messages` of Chat Completions."""
    sorter = _TurnSorter()
    for message in map(_chat_message, messages):
        calls = message.get("tool_calls")
        if message.get("role") == "tool":
            sorter.add_result(message, message.get("tool_call_id"))
        elif message.get("role") == "assistant" and isinstance(calls, list):
            sorter.add_calls(message, [call.get("id") for call in calls if isinstance(call, dict)])
        else:
            sorter.add_message(message, by_assistant=message.get("role") == "assistant")
    history = []
    for turn in sorter.finish():
        history += turn.items + turn.calls + turn.results
        for call_id in turn.unanswered_ids:
            history.append({"role": "tool", "tool_call_id": call_id, "content": NO_RESULT})
    return history


def _chat_message(message: JsonObject) -> JsonObject:
    log_unread_fields("messages", message, CHAT_MESSAGE_FIELDS)
    # deepseek-recipe knows neither vLLM's `reasoning` nor the role `developer`.
    message = {"reasoning_content": message.get("reasoning")} | message
    role = message.get("role")
    if role == "developer":
        message["role"] = "system"
    content = read_content(message.get("content"), in_tool_result=role == "tool")
    if role == "assistant" and isinstance(content, list):
        # Gateways from Anthropic's API leave its thinking blocks in the content.
        thoughts = [str(part.get("thinking")) for part in content if _type_of(part) == "thinking"]
        content = [part for part in content if _type_of(part) != "thinking"]
        if thoughts and not message["reasoning_content"]:
            message["reasoning_content"] = "\n\n".join(thoughts)
    if content is None and role in ("assistant", "tool"):
        content = message.get("refusal") or ""
    message["content"] = content
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_chat_call(call) for call in message["tool_calls"]] or None
    return message


def _chat_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
            function = {"name": name, "arguments": arguments_of_input(text)}
        case {"function": dict(function)}:
            function = function | {"arguments": _arguments_text(function.get("arguments"))}
        case _:
            return call
    log_unread_fields("tool_calls", call, ("id", "index", "type", "function", "custom"))
    return {"id": call.get("id"), "type": "function", "function": function}


def responses_history(
    items: list[JsonObject], custom_tools: Collection[ToolKey]
) -> list[JsonObject]:
    """The `input` of the Responses API."""
    sorter = _TurnSorter()
    for item in items:
        item_type = item.get("type") or "message"
        if item_type in OMITTED_TYPES:
            log_ignored(f"input of type {item_type}")
            continue
        log_unread_fields("input", item, RESPONSES_ITEM_FIELDS)
        if item_type in RESPONSES_CALL_TYPES:
            call = _responses_call(item, custom_tools)
            sorter.add_calls(call, [item.get("call_id")], parallel=True)
        elif item_type in RESPONSES_RESULT_TYPES:
            output = read_content(item.get("output"), text_type="input_text", in_tool_result=True)
            sorter.add_result(item | {"output": output}, item.get("call_id"))
        elif item_type == "message":
            content = read_content(item.get("content"), text_type="input_text")
            by_assistant = item.get("role") == "assistant"
            sorter.add_message(item | {"content": content}, by_assistant)
        elif item_type in STRUCTURED_TYPES + TEXT_TYPES:
            sorter.add_message(item, by_assistant=True)
        else:
            raise unreadable(item_type)
    history = []
    for turn in sorter.finish():
        history += turn.items + turn.calls + turn.results
        for call_id in turn.unanswered_ids:
            history.append(
                {"type": "function_call_output", "call_id": call_id, "output": NO_RESULT}
            )
    return history


def _responses_call(item: JsonObject, custom_tools: Collection[ToolKey]) -> JsonObject:
    match item:
        # deepseek-recipe reads a custom call, but would lose its namespace.
        case {"namespace": str(namespace), "name": str(name), "input": str(text)} if (
            namespace,
            name,
        ) in custom_tools:
            return item | {"type": "function_call", "arguments": arguments_of_input(text)}
        case {"type": "function_call"}:
            return item | {"arguments": _arguments_text(item.get("arguments"))}
    return item


def anthropic_history(messages: list[JsonObject], tool_names: Collection[str]) -> list[JsonObject]:
    """The `messages` of Anthropic's API, in which calls and results are blocks of a message."""
    sorter = _TurnSorter()
    for message in messages:
        log_unread_fields("messages", message, ("role", "content"))
        blocks = read_content(message.get("content"))
        by_assistant = message.get("role") == "assistant"
        if not isinstance(blocks, list):
            sorter.add_message(message, by_assistant)
            continue
        tool_type = "tool_use" if by_assistant else "tool_result"
        tool_blocks = [block for block in blocks if _type_of(block) == tool_type]
        other_blocks = [block for block in blocks if _type_of(block) != tool_type]
        if by_assistant and tool_blocks:
            calls_last = message | {"content": other_blocks + tool_blocks}
            sorter.add_calls(calls_last, [block.get("id") for block in tool_blocks])
            continue
        for block in tool_blocks:
            sorter.add_result(_anthropic_result(block, tool_names), block.get("tool_use_id"))
        if other_blocks or message.get("role") == "system":
            sorter.add_message(message | {"content": other_blocks}, by_assistant)
    history = []
    for turn in sorter.finish():
        history += turn.items + turn.calls
        results = turn.results + [
            {"type": "tool_result", "tool_use_id": call_id, "content": NO_RESULT}
            for call_id in turn.unanswered_ids
        ]
        if results:
            history.append({"role": "user", "content": results})
    return history


def _anthropic_result(block: JsonObject, tool_names: Collection[str]) -> JsonObject:
    """A reference to a tool that the request no longer has is only its name."""
    if not isinstance(block.get("content"), list):
        return block
    content = []
    for part in block["content"]:
        if _type_of(part) == "tool_reference" and str(part.get("tool_name")) not in tool_names:
            part = {"type": "text", "text": part.get("tool_name")}
        content.append(part)
    return block | {"content": content}
