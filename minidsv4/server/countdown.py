"""A timeout that a pause of this process cannot trigger."""

import asyncio
from collections.abc import Callable

NUM_TICKS = 20


class Countdown:
    """Calls `on_expiry` once the event loop has run for `seconds`.

    It counts ticks instead of reading the clock. While the process is stopped, swapped out or busy,
    it hears from nobody, and all that time counts as one tick.
    """

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._seconds = seconds
        self._remaining = seconds
        self._on_expiry = on_expiry
        self._schedule_tick()

    def restart(self) -> None:
        self._remaining = self._seconds

    def extend(self, seconds: float) -> None:
        """Add time, up to what it began with."""
        self._remaining = min(self._seconds, self._remaining + seconds)

    def close(self) -> None:
        self._timer.cancel()

    def _schedule_tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds / NUM_TICKS, self._tick)

    def _tick(self) -> None:
        self._remaining -= self._seconds / NUM_TICKS
        if self._remaining < 0:
            self._on_expiry()
        else:
            self._schedule_tick()
