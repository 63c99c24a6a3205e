"""Conversations: read and answered as `/v1/chat/completions` does, but as `Completion`s."""

import json
from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Output
from minidsv4.errors import RequestError, validate_request
from minidsv4.llm.answers import Answer, PromptGroup
from minidsv4.server.handlers.chat_prompt import build_chat_prompt
from minidsv4.server.handlers.custom_tools import ChatCustomCalls
from minidsv4.server.handlers.tools import Tools
from minidsv4.server.protocol import ChatCompletionRequest
from minidsv4.text.chat_format import RECIPE_MODEL_NAME, ChatFormat, ChatPrompt
from minidsv4.text.chat_parser import ChatParser
from minidsv4.text.output_processor import Completion, OutputProcessor

JsonObject = dict[str, Any]
Conversation = Sequence[JsonObject]

RESPONSE_ID = "chat"  # The parser's events need one, and no `Completion` shows it.


class ChatAnswer(Answer):
    """An answer that is parsed into reasoning, content and tool calls."""

    def __init__(
        self,
        chat_format: ChatFormat,
        prompt: ChatPrompt,
        tools: Tools,
        params: SamplingParams,
        streamed: bool,
    ) -> None:
        full_response = None
        if not streamed:
            full_response = recipe.ChatCompletionResponse(RESPONSE_ID, RECIPE_MODEL_NAME, 0, 0, 0)
        chunk_generator = recipe.ChatCompletionRequest.chunk_generator(
            prompt.request, RESPONSE_ID, RECIPE_MODEL_NAME
        )
        self._parser = ChatParser(chunk_generator, prompt, full_response)
        self._parser.start(len(prompt.token_ids), cached_tokens=0)
        self._custom_calls = ChatCustomCalls(tools.custom)
        self._message_key = "delta" if streamed else "message"
        spellings = chat_format.markup_spellings
        super().__init__(
            OutputProcessor(
                chat_format.tokenizer, prompt.token_ids, params, self._parser, spellings
            ),
            params,
        )

    def process(self, output: Output) -> bool:
        finished = super().process(output)
        if self.processor.finish_reason:
            self._parser.finish(self.processor.finish_reason)
        return finished

    def take_delta(self) -> Completion:
        delta = super().take_delta()
        for event in self._parser.take_events():
            (choice,) = event["choices"]
            self._custom_calls.translate(choice)
            message = choice[self._message_key]
            delta.text += message.get("content") or ""
            delta.reasoning += message.get("reasoning_content") or ""
            delta.tool_calls += message.get("tool_calls") or []
        return delta


def as_conversation_list(messages: Any) -> list[Any]:
    """A list of conversations, from either one or many. `chat_group` checks each."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
        raise RequestError(
            f"messages must be a list of messages or of such lists, not {type(messages).__name__}"
        )
    is_one = len(messages) > 0 and not isinstance(messages[0], list | tuple)
    return [messages] if is_one else list(messages)


def chat_group(
    chat_format: ChatFormat, body: JsonObject, params: SamplingParams, streamed: bool
) -> PromptGroup:
    """`body` has the conversation's fields of a Chat Completions request."""
    try:
        body = json.loads(json.dumps(body, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the conversation is not JSON: {error}") from None
    request = validate_request(ChatCompletionRequest, body)
    prompt, tools = build_chat_prompt(chat_format, request, strict=True)
    params = _params_for_chat(chat_format, prompt, params)
    # The parser applies the stop strings, since only the content is searched for them.
    prompt.parsing_options.stop_sequences = params.stop
    answers: list[Answer] = [
        ChatAnswer(chat_format, prompt, tools, params, streamed) for _ in range(params.n)
    ]
    return PromptGroup(prompt.token_ids, params, answers)


def _params_for_chat(
    chat_format: ChatFormat, prompt: ChatPrompt, params: SamplingParams
) -> SamplingParams:
    fields = dict(params)
    if prompt.grammar is not None:
        if params.grammar is not None:
            raise RequestError("a grammar cannot go with strict tools, which have their own")
        fields["grammar"] = prompt.grammar
    if not params.ignore_eos:
        fields["stop_token_ids"] = params.stop_token_ids + chat_format.stop_token_ids
    room = chat_format.max_model_len - len(prompt.token_ids)
    if params.max_tokens is not None and params.max_tokens > room:
        fields["max_tokens"] = None
    return validate_request(SamplingParams, fields)
