"""`/v1/chat/completions`."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.errors import RequestError
from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.tools import read_tools
from minidsv4.server.protocol import ChatCompletionRequest
from minidsv4.server.served_model import ServedModel
from minidsv4.text.chat_format import ChatFormat, ChatPrompt
from minidsv4.text.grammars import OutputConstraints
from minidsv4.text.output_processor import Completion

# The names under which clients switch thinking in `chat_template_kwargs`.
THINKING_SWITCHES = ("thinking", "enable_thinking")


def _normalize_message(message: dict[str, Any]) -> dict[str, Any]:
    """Rename what deepseek-recipe does not know: the role `developer`, and vLLM's `reasoning`."""
    message = {"reasoning_content": message.get("reasoning")} | message
    if message.get("role") == "developer":
        message["role"] = "system"
    return message


def _build_prompt(chat_format: ChatFormat, request: ChatCompletionRequest) -> ChatPrompt:
    tools = read_tools(request.tools)
    tool_choice = request.tool_choice
    constraints = OutputConstraints(
        schema=request.response_schema(),
        require_tool_call=tool_choice not in ("auto", "none"),
        named_tool=None if isinstance(tool_choice, str) else tool_choice.function.name,
        single_tool_call=not request.parallel_tool_calls,
        strict_tools=tools.strict_names,
        thinking_budget=request.thinking.budget_tokens if request.thinking else None,
    )

    body = request.model_dump(include={"thinking", "reasoning_effort"}, exclude_none=True)
    template_kwargs = dict(request.chat_template_kwargs)
    for switch in THINKING_SWITCHES:
        if chat_format.supports_thinking and switch in template_kwargs:
            enabled = template_kwargs.pop(switch)
            body["thinking"] = {"type": "enabled" if enabled else "disabled"}
    body["messages"] = [_normalize_message(message) for message in request.messages]
    body["tools"] = tools.definitions
    body["tool_choice"] = "none" if tool_choice == "none" else "auto"  # The grammar forces calls.
    return chat_format.build_prompt(
        recipe.ChatCompletionRequest,
        body,
        constraints,
        continue_final_message=request.continue_final_message,
        template_kwargs=template_kwargs,
    )


class ChatCompletionHandler(ConversationHandler):
    id_prefix = "chatcmpl-"
    recipe_request_class = recipe.ChatCompletionRequest
    recipe_response_class = recipe.ChatCompletionResponse

    def __init__(self, model: ServedModel, request: ChatCompletionRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs")
        super().__init__(
            model,
            request,
            _build_prompt(model.chat_format, request),
            max_tokens=request.max_output_tokens(),
            logprobs=request.top_logprobs if request.logprobs else None,
        )
        self.request = request
        self.envelope: dict[str, Any] = {
            "id": self.response_id,
            "object": "chat.completion.chunk",
            "created": self.created,
            "model": model.name,
        }

    def take_events(self, index: int) -> list[dict[str, Any]]:
        """Complete the chunks of deepseek-recipe, which knows only one choice and no tokens."""
        chunks = super().take_events(index)
        token_fields = self._token_fields(self.processors[index].take_delta())
        if token_fields and not chunks:
            # The parser holds the tokens' text back, so they get a chunk without text.
            chunks = [self.envelope | {"choices": [{"delta": {}, "finish_reason": None}]}]
        for chunk in chunks:
            chunk.pop("usage", None)  # Clients expect usage in a last chunk by itself.
            chunk["choices"][0]["index"] = index
            chunk["created"] = self.created
        if token_fields:
            chunks[-1]["choices"][0] |= token_fields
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
                entry["top_logprobs"] = [self._logprob_entry(*pair) for pair in logprobs.top]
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
