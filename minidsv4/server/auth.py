"""The check of the API key."""

import hmac
import os

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from minidsv4.server.serialization import error_response

PUBLIC_PATHS = ("/health", "/metrics")


class AuthenticationMiddleware:
    """Answers 401 unless a request has a key, in OpenAI's header or in Anthropic's."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self.app = app
        self.api_keys = [os.fsencode(key) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PUBLIC_PATHS or self._has_key(Headers(scope=scope)):
            await self.app(scope, receive, send)
            return
        error = HTTPException(
            401, "the API key is missing or wrong", headers={"WWW-Authenticate": "Bearer"}
        )
        await error_response(error)(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        _, _, bearer_token = headers.get("authorization", "").partition(" ")
        candidates = (bearer_token.strip(), headers.get("x-api-key", ""))
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        return any(
            hmac.compare_digest(candidate.encode("latin-1"), key)
            for candidate in candidates
            for key in self.api_keys
        )
