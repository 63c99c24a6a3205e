"""The FastAPI application, the routes for operators, and the middleware around them."""

from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from minidsv4.errors import RequestError
from minidsv4.server.access_log import REQUEST_ID_HEADER, AccessLogMiddleware
from minidsv4.server.api_routes import add_api_routes
from minidsv4.server.auth import AuthenticationMiddleware
from minidsv4.server.body_lanes import BodyLimitMiddleware
from minidsv4.server.engine_client import EngineClient
from minidsv4.server.metrics import Metrics
from minidsv4.server.options import ServerOptions
from minidsv4.server.serialization import error_response
from minidsv4.server.served_model import ServedModel
from minidsv4.version import VERSION


def create_app(served_model: ServedModel, client: EngineClient, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="minidsv4", version=VERSION, redoc_url=None)
    for error_class in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    app.add_middleware(BodyLimitMiddleware)
    if client.options.api_key:
        app.add_middleware(AuthenticationMiddleware, api_keys=client.options.api_key)
    _add_operations_routes(app, served_model, client, metrics)
    add_api_routes(app, served_model, client, metrics)
    return app


def with_middleware(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """What every request passes, also while the model loads. It comes before the key's check."""
    if options.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER],
        )
    return AccessLogMiddleware(app, options)


async def _handle_error(http_request: Request, error: Exception) -> Response:
    return error_response(error)


def _add_operations_routes(
    app: FastAPI, served_model: ServedModel, client: EngineClient, metrics: Metrics
) -> None:
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def index() -> dict[str, Any]:
        return {
            "server": app.title,
            "version": app.version,
            "models": served_model.names,
            "routes": [app.docs_url, *app.openapi()["paths"]],
        }

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": app.version}

    @app.get("/health")
    async def health() -> Response:
        client.check_health()
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
