"""How each API says that a prompt does not fit.

Agents match these sentences, and then shorten their history and try again.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from minidsv4.errors import ContextLengthError

CHAT_WORDING = (
    "This model's maximum context length is {max_model_len} tokens. However, you requested "
    "{num_tokens} tokens. Please reduce the length of the messages"
)
COMPLETIONS_WORDING = CHAT_WORDING.replace("messages", "prompt or the completion")
RESPONSES_WORDING = (
    "Your input exceeds the context window of this model. This model's maximum context length is "
    "{max_model_len} tokens"
)
MESSAGES_WORDING = "prompt is too long: {num_prompt_tokens} tokens > {max_prompt_tokens} maximum"


@contextmanager
def overflow_worded_as(wording: str | None, max_model_len: int) -> Iterator[None]:
    """Put `wording` before the cause, if the block refuses a prompt for its length."""
    try:
        yield
    except ContextLengthError as error:
        if wording is None:
            raise
        sentence = wording.format(
            max_model_len=max_model_len,
            num_tokens=error.num_prompt_tokens + error.num_output_tokens,
            num_prompt_tokens=error.num_prompt_tokens,
            max_prompt_tokens=max_model_len - error.num_output_tokens,
        )
        raise ContextLengthError(f"{sentence} ({error})") from None
