"""Shares out memory and threads by the size of a body, so that large ones delay only their like."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Result = TypeVar("Result")
ADD_BYTES = "minidsv4.add_body_bytes"  # a key of the ASGI scope


@dataclass(frozen=True)
class Lane:
    max_body_bytes: int
    max_open_bytes: int  # of all its requests, from their first byte to the end of their response
    threads: ThreadPoolExecutor


LANES = [
    Lane(max_body_bytes=64 << 10, max_open_bytes=512 << 20, threads=ThreadPoolExecutor(8)),
    Lane(max_body_bytes=2 << 20, max_open_bytes=512 << 20, threads=ThreadPoolExecutor(4)),
    Lane(max_body_bytes=32 << 20, max_open_bytes=256 << 20, threads=ThreadPoolExecutor(1)),
]


def _lane_for(num_bytes: int) -> Lane:
    for lane in LANES:
        if num_bytes <= lane.max_body_bytes:
            return lane
    raise HTTPException(413, f"the body exceeds {LANES[-1].max_body_bytes >> 20} MiB")


class BodyLimitMiddleware:
    """Answers 413 as soon as a body is known to be too large, and 429 while its lane is full.

    Only bytes that have arrived count, so that declaring a length reserves nothing.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._open_bytes = Counter[Lane]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared_bytes = int(Headers(scope=scope).get("content-length", 0))
        lane = LANES[0]
        num_bytes = 0

        def count(total_bytes: int) -> None:
            nonlocal lane, num_bytes
            new_lane = _lane_for(max(declared_bytes, total_bytes))
            self._open_bytes[lane] -= num_bytes
            lane = new_lane
            num_bytes = total_bytes
            self._open_bytes[lane] += num_bytes

        def add_bytes(num_new_bytes: int) -> None:
            count(num_bytes + num_new_bytes)
            if self._open_bytes[lane] > lane.max_open_bytes:
                cause = "the queue is full: too many bodies of this size are open"
                raise HTTPException(429, cause, {"Retry-After": "1"})

        async def receive_within_limits() -> Message:
            count(num_bytes)  # A declared length is refused before anything is read.
            message = await receive()
            if message.get("body"):
                add_bytes(len(message["body"]))
            return message

        scope[ADD_BYTES] = add_bytes
        try:
            await self.app(scope, receive_within_limits, send)
        finally:
            self._open_bytes[lane] -= num_bytes


def add_to_body(http_request: Request, num_bytes: int) -> None:
    """Count bytes that a request only refers to, as if they had arrived in its body."""
    http_request.scope[ADD_BYTES](num_bytes)


def _cancel(work: Future, _: asyncio.Future) -> None:
    work.cancel()


async def run_in_lane(
    http_request: Request, function: Callable[[], Result], num_body_bytes: int
) -> Result:
    """Call `function` in one of the lane's threads, unless the client leaves before its turn."""
    work = _lane_for(num_body_bytes).threads.submit(function)
    # The body has been read, so all that can still be received is the disconnect.
    disconnect = asyncio.ensure_future(http_request.receive())
    disconnect.add_done_callback(functools.partial(_cancel, work))
    try:
        return await asyncio.wrap_future(work)
    except asyncio.CancelledError:
        if disconnect.done():
            raise ClientDisconnect from None
        raise
    finally:
        disconnect.cancel()
        # An error's traceback holds this frame. Through `work`, which holds the error, that would
        # be a cycle, and keep the body until the next full collection.
        del work
