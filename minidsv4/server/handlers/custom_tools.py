"""OpenAI's custom tools, whose input is free text.

The model sees such a tool as a function with one string parameter. Its calls are translated back.
"""

import json
from collections.abc import Collection
from typing import Any

from minidsv4.server.field_policy import log_ignored
from minidsv4.server.protocol import JsonObject

ToolKey = tuple[str | None, str]  # a tool's namespace, if it has one, and its name


def function_of_custom_tool(tool: JsonObject) -> JsonObject:
    description = "The tool's whole input, as plain text."
    input_format = tool.get("format")
    if isinstance(input_format, dict):
        match input_format.get("grammar", input_format):  # Chat Completions nests it.
            case {"syntax": str(syntax), "definition": str(definition)}:
                log_ignored("the enforcement of a custom tool's grammar")
                description += f" It must follow this {syntax} grammar:\n{definition}"
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": description}},
        "required": ["input"],
        "additionalProperties": False,
    }
    return {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": parameters,
    }


def arguments_of_input(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def input_of_arguments(arguments: str) -> str:
    """The one string that the model wrote, under whatever name. Anything else stays JSON."""
    match list(json.loads(arguments).values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return arguments


class ChatCustomCalls:
    """Translates the calls in one choice of Chat Completions."""

    def __init__(self, custom_tools: Collection[ToolKey]) -> None:
        self._custom_tools = custom_tools
        # A streamed call is held back until it is whole, since only then can its JSON be read.
        self._held_call: JsonObject | None = None
        self._held_arguments: list[str] = []

    def translate(self, choice: JsonObject) -> None:
        """Change a choice of a response, or of the next chunk, in place."""
        message = choice.get("message") or choice["delta"]
        calls = []
        for call in message.get("tool_calls") or []:
            name = call["function"].get("name")
            if name is not None:
                calls += self._release()
                if (None, name) in self._custom_tools:
                    self._held_call = call
            if self._held_call:
                self._held_arguments.append(call["function"].get("arguments") or "")
            else:
                calls.append(call)
        if choice["finish_reason"]:
            calls += self._release()
        if calls:
            message["tool_calls"] = calls
        elif message.get("tool_calls"):
            del message["tool_calls"]

    def _release(self) -> list[JsonObject]:
        call = self._held_call
        if call is None:
            return []
        text = input_of_arguments("".join(self._held_arguments))
        self._held_call = None
        self._held_arguments = []
        name = call.pop("function")["name"]
        return [call | {"type": "custom", "custom": {"name": name, "input": text}}]


class ResponsesCustomCalls:
    """Translates the calls in one answer of the Responses API."""

    def __init__(self, custom_tools: Collection[ToolKey]) -> None:
        self._custom_tools = custom_tools
        self._item_ids: dict[str, str] = {}  # from a function call's to the custom call's

    def translate_item(self, item: JsonObject) -> JsonObject:
        if item["type"] != "function_call":
            return item
        if (item.get("namespace"), item["name"]) not in self._custom_tools:
            return item
        item_id = self._item_ids.setdefault(item["id"], "ctc_" + item["id"].removeprefix("fc_"))
        # The event that opens a streamed call has no arguments yet.
        text = input_of_arguments(item.pop("arguments") or "{}")
        return item | {"type": "custom_tool_call", "id": item_id, "input": text}

    def translate_event(self, event: JsonObject) -> list[dict[str, Any]]:
        """The input comes in one piece, since only whole JSON can be read."""
        if "item" in event:
            return [event | {"item": self.translate_item(event["item"])}]
        if event.get("item_id") not in self._item_ids:
            return [event]
        if event["type"] != "response.function_call_arguments.done":
            return []
        text = input_of_arguments(event["arguments"])
        place = {"item_id": self._item_ids[event["item_id"]], "output_index": event["output_index"]}
        return [
            {"type": "response.custom_tool_call_input.delta", "delta": text} | place,
            {"type": "response.custom_tool_call_input.done", "input": text} | place,
        ]
