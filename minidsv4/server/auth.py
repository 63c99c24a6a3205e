"""The check of the API key."""

import hmac
import os

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from minidsv4.server.serialization import error_response

PUBLIC_PATHS = ("/health", "/metrics")
API_KEY = "minidsv4.api_key"  # a key of the ASGI scope


def api_key_of(scope: Scope) -> bytes | None:
    """The key that let a request in, or None if the server requires none."""
    return scope.get(API_KEY)


class AuthenticationMiddleware:
    """Answers 401 unless a request has a key, in OpenAI's header or in Anthropic's."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self.app = app
        self.api_keys = [os.fsencode(key) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[API_KEY] = self._matching_key(Headers(scope=scope))
        if scope["path"] in PUBLIC_PATHS or scope[API_KEY]:
            await self.app(scope, receive, send)
            return
        error = HTTPException(
            401, "the API key is missing or wrong", headers={"WWW-Authenticate": "Bearer"}
        )
        await error_response(error)(scope, receive, send)

    def _matching_key(self, headers: Headers) -> bytes | None:
        _, _, bearer_token = headers.get("authorization", "").partition(" ")
        candidates = (bearer_token.strip(), headers.get("x-api-key", ""))
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        for candidate in candidates:
            for key in self.api_keys:
                if hmac.compare_digest(candidate.encode("latin-1"), key):
                    return key
        return None
