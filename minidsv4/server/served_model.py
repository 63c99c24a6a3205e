"""What the front end knows about the model that it serves."""

from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from minidsv4.engine.outputs import Limits
from minidsv4.text.chat_format import ChatFormat
from minidsv4.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str  # what clients call it, and what responses do
    aliases: tuple[str, ...] = ()  # its other names
    root: str  # its folder or Hugging Face id
    limits: Limits
    tokenizer: Tokenizer
    chat_format: ChatFormat
    sampling_defaults: dict[str, Any]  # for the fields that a request leaves out
    strict_requests: bool  # whether every unknown field is refused

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def check_name(self, name: str) -> None:
        """Answer 404 if a client asks for another model."""
        if name not in self.names:
            raise HTTPException(
                404, f"the model {name[:200]!r} is not served here; {self.name!r} is"
            )
