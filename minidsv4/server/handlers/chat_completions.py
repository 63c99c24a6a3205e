"""`/v1/chat/completions`."""

from typing import Any

import deepseek_recipe as recipe

from minidsv4.errors import RequestError
from minidsv4.server.handlers.chat_prompt import build_chat_prompt
from minidsv4.server.handlers.conversation import ConversationHandler
from minidsv4.server.handlers.custom_tools import ChatCustomCalls
from minidsv4.server.protocol import ChatCompletionRequest
from minidsv4.server.served_model import ServedModel
from minidsv4.text.output_processor import Completion


class ChatCompletionHandler(ConversationHandler):
    id_prefix = "chatcmpl-"
    recipe_request_class = recipe.ChatCompletionRequest
    recipe_response_class = recipe.ChatCompletionResponse

    def __init__(self, model: ServedModel, request: ChatCompletionRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs")
        prompt, tools = build_chat_prompt(model.chat_format, request, strict=model.strict_requests)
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
