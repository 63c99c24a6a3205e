"""Keeps API keys out of error messages and the log."""

import re
from collections.abc import Iterable


def hide_keys(message: str, keys: Iterable[str]) -> str:
    for key in sorted(keys, key=len, reverse=True):
        for spelling in (key, repr(key)[1:-1]):
            message = re.sub(rf"(?<!\w){re.escape(spelling)}(?!\w)", "***", message)
    return message
