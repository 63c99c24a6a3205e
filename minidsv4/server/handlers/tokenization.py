"""`/tokenize`, `/detokenize`, and the routes that count a conversation's tokens."""

from dataclasses import replace

from minidsv4.errors import RequestError
from minidsv4.server.handlers.chat_prompt import build_chat_prompt
from minidsv4.server.handlers.messages import build_messages_prompt
from minidsv4.server.handlers.responses import build_responses_prompt
from minidsv4.server.protocol import (
    CountTokensRequest,
    DetokenizeRequest,
    ResponsesRequest,
    TokenizeRequest,
)
from minidsv4.server.response_store import StoredConversation
from minidsv4.server.serialization import dump_json
from minidsv4.server.served_model import ServedModel
from minidsv4.text.tokenizer import MAX_TOKENS


def _without_context_limit(model: ServedModel) -> ServedModel:
    """Clients count a conversation to learn whether it fits, so one that does not is counted."""
    return replace(model, chat_format=model.chat_format.with_max_model_len(MAX_TOKENS))


def count_messages_tokens(model: ServedModel, request: CountTokensRequest) -> bytes:
    prompt = build_messages_prompt(_without_context_limit(model), request)
    return dump_json({"input_tokens": len(prompt.token_ids)})


def count_responses_tokens(
    model: ServedModel, request: ResponsesRequest, conversation: StoredConversation
) -> bytes:
    prompt = build_responses_prompt(_without_context_limit(model), request, conversation).prompt
    return dump_json({"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)})


def tokenize(model: ServedModel, request: TokenizeRequest) -> bytes:
    if request.prompt is None:
        chat_format = _without_context_limit(model).chat_format
        prompt, _ = build_chat_prompt(chat_format, request, strict=model.strict_requests)
        tokens = prompt.token_ids
    else:
        tokens = model.tokenizer.encode(request.prompt, request.add_special_tokens)
    if len(tokens) > MAX_TOKENS:
        raise RequestError(f"the text exceeds the limit of {MAX_TOKENS} tokens")
    return dump_json(
        {"tokens": tokens, "count": len(tokens), "max_model_len": model.limits.max_model_len}
    )


def detokenize(model: ServedModel, request: DetokenizeRequest) -> bytes:
    model.tokenizer.check_available("/detokenize")
    model.limits.check_ids("tokens", request.tokens)
    return dump_json({"prompt": model.tokenizer.decode(request.tokens)})
