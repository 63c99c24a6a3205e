"""Parses a client's JSON within limits on what it may hold."""

from typing import Any

from pydantic_core import from_json

from minidsv4.errors import RequestError
from minidsv4.text.json_size import measure_json

MAX_STRUCTURES = 1 << 19  # objects, arrays and strings, keys included


def _check_complexity(text: bytes, max_values: int, name: str) -> None:
    if len(text) <= min(MAX_STRUCTURES, max_values):
        return
    size = measure_json(text)
    if size.num_structures > MAX_STRUCTURES:
        raise RequestError(
            f"{name} exceeds the limit of {MAX_STRUCTURES} objects, arrays and strings"
        )
    if size.num_values > max_values:
        raise RequestError(f"{name} exceeds the limit of {max_values} values")


def parse_json(text: bytes, max_values: int, name: str = "the body") -> Any:
    """Parse a client's JSON, unless that would take memory out of proportion."""
    _check_complexity(text, max_values, name)
    try:
        # Unlike the standard library's parser, this refuses NaN, lone surrogates and deep nesting.
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
