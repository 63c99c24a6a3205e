"""The prompt of a Chat Completions request. It needs no HTTP package."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.server.field_policy import ignore_or_refuse
from minidsv4.server.handlers.history import chat_history
from minidsv4.server.handlers.tools import Tools, call_policy, read_tools
from minidsv4.server.protocol import ChatCompletionRequest
from minidsv4.server.structured_outputs import content_format
from minidsv4.text.chat_format import ChatFormat, ChatPrompt
from minidsv4.text.grammars import OutputConstraints

# The names under which clients switch thinking in `chat_template_kwargs`.
THINKING_SWITCHES = ("thinking", "enable_thinking")


def _template_kwargs(
    chat_format: ChatFormat, request: ChatCompletionRequest, strict: bool
) -> dict[str, Any]:
    """Those of `chat_template_kwargs` that the model's format reads."""
    known_names = chat_format.template_kwarg_names
    if known_names is None:
        return request.chat_template_kwargs
    template_kwargs: dict[str, Any] = {}
    for name, value in request.chat_template_kwargs.items():
        if name == "effort":
            template_kwargs.setdefault("reasoning_effort", value)
        elif name in known_names:
            template_kwargs[name] = value
        elif name not in THINKING_SWITCHES:
            ignore_or_refuse(
                name,
                value,
                location="chat_template_kwargs",
                guarded_names=(*known_names, *THINKING_SWITCHES),
                strict=strict,
            )
    return template_kwargs


def build_chat_prompt(
    chat_format: ChatFormat, request: ChatCompletionRequest, *, strict: bool
) -> tuple[ChatPrompt, Tools]:
    """With `strict`, unknown `chat_template_kwargs` are refused."""
    policy = call_policy(request.tool_choice)
    tools = read_tools(request.tools, policy, "chat")
    constraints = OutputConstraints(
        content=content_format(request),
        require_tool_call=policy.mode == "required",
        named_tool=policy.named_tool,
        single_tool_call=not request.parallel_tool_calls,
        strict_tools=tools.strict_names,
        thinking_budget=request.thinking.budget_tokens if request.thinking else None,
    )

    body = request.model_dump(include={"thinking"}, exclude_none=True)
    body["reasoning_effort"] = request.effort()
    for switch in THINKING_SWITCHES:
        if chat_format.supports_thinking and switch in request.chat_template_kwargs:
            enabled = request.chat_template_kwargs[switch]
            body["thinking"] = {"type": "enabled" if enabled else "disabled"}
    body["messages"] = chat_history(request.messages)
    body["tools"] = tools.definitions
    body["tool_choice"] = "none" if policy.mode == "none" else "auto"  # The grammar forces calls.
    prompt = chat_format.build_prompt(
        recipe.ChatCompletionRequest,
        body,
        constraints,
        continue_final_message=request.continue_final_message,
        add_generation_prompt=request.add_generation_prompt is not False,
        template_kwargs=_template_kwargs(chat_format, request, strict),
    )
    return prompt, tools
