"""The errors that a user can fix. Each message is one line that names the cause."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

Model = TypeVar("Model", bound=BaseModel)


class StartupError(Exception):
    """The checkpoint or the options cannot be served."""


class RequestError(ValueError):
    """One request is invalid; no other is affected."""

    # For the errors that clients handle by themselves: OpenAI's code, and Anthropic's details.
    code: str | None = None
    details: dict[str, Any] | None = None


class ContextLengthError(RequestError):
    """A prompt leaves too little room in the context."""

    code = "context_length_exceeded"

    def __init__(
        self, message: str, num_prompt_tokens: int = 0, num_output_tokens: int = 0
    ) -> None:
        super().__init__(message)
        self.num_prompt_tokens = num_prompt_tokens
        self.num_output_tokens = num_output_tokens


def one_line(error: ValidationError) -> str:
    """The error of the first invalid field, as `field.subfield: cause`."""
    errors = error.errors(include_url=False, include_input=False)
    first_field = errors[0]["loc"][:1]
    # A union reports one error for each of its members. Show that of the closest match.
    candidates = [details for details in errors if details["loc"][:1] == first_field]
    closest = max(candidates, key=_specificity)

    validator_error = closest.get("ctx", {}).get("error")
    if isinstance(validator_error, RequestError):
        return str(validator_error)  # It names its field itself.
    if closest["type"] == "extra_forbidden":
        cause = "this field is not supported"
    else:
        cause = closest["msg"].removeprefix("Value error, ")
    # Parts with a bracket, such as `list[int]`, name a union's member and not a field.
    location = ".".join(str(part)[:100] for part in closest["loc"] if "[" not in str(part))
    return f"{location}: {cause}" if location else cause


def _specificity(details: ErrorDetails) -> tuple[bool, int]:
    """Errors from our validators rank first, then those deepest in the value."""
    return details["type"] == "value_error", len(details["loc"])


def validate_request(model_class: type[Model], content: Any, context: Any = None) -> Model:
    """Validate `content`, and report a failure as a `RequestError`."""
    try:
        return model_class.model_validate(content, context=context)
    except ValidationError as error:
        raise RequestError(one_line(error)) from None
