"""Reads and validates the body of a POST request."""

import codecs

from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from minidsv4.errors import RequestError, validate_request
from minidsv4.server.protocol import ApiRequest, GenerationRequest
from minidsv4.server.served_model import ServedModel

MAX_BODY_BYTES = 32 << 20


async def read_body(http_request: Request) -> bytearray:
    """Answer 413 as soon as the declared or the received size is over the limit."""
    _check_size(int(http_request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in http_request.stream():
        body += chunk
        _check_size(len(body))
    return body


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body exceeds {MAX_BODY_BYTES >> 20} MiB")


def parse_body(body: bytearray, request_class: type[ApiRequest], model: ServedModel) -> ApiRequest:
    """Validate a body, and fill in the model's default temperature."""
    try:
        # Unlike the standard library's parser, this refuses NaN, lone surrogates and deep nesting.
        content = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    request = validate_request(request_class, content)
    if request.model:
        model.check_name(request.model)
    if isinstance(request, GenerationRequest) and "temperature" not in request.model_fields_set:
        return request.model_copy(update={"temperature": model.default_temperature})
    return request
