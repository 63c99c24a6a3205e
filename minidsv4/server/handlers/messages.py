"""`/v1/messages`, Anthropic's API."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.errors import RequestError
from minidsv4.server.handlers.content import read_content
from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.history import anthropic_history
from minidsv4.server.handlers.tools import CallPolicy, read_tools
from minidsv4.server.protocol import AnthropicToolChoice, CountTokensRequest, MessagesRequest
from minidsv4.server.served_model import ServedModel
from minidsv4.server.structured_outputs import content_format
from minidsv4.text.chat_format import ChatPrompt
from minidsv4.text.grammars import OutputConstraints


def _thinking_budget(request: CountTokensRequest) -> int | None:
    """None also for a budget that `max_tokens` already enforces, which then costs no grammar."""
    budget = request.thinking.budget_tokens if request.thinking else None
    return budget if budget and budget < request.max_tokens - 1 else None


def _call_policy(choice: AnthropicToolChoice) -> CallPolicy:
    if choice.type == "tool":
        return CallPolicy("required", named_tool=choice.name)
    return CallPolicy("required" if choice.type == "any" else choice.type)


def build_messages_prompt(model: ServedModel, request: CountTokensRequest) -> ChatPrompt:
    if request.thread is not None:
        error = RequestError("thread: this field is not supported; send the whole conversation")
        # Anthropic's SDK asks for a thread by default. On this answer, it goes on without one.
        error.details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        raise error
    policy = _call_policy(request.tool_choice)
    tools = read_tools(request.tools, policy, "messages")
    constraints = OutputConstraints(
        content=content_format(request),
        require_tool_call=policy.mode == "required",
        named_tool=policy.named_tool,
        single_tool_call=request.tool_choice.disable_parallel_tool_use,
        strict_tools=tools.strict_names,
        thinking_budget=_thinking_budget(request),
    )
    thinking_fields: dict[str, Any] = {"thinking": True, "output_config": {"effort"}}
    body = request.model_dump(include=thinking_fields, exclude_none=True)
    body["system"] = read_content(request.system)
    body["messages"] = anthropic_history(request.messages, tools.names)
    body["tools"] = tools.definitions
    body["tool_choice"] = {"type": "none" if policy.mode == "none" else "auto"}
    # In this API, a last message by the assistant is always continued.
    ends_with_assistant = bool(request.messages) and request.messages[-1].get("role") == "assistant"
    return model.chat_format.build_prompt(
        recipe.MessagesRequest,
        body,
        constraints,
        continue_final_message=ends_with_assistant,
    )


class MessagesHandler(ConversationHandler):
    id_prefix = "msg_"
    recipe_request_class = recipe.MessagesRequest
    recipe_response_class = recipe.MessagesResponse

    def __init__(self, model: ServedModel, request: MessagesRequest) -> None:
        prompt = build_messages_prompt(model, request)
        super().__init__(model, request, prompt, max_tokens=request.max_tokens)

    def take_events(self, index: int) -> list[dict[str, Any]]:
        events = super().take_events(index)
        for event in events:
            if "usage" in event:  # the full response, or the event that ends a stream's content
                event["usage"] |= self.engine_stats()
        return events
