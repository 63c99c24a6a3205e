"""The progress of start-up: a bar in a terminal, and lines of the log elsewhere."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

QUIET_SECONDS = 1  # Work that ends sooner shows nothing.
LOG_INTERVAL_SECONDS = 5


class _LogFile:
    """Turns each state of a bar into a line of the log."""

    def write(self, text: str) -> None:
        if text.strip():
            log.info("%s", text.strip())

    def flush(self) -> None:
        """Every line is logged as it is written."""


def progress_bar(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """`options` are tqdm's. A bar's carriage returns would garble a file or a container's log."""
    if log.isEnabledFor(logging.INFO) and not sys.stderr.isatty():
        without_bar = {"ncols": 0, "miniters": 1, "mininterval": LOG_INTERVAL_SECONDS}
        options |= without_bar | {"file": _LogFile(), "position": 0}
    return tqdm(iterable, delay=QUIET_SECONDS, **options)
