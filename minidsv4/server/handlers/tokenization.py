"""`/tokenize` and `/detokenize`."""

from minidsv4.errors import RequestError
from minidsv4.server.protocol import DetokenizeRequest, TokenizeRequest
from minidsv4.server.serialization import dump_json
from minidsv4.server.served_model import ServedModel
from minidsv4.text.tokenizer import MAX_TOKENS


def tokenize(model: ServedModel, request: TokenizeRequest) -> bytes:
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
