"""Answers for the application until the model has loaded."""

import asyncio
import math
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from minidsv4.server.serialization import error_response

STATUS_PATHS = ("/", "/health", "/metrics")
RETRY_AFTER = {"Retry-After": "5"}
HELD_UNTIL = "minidsv4.held_until"  # A request's scope has this time if it had to wait here.


class LoadingGate:
    """Probes get 503 at once. Other requests wait, so a script may start a server and use it."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._num_waiting = 0
        self._app: ASGIApp | None = None
        self._loading_ended = asyncio.Event()

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._loading_ended.set()

    def fail(self) -> None:
        self._loading_ended.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        may_wait = scope["path"] not in STATUS_PATHS and self._num_waiting < self._max_waiting
        if may_wait and not self._loading_ended.is_set():
            self._num_waiting += 1
            scope[HELD_UNTIL] = math.inf
            await self._loading_ended.wait()
            scope[HELD_UNTIL] = time.monotonic()
        if self._app:
            await self._app(scope, receive, send)
            return
        cause = "the model is loading"
        if self._loading_ended.is_set():
            cause = "the server stopped before the model had loaded"
        await error_response(HTTPException(503, cause, RETRY_AFTER))(scope, receive, send)
