"""Gives each request an id, and one line in the log."""

import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minidsv4.server.key_hiding import hide_keys
from minidsv4.server.options import ServerOptions

log = logging.getLogger(__name__)

REQUEST_ID_HEADER = "x-request-id"
USABLE_REQUEST_ID = re.compile(r"[!-~]{1,128}")  # visible ASCII, so it is one word of the log
PROBE_PATHS = ("/health", "/metrics")  # They are polled, and would fill the log.
MAX_LOGGED_CHARS = 200
CLIENT_LEFT = 499  # nginx's status for a request whose client left before any response


class AccessLogMiddleware:
    """The line has no body, query or header but the id: prompts and keys travel in those."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self.app = app
        self.enabled = options.access_log
        self.api_keys = options.api_key or []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        request_id = Headers(scope=scope).get(REQUEST_ID_HEADER, "")
        if not USABLE_REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        status = CLIENT_LEFT
        is_complete = False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                id_header = (REQUEST_ID_HEADER.encode(), request_id.encode())
                message = {**message, "headers": [*message.get("headers", []), id_header]}
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            if self.enabled and scope["path"] not in PROBE_PATHS:
                client_host, _ = scope["client"] or ("-", 0)
                log.info(
                    "%s %s %s %d %.3f s id=%s%s",
                    self._loggable(client_host),
                    self._loggable(scope["method"]),
                    self._loggable(scope["path"]),
                    status,
                    time.monotonic() - start_time,
                    hide_keys(request_id, self.api_keys),
                    "" if is_complete else " (cut short)",
                )

    def _loggable(self, text: str) -> str:
        """One word, whatever the client sent."""
        return quote(hide_keys(text, self.api_keys)[:MAX_LOGGED_CHARS], safe="/:*")
