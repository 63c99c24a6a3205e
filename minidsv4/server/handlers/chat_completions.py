"""`/v1/chat/completions`."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.errors import RequestError
from minidsv4.server.field_policy import ignore_or_refuse
from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.custom_tools import ChatCustomCalls
from minidsv4.server.handlers.history import chat_history
from minidsv4.server.handlers.tools import Tools, call_policy, read_tools
from minidsv4.server.protocol import ChatCompletionRequest
from minidsv4.server.served_model import ServedModel
from minidsv4.server.structured_outputs import content_format
from minidsv4.text.chat_format import ChatPrompt
from minidsv4.text.grammars import OutputConstraints
from minidsv4.text.output_processor import Completion

# The names under which clients switch thinking in `chat_template_kwargs`.
THINKING_SWITCHES = ("thinking", "enable_thinking")


def _template_kwargs(model: ServedModel, request: ChatCompletionRequest) -> dict[str, Any]:
    """Those of `chat_template_kwargs` that the model's format reads."""
    known_names = model.chat_format.template_kwarg_names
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
                strict=model.strict_requests,
            )
    return template_kwargs


def build_chat_prompt(
    model: ServedModel, request: ChatCompletionRequest
) -> tuple[ChatPrompt, Tools]:
    policy = call_policy(request.tool_choice)
    tools = read_tools(request.tools, policy, "chat")
    content = content_format(request)
    constraints = OutputConstraints(
        schema=content.schema,
        require_tool_call=policy.mode == "required",
        named_tool=policy.named_tool,
        single_tool_call=not request.parallel_tool_calls,
        strict_tools=frozenset(tools.strict_names),
        thinking_budget=request.thinking.budget_tokens if request.thinking else None,
    )

    body = request.model_dump(include={"thinking"}, exclude_none=True)
    body["reasoning_effort"] = request.effort()
    for switch in THINKING_SWITCHES:
        if model.chat_format.supports_thinking and switch in request.chat_template_kwargs:
            enabled = request.chat_template_kwargs[switch]
            body["thinking"] = {"type": "enabled" if enabled else "disabled"}
    body["messages"] = chat_history(request.messages)
    body["tools"] = tools.definitions
    body["tool_choice"] = "none" if policy.mode == "none" else "auto"  # The grammar forces calls.
    prompt = model.chat_format.build_prompt(
        recipe.ChatCompletionRequest,
        body,
        constraints,
        continue_final_message=request.continue_final_message,
        add_generation_prompt=request.add_generation_prompt is not False,
        template_kwargs=_template_kwargs(model, request),
        content_rule=content.rule,
    )
    return prompt, tools


class ChatCompletionHandler(ConversationHandler):
    id_prefix = "chatcmpl-"
    recipe_request_class = recipe.ChatCompletionRequest
    recipe_response_class = recipe.ChatCompletionResponse

    def __init__(self, model: ServedModel, request: ChatCompletionRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs")
        prompt, tools = build_chat_prompt(model, request)
        super().__init__(
            model,
            request,
            prompt,
            max_tokens=request.max_output_tokens(),
            logprobs=request.engine_logprobs(request.top_logprobs if request.logprobs else None),
            prompt_logprobs_from=None if request.prompt_logprobs is None else 1,
        )
        self.request = request
        self.custom_calls = [ChatCustomCalls(tools.custom) for _ in range(request.n)]
        # What the request asked to know about its prompt, until the first chunk has carried it.
        self.prompt_fields: dict[str, Any] = {}
        if request.return_token_ids:
            self.prompt_fields["prompt_token_ids"] = prompt.token_ids
        self.envelope: dict[str, Any] = {
            "id": self.response_id,
            "object": "chat.completion.chunk",
            "created": self.created,
            "model": model.name,
        }

    def take_events(self, index: int) -> list[dict[str, Any]]:
        """Complete the chunks of deepseek-recipe, which knows only one choice and no tokens."""
        chunks = super().take_events(index)
        delta = self.processors[index].take_delta()
        num_top = self.request.prompt_logprobs
        if num_top is not None and index == 0:
            self.prompt_fields["prompt_logprobs"] = self.format_prompt_logprobs(delta, num_top)
        token_fields = self._token_fields(delta)
        if token_fields and not chunks:
            # The parser holds the tokens' text back, so they get a chunk without text.
            chunks = [self.envelope | {"choices": [{"delta": {}, "finish_reason": None}]}]
        for chunk in chunks:
            chunk.pop("usage", None)  # Clients expect usage in a last chunk by itself.
            chunk["choices"][0]["index"] = index
            chunk["created"] = self.created
            self.custom_calls[index].translate(chunk["choices"][0])
        if token_fields:
            chunks[-1]["choices"][0] |= token_fields
        if self.stream and chunks:
            chunks[0] |= self.prompt_fields
            self.prompt_fields = {}
        return chunks

    def usage(self) -> dict[str, Any]:
        details = {"reasoning_tokens": sum(parser.num_reasoning_tokens for parser in self.parsers)}
        return super().usage() | {"completion_tokens_details": details}

    def final_events(self) -> bytes:
        return self.usage_and_done_events(self.envelope, self.request.stream_options.include_usage)

    def full_response(self) -> dict[str, Any]:
        choices = []
        for index in range(self.params.n):
            (response,) = self.take_events(index)
            choices += response["choices"]
        return self.envelope | {
            "object": "chat.completion",
            "choices": choices,
            "usage": self.usage(),
            **self.prompt_fields,
        }

    def _token_fields(self, delta: Completion) -> dict[str, Any]:
        """A choice's `token_ids` and `logprobs`, as far as the request asked for them."""
        fields: dict[str, Any] = {}
        if self.request.return_token_ids:
            fields["token_ids"] = delta.token_ids
        if self.request.logprobs:
            content = []
            for token_id, logprobs in zip(delta.token_ids, delta.logprobs, strict=True):
                entry = self._logprob_entry(token_id, logprobs.logprob)
                top = logprobs.top[: self.request.top_logprobs]
                entry["top_logprobs"] = [self._logprob_entry(*pair) for pair in top]
                content.append(entry)
            fields["logprobs"] = {"content": content}
        return fields

    def _logprob_entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        tokenizer = self.model.tokenizer
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": logprob,
            "bytes": list(tokenizer.token_bytes(token_id)),
        }
