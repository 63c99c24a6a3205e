"""Closes connections whose request does not arrive, for which uvicorn would wait for ever."""

import asyncio
import math
import time
from typing import Any, cast

import h11
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from minidsv4.server.countdown import Countdown
from minidsv4.server.loading_gate import HELD_UNTIL

MIN_BYTES_PER_SECOND = 8192  # A request that arrives at this rate may take any time.


class DeadlineProtocol(H11Protocol):
    """A countdown runs from the connection's start, or a later request's first byte, to its end."""

    def __init__(self, receive_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._receive_timeout = receive_timeout
        self._countdown: Countdown | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_countdown()

    def data_received(self, data: bytes) -> None:
        self._start_countdown().extend(len(data) / MIN_BYTES_PER_SECOND)
        super().data_received(data)

    def handle_events(self) -> None:
        """This also runs after a response, for a request that was sent ahead of it."""
        super().handle_events()
        unparsed, _ = self.conn.trailing_data
        if self.conn.their_state is h11.SEND_BODY:
            self._start_countdown()
        elif self.conn.their_state is not h11.IDLE:
            self._stop_countdown()
        elif unparsed:
            self._start_countdown()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_countdown()
        super().connection_lost(exc)

    def _start_countdown(self) -> Countdown:
        if self._countdown is None:
            self._countdown = Countdown(self._receive_timeout, on_expiry=self._expire)
        return self._countdown

    def _expire(self) -> None:
        self._stop_countdown()
        held_until = cast(Scope, self.scope or {}).get(HELD_UNTIL, -math.inf)
        if time.monotonic() < held_until + self._receive_timeout:
            self._start_countdown()  # Nobody reads a body while the model loads.
        else:
            self.transport.abort()

    def _stop_countdown(self) -> None:
        if self._countdown:
            self._countdown.close()
            self._countdown = None
