"""The progress of start-up: a bar in a terminal, and lines of the log elsewhere."""

import logging
import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

QUIET_SECONDS = 1  # Work that ends sooner shows nothing.
LOG_INTERVAL_SECONDS = 5


class _LogFile:
    """Turns a bar's state into a line of the log, every few seconds."""

    def __init__(self) -> None:
        self._next_time = time.monotonic() + QUIET_SECONDS

    def write(self, text: str) -> None:
        if text.strip() and time.monotonic() >= self._next_time:
            self._next_time = time.monotonic() + LOG_INTERVAL_SECONDS
            log.info("%s", text.strip())

    def flush(self) -> None:
        """Nothing is buffered."""


class ProgressBar(tqdm):
    """A bar's carriage returns would garble a file or a container's log."""

    def __init__(self, iterable: Iterable[Any] | None = None, **options: Any) -> None:
        options["delay"] = QUIET_SECONDS
        if log.isEnabledFor(logging.INFO) and not sys.stderr.isatty():
            # With no columns, tqdm writes the figures alone.
            options.update(file=_LogFile(), ncols=0, bar_format=None, position=0, miniters=1)
        super().__init__(iterable, **options)
