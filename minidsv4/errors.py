"""The two kinds of failure that are the user's to mend. Each message is one line that names the cause."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


class StartupError(Exception):
    """The checkpoint or the options cannot be served."""


class RequestError(ValueError):
    """One request is invalid; no other is affected."""


def one_line(error: ValidationError) -> str:
    """The first field's error. Of a union's, that of the member that the value came closest to."""
    errors = error.errors(include_url=False, include_input=False)
    own = [e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]]
    best = max(own, key=lambda e: (e["type"] == "value_error", len(e["loc"])))
    place = ".".join(str(part)[:100] for part in best["loc"] if "[" not in str(part))
    message = "this field is not supported" if best["type"] == "extra_forbidden" else best["msg"]
    return (f"{place}: " if place else "") + message.removeprefix("Value error, ")


def validated(kind: type[Model], content: Any) -> Model:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise RequestError(one_line(error)) from None
