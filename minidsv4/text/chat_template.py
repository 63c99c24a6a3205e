"""The prompt format of a model that ships a Jinja chat template."""

import re
from typing import Any

import tokenizers

from minidsv4.errors import RequestError
from minidsv4.text.chunked_encoding import encode_segments
from minidsv4.text.markup import SENTINEL
from minidsv4.text.tokenizer import NAMED_TOKENS, Tokenizer


def _load_source(tokenizer: Tokenizer) -> str | None:
    if tokenizer.given_template:
        return tokenizer.given_template
    path = tokenizer.folder / "chat_template.jinja"
    if path.exists():
        return path.read_text("utf-8-sig")
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        templates = {entry["name"]: entry["template"] for entry in source}
        return templates.get("default")
    return source


class ChatTemplate:
    """Renders and tokenises a conversation, so that only the template can make special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.source = _load_source(tokenizer)
        self.special_token_ids = {
            spelling: token_id for token_id, spelling in tokenizer.special_tokens.items()
        }
        longest_first = sorted(self.special_token_ids, key=len, reverse=True)
        never_matches = "(?!)"
        self._special_pattern = "|".join(map(re.escape, longest_first)) or never_matches
        # This copy tokenises the spelling of a special token as ordinary text.
        self.text_only_backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self.text_only_backend.encode_special_tokens = True

    def escape(self, value: Any) -> Any:
        """Break each special token's spelling in a JSON value with a sentinel, until `encode`."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            first_char_of_special = f"(?s)(?={self._special_pattern})."
            return re.sub(first_char_of_special, rf"\g<0>{SENTINEL}", value)
        return value

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        template_kwargs: dict[str, Any],
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt's text, with the messages escaped."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self.source:
            raise RequestError("this model has no chat template; use /v1/completions")
        named_tokens = {name: self.tokenizer.named_token(name) or "" for name in NAMED_TOKENS}
        try:
            (text,), _ = render_jinja_template(
                conversations=[self.escape(messages)],
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **(named_tokens | template_kwargs),
            )
        except Exception as error:  # A template can raise anything, on purpose or not.
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        return text

    def encode(self, text: str, max_tokens: int) -> list[int]:
        """Tokenise a rendered prompt. What `escape` broke is restored, as ordinary text."""
        self.tokenizer.check_length(text, max_tokens)
        if SENTINEL not in text:
            return self.tokenizer.encode(text, add_special_tokens=False, max_tokens=max_tokens)
        parts = re.split(f"({self._special_pattern})", text)
        segments = [part.replace(SENTINEL, "") for part in parts[::2]]
        special_ids = [self.special_token_ids[spelling] for spelling in parts[1::2]]
        return encode_segments(self.text_only_backend, segments, special_ids, max_tokens)
