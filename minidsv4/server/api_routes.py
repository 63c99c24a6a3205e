"""The routes that clients of the model use."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from minidsv4.server import context_overflow, protocol
from minidsv4.server.auth import api_key_of
from minidsv4.server.body_lanes import add_to_body, run_in_lane
from minidsv4.server.engine_client import EngineClient
from minidsv4.server.generation_response import GenerationResponse
from minidsv4.server.handlers.base import GenerationHandler
from minidsv4.server.handlers.chat_completions import ChatCompletionHandler
from minidsv4.server.handlers.completions import CompletionHandler
from minidsv4.server.handlers.messages import MessagesHandler
from minidsv4.server.handlers.responses import ResponsesHandler
from minidsv4.server.handlers.tokenization import (
    count_messages_tokens,
    count_responses_tokens,
    detokenize,
    tokenize,
)
from minidsv4.server.metrics import Metrics
from minidsv4.server.request_body import parse_body
from minidsv4.server.response_store import ResponseStore, StoredConversation
from minidsv4.server.served_model import ServedModel
from minidsv4.text.tokenizer import NAMED_TOKENS

SCHEMA_PREFIX = "#/components/schemas/"


@dataclass(frozen=True)
class PostRoute:
    path: str
    request_class: type[protocol.ApiRequest]
    # Returns either a handler for the engine's outputs, or the finished JSON body. It takes the
    # served model, the request and, in the Responses API, the stored conversation.
    handle: Callable[..., GenerationHandler | bytes]
    overflow_wording: str | None = None  # only a route that generates has one

    @property
    def generates(self) -> bool:
        return self.overflow_wording is not None


@dataclass(frozen=True)
class LargerBody:
    """A request that refers to stored items. It goes on as if its body had held them."""

    num_added_bytes: int
    work: Callable[[], GenerationHandler | bytes]


POST_ROUTES = [
    PostRoute(
        "/v1/completions",
        protocol.CompletionRequest,
        CompletionHandler,
        context_overflow.COMPLETIONS_WORDING,
    ),
    PostRoute(
        "/v1/chat/completions",
        protocol.ChatCompletionRequest,
        ChatCompletionHandler,
        context_overflow.CHAT_WORDING,
    ),
    PostRoute(
        "/v1/responses",
        protocol.ResponsesRequest,
        ResponsesHandler,
        context_overflow.RESPONSES_WORDING,
    ),
    PostRoute(
        "/v1/messages",
        protocol.MessagesRequest,
        MessagesHandler,
        context_overflow.MESSAGES_WORDING,
    ),
    PostRoute("/v1/responses/input_tokens", protocol.ResponsesRequest, count_responses_tokens),
    PostRoute("/v1/messages/count_tokens", protocol.CountTokensRequest, count_messages_tokens),
    PostRoute("/tokenize", protocol.TokenizeRequest, tokenize),
    PostRoute("/detokenize", protocol.DetokenizeRequest, detokenize),
]


def add_api_routes(
    app: FastAPI, served_model: ServedModel, client: EngineClient, metrics: Metrics
) -> None:
    _add_get_routes(app, served_model)
    store = ResponseStore()
    for route in POST_ROUTES:
        _add_post_route(app, route, served_model, client, metrics, store)
    _add_request_schemas(app)


def _add_get_routes(app: FastAPI, served_model: ServedModel) -> None:
    model_card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "minidsv4",
        "root": served_model.root,
        "max_model_len": served_model.limits.max_model_len,
    }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        cards = [{"id": name} | model_card for name in served_model.names]
        return {"object": "list", "data": cards}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        served_model.check_name(name)
        return {"id": name} | model_card

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        return {name: served_model.tokenizer.named_token(name) for name in NAMED_TOKENS}


def _add_post_route(
    app: FastAPI,
    route: PostRoute,
    served_model: ServedModel,
    client: EngineClient,
    metrics: Metrics,
    store: ResponseStore,
) -> None:
    def handle(*arguments: Any) -> GenerationHandler | bytes:
        max_model_len = served_model.limits.max_model_len
        with context_overflow.overflow_worded_as(route.overflow_wording, max_model_len):
            return route.handle(served_model, *arguments)

    def preprocess(body: bytes, api_key: bytes | None) -> GenerationHandler | bytes | LargerBody:
        request = parse_body(body, route.request_class, served_model)
        if not isinstance(request, protocol.ResponsesRequest):
            return handle(request)
        conversation = StoredConversation(store, api_key, request)
        if conversation.num_referenced_bytes:
            work = partial(handle, request, conversation)
            return LargerBody(conversation.num_referenced_bytes, work)
        return handle(request, conversation)

    async def endpoint(http_request: Request) -> Response:
        arrival_time = time.monotonic()
        body = b"".join([chunk async for chunk in http_request.stream()])
        if route.generates:
            client.check_capacity()  # A full queue refuses before any work goes into the prompt.
        # Parsing and tokenising run in a thread, so that they hold up no stream.
        work = partial(preprocess, body, api_key_of(http_request.scope))
        result = await run_in_lane(http_request, work, len(body))
        if isinstance(result, LargerBody):
            add_to_body(http_request, result.num_added_bytes)
            num_bytes = len(body) + result.num_added_bytes
            result = await run_in_lane(http_request, result.work, num_bytes)
        if isinstance(result, GenerationHandler):
            return GenerationResponse(result, client, metrics, arrival_time)
        return Response(result, media_type="application/json")

    schema = {"$ref": SCHEMA_PREFIX + route.request_class.__name__}
    request_body = {"required": True, "content": {"application/json": {"schema": schema}}}
    app.post(route.path, name=route.path, openapi_extra={"requestBody": request_body})(endpoint)


def _add_request_schemas(app: FastAPI) -> None:
    """The routes parse their bodies themselves, so FastAPI does not know the request models."""
    _, schemas = models_json_schema(
        [(route.request_class, "validation") for route in POST_ROUTES],
        ref_template=SCHEMA_PREFIX + "{model}",
    )
    document = app.openapi()
    document["components"]["schemas"] |= schemas["$defs"]
    app.openapi = lambda: document  # type: ignore[method-assign]
