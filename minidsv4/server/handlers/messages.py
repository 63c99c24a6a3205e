"""`/v1/messages`, Anthropic's API."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.tools import read_tools
from minidsv4.server.protocol import MessagesRequest, schema_of_format
from minidsv4.server.served_model import ServedModel
from minidsv4.text.grammars import OutputConstraints


def _thinking_budget(request: MessagesRequest) -> int | None:
    """None also for a budget that `max_tokens` already enforces, which then costs no grammar."""
    budget = request.thinking.budget_tokens if request.thinking else None
    return budget if budget and budget < request.max_tokens - 1 else None


class MessagesHandler(ConversationHandler):
    id_prefix = "msg_"
    recipe_request_class = recipe.MessagesRequest
    recipe_response_class = recipe.MessagesResponse

    def __init__(self, model: ServedModel, request: MessagesRequest) -> None:
        tools = read_tools(request.tools)
        tool_choice = request.tool_choice
        constraints = OutputConstraints(
            schema=schema_of_format(request.output_config.format),
            require_tool_call=tool_choice.type in ("any", "tool"),
            named_tool=tool_choice.name if tool_choice.type == "tool" else None,
            single_tool_call=tool_choice.disable_parallel_tool_use,
            strict_tools=tools.strict_names,
            thinking_budget=_thinking_budget(request),
        )
        conversation_fields: dict[str, Any] = {
            "messages": True,
            "system": True,
            "thinking": True,
            "output_config": {"effort"},
        }
        body = request.model_dump(include=conversation_fields, exclude_none=True)
        body["tools"] = tools.definitions
        body["tool_choice"] = {"type": "none" if tool_choice.type == "none" else "auto"}
        # In this API, a last message by the assistant is always continued.
        prompt = model.chat_format.build_prompt(
            self.recipe_request_class, body, constraints, continue_final_message=True
        )
        super().__init__(model, request, prompt, max_tokens=request.max_tokens)
