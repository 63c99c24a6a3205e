"""The bytes of responses: JSON, server-sent events and errors."""

from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from minidsv4.errors import RequestError

SSE_DONE = b"data: [DONE]\n\n"
MAX_MESSAGE_CHARS = 2000  # A library's error may quote the whole request.
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "api_error",
}


def dump_json(content: Any) -> bytes:
    """JSON has no infinity or NaN, so such a logprob becomes null."""
    return to_json(content, inf_nan_mode="null")


def sse_event(content: Any, name: str | None = None) -> bytes:
    """One server-sent event, with `content` as JSON."""
    data = b"data: " + dump_json(content) + b"\n\n"
    return f"event: {name}\n".encode() + data if name else data


def error_status(error: Exception) -> int:
    return error.status_code if isinstance(error, HTTPException) else 400


def error_body(error: Exception) -> dict[str, Any]:
    """One body that both OpenAI's and Anthropic's clients understand."""
    message = error.detail if isinstance(error, HTTPException) else str(error)
    error_type = ERROR_TYPES.get(error_status(error), "invalid_request_error")
    fields: dict[str, Any] = {
        "message": message[:MAX_MESSAGE_CHARS],
        "type": error_type,
        "param": None,
        "code": error_type,
    }
    if isinstance(error, RequestError):
        fields["code"] = error.code or error_type
        if error.details:
            fields["details"] = error.details
    return {"type": "error", "error": fields}


def error_response(error: Exception) -> Response:
    return Response(
        dump_json(error_body(error)),
        status_code=error_status(error),
        headers=error.headers if isinstance(error, HTTPException) else None,
        media_type="application/json",
    )
