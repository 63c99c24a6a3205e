"""The chat format of a model that has only its template. Tool calls must be in Llama's JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from deepseek_recipe import Conversation, Message, ToolCall, ToolDefinition

from minidsv4.errors import RequestError
from minidsv4.text.chat_template import ChatTemplate
from minidsv4.text.grammars import OutputConstraints
from minidsv4.text.llama_calls import LlamaToolParser, llama_grammar
from minidsv4.text.markup import END_OF_MESSAGE, MARKED_PYTHON_TAG, PYTHON_TAG
from minidsv4.text.tool_calls import is_valid_json

PROBE_TOOL = ToolDefinition("probe_tool", "A probe.", {"type": "object", "properties": {}})
PROBE_CALL = ToolCall("probe_id0", PROBE_TOOL.name, '{"key": "value"}')
PROBE_CALL_IN_LLAMA_FORMAT = (
    f'{{"name": "{PROBE_CALL.name}", "parameters": {PROBE_CALL.arguments}}}'
)


@dataclass(frozen=True)
class TemplatePrompt:
    token_ids: list[int]
    grammar: str | None
    tool_parser: LlamaToolParser | None


class TemplateFormat:
    """Renders messages, tools, calls and results with the checkpoint's own template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        special_token_ids = template.special_token_ids
        self._python_tag_id = special_token_ids.get(PYTHON_TAG)
        # Both are as in `ChatFormat`.
        self.markup_spellings: dict[int, bytes] = {}
        self.stop_token_ids: list[int] = []
        if self._python_tag_id is not None:
            self.markup_spellings[self._python_tag_id] = MARKED_PYTHON_TAG.encode()
        if END_OF_MESSAGE in special_token_ids:
            self.stop_token_ids.append(special_token_ids[END_OF_MESSAGE])

    def build(
        self,
        conversation: Conversation,
        messages: list[Message],
        constraints: OutputConstraints,
        template_kwargs: dict[str, Any],
        max_model_len: int,
        *,
        add_generation_prompt: bool,
    ) -> TemplatePrompt:
        """The prompt for `messages`. If the last is marked as a prefix, the model continues it."""
        template = self._template
        if conversation.thinking_mode:
            raise RequestError("thinking is supported for DeepSeek and gpt-oss models only")
        tools = conversation.tools
        uses_tools = tools or any(message.tool_calls for message in messages)
        if uses_tools and self._why_no_tools:
            raise RequestError(f"this model cannot be given tools: {self._why_no_tools}")

        if tools:
            definitions = [_template_tool(tool) for tool in tools]
            template_kwargs = template_kwargs | {"tools": template.escape(definitions)}
        is_continued = messages[-1].prefix
        text = template.render(
            _template_messages(messages),
            continue_final_message=is_continued,
            add_generation_prompt=add_generation_prompt,
            template_kwargs=template_kwargs,
        )
        token_ids = template.encode(text, max_model_len)

        grammar = constraints.content.grammar()
        if self._python_tag_id is None:
            return TemplatePrompt(token_ids, grammar, None)
        # Without its tag, a call could not be told from the JSON that a response format asks for.
        wants_format = not constraints.content.is_free and not constraints.require_tool_call
        allows_untagged = not (wants_format or is_continued)
        if tools:
            grammar = llama_grammar(
                constraints,
                tools,
                python_tag_id=self._python_tag_id,
                allows_untagged=allows_untagged,
            )
        tool_names = frozenset(tool.name for tool in tools)
        tool_parser = LlamaToolParser(tool_names, allows_untagged=allows_untagged)
        return TemplatePrompt(token_ids, grammar, tool_parser)

    @cached_property
    def _why_no_tools(self) -> str | None:
        """A template declares no format, so it is shown a tool and a call."""
        question = {"role": "user", "content": "Hello."}
        if PROBE_TOOL.name not in self._render_probe([question]):
            return "its chat template ignores `tools`"
        call = {"role": "assistant", "content": "", "tool_calls": [_template_call(PROBE_CALL)]}
        text = self._render_probe([question, call])
        if self._python_tag_id is None or PROBE_CALL_IN_LLAMA_FORMAT not in text:
            return "its tool calls are not in the format of DeepSeek, gpt-oss or Llama 3.1 to 3.3"
        return None

    def _render_probe(self, messages: list[dict[str, Any]]) -> str:
        template_kwargs = {"tools": [_template_tool(PROBE_TOOL)]}
        return self._template.render(messages, template_kwargs=template_kwargs)


def _template_tool(tool: ToolDefinition) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {name: value for name, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def _template_call(call: ToolCall) -> dict[str, Any]:
    # A conversation may hold broken JSON, with the tool's complaint about it.
    arguments = json.loads(call.arguments) if is_valid_json(call.arguments) else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _template_messages(messages: list[Message]) -> list[dict[str, Any]]:
    """The templates refuse a message with several calls, so each goes just before its result."""
    history: list[dict[str, Any]] = []
    calls_by_id: dict[str, ToolCall] = {}
    content = ""
    for message in messages:
        if message.tool_calls:
            # deepseek-recipe has checked that their results follow.
            calls_by_id = {call.id: call for call in message.tool_calls}
            content = message.content
        elif message.tool_call_id in calls_by_id:
            call = calls_by_id[message.tool_call_id]
            history += [
                {"role": "assistant", "content": content, "tool_calls": [_template_call(call)]},
                {"role": "tool", "content": message.content, "tool_call_id": call.id},
            ]
            content = ""
        else:
            history.append({"role": message.role, "content": message.content})
    return history
