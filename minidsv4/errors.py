"""The two kinds of failure that are the user's to mend. Each message is one line that names the cause."""

from pydantic import ValidationError


class StartupError(Exception):
    """The checkpoint or the options cannot be served."""


class RequestError(ValueError):
    """One request is invalid; no other is affected."""


def one_line(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
