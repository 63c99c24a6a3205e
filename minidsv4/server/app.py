"""The routes, and what guards them."""

import asyncio
import hmac
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from minidsv4.errors import RequestError, validated
from minidsv4.server import bodies
from minidsv4.server.chat import Chat, Messages, Responses
from minidsv4.server.client import EngineClient
from minidsv4.server.completions import Completions
from minidsv4.server.exchange import Exchange, Reply, Served, describe, dump
from minidsv4.server.metrics import Metrics

MAX_BODY_BYTES = 32 << 20
OPEN_PATHS = ("/health", "/metrics")
SCHEMAS = "#/components/schemas/"


def tokenize(served: Served, body: bodies.TokenizeBody) -> bytes:
    tokens = served.tokenizer.encode(body.prompt, body.add_special_tokens)
    return dump(
        {"tokens": tokens, "count": len(tokens), "max_model_len": served.limits.max_model_len}
    )


def detokenize(served: Served, body: bodies.DetokenizeBody) -> bytes:
    served.tokenizer.require("/detokenize")
    served.limits.check_ids("tokens", body.tokens)
    return dump({"prompt": served.tokenizer.decode(body.tokens)})


# Each handler runs in a thread, so that tokenising holds up no stream.
Handler = Callable[[Served, Any], Exchange | bytes]
POSTS: dict[str, tuple[type[bodies.Body], Handler]] = {
    "/v1/completions": (bodies.CompletionBody, Completions),
    "/v1/chat/completions": (bodies.ChatBody, Chat),
    "/v1/responses": (bodies.ResponsesBody, Responses),
    "/v1/messages": (bodies.MessagesBody, Messages),
    "/tokenize": (bodies.TokenizeBody, tokenize),
    "/detokenize": (bodies.DetokenizeBody, detokenize),
}


def create_app(served: Served, client: EngineClient, metrics: Metrics) -> FastAPI:
    app, started = FastAPI(title="minidsv4", docs_url=None, redoc_url=None), int(time.time())
    for error in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error, refuse)
    if client.options.api_key:
        app.add_middleware(require_key, key=client.options.api_key.encode())

    @app.get("/health")
    async def health() -> Response:
        client.check_health()
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(served.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        served.check_name(name)
        card = {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "minidsv4",
            "root": served.root,
        }
        return card | {"max_model_len": served.limits.max_model_len}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        return {
            name: served.tokenizer.named(name) for name in ("bos_token", "eos_token", "pad_token")
        }

    def add_post(path: str, kind: type[bodies.Body], handler: Handler) -> None:
        async def post(request: Request) -> Response:
            arrival, data = time.monotonic(), await read_body(request)
            if issubclass(kind, bodies.GenerationBody):
                client.check_room()
            result = await asyncio.to_thread(lambda: handler(served, parse(data, kind, served)))
            if isinstance(result, Exchange):
                return Reply(result, client, metrics, arrival)
            return Response(result, media_type="application/json")

        content = {"application/json": {"schema": {"$ref": SCHEMAS + kind.__name__}}}
        app.post(
            path, name=path, openapi_extra={"requestBody": {"required": True, "content": content}}
        )(post)

    for path, (kind, handler) in POSTS.items():
        add_post(path, kind, handler)
    _, schemas = models_json_schema(
        [(k, "validation") for k, _ in POSTS.values()], ref_template=SCHEMAS + "{model}"
    )
    document = app.openapi()
    document["components"]["schemas"] |= schemas["$defs"]
    app.openapi = lambda: document  # type: ignore[method-assign]
    return app


async def read_body(request: Request) -> bytearray:
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                break
    if max(declared, len(data)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body exceeds {MAX_BODY_BYTES >> 20} MiB")
    return data


def parse(data: bytearray, kind: type[bodies.Body], served: Served) -> bodies.Body:
    try:  # this parser refuses NaN, lone surrogates and deep nesting
        content = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    body = validated(kind, content)
    served.check_name(body.model or served.name)
    if isinstance(body, bodies.GenerationBody) and "temperature" not in body.model_fields_set:
        return body.model_copy(update={"temperature": served.temperature})
    return body


async def refuse(request: Request | None, error: Exception) -> Response:
    status, content = describe(error)
    return Response(dump(content), status, getattr(error, "headers", None), "application/json")


def require_key(app: ASGIApp, key: bytes) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        offers = (
            headers.get("authorization", "").partition(" ")[2].strip(),
            headers.get("x-api-key", ""),
        )
        if scope["path"] in OPEN_PATHS or any(
            hmac.compare_digest(offer.encode("latin-1"), key) for offer in offers
        ):
            return await app(scope, receive, send)
        error = HTTPException(
            401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"}
        )
        await (await refuse(None, error))(scope, receive, send)

    return guarded
