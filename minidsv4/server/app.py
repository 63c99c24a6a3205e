"""The FastAPI application, and the routes for operators."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minidsv4.errors import RequestError
from minidsv4.server.api_routes import add_api_routes
from minidsv4.server.auth import AuthenticationMiddleware
from minidsv4.server.body_lanes import BodyLimitMiddleware
from minidsv4.server.engine_client import EngineClient
from minidsv4.server.metrics import Metrics
from minidsv4.server.serialization import error_response
from minidsv4.server.served_model import ServedModel


def create_app(served_model: ServedModel, client: EngineClient, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="minidsv4", docs_url=None, redoc_url=None)
    for error_class in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    app.add_middleware(BodyLimitMiddleware)
    if client.options.api_key:
        app.add_middleware(AuthenticationMiddleware, api_keys=client.options.api_key)
    _add_operations_routes(app, client, metrics)
    add_api_routes(app, served_model, client, metrics)
    return app


async def _handle_error(http_request: Request, error: Exception) -> Response:
    return error_response(error)


def _add_operations_routes(app: FastAPI, client: EngineClient, metrics: Metrics) -> None:
    @app.get("/health")
    async def health() -> Response:
        client.check_health()
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
