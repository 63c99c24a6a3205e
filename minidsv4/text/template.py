"""The prompt format of a model that ships a Jinja chat template."""

import re
from typing import Any

import tokenizers

from minidsv4.errors import RequestError
from minidsv4.text.tokenizer import Tokenizer

BREAK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, file = tokenizer, tokenizer.folder / "chat_template.jinja"
        source = (
            file.read_text("utf-8-sig") if file.exists() else tokenizer.config.get("chat_template")
        )
        named = (
            {entry["name"]: entry["template"] for entry in source}
            if isinstance(source, list)
            else {}
        )
        self.source = named.get("default") if named else source
        self.ids = {spelling: token for token, spelling in tokenizer.special.items()}
        self.special = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)"
        self.plain = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self.plain.encode_special_tokens = True

    def escape(self, value: Any) -> Any:
        """Only the template makes special tokens: any other spelling of one stays broken until `encode`."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return (
            re.sub(f"(?s)(?={self.special}).", rf"\g<0>{BREAK}", value)
            if isinstance(value, str)
            else value
        )

    def render(
        self, messages: list[dict[str, Any]], goes_on: bool, variables: dict[str, Any]
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self.source:
            raise RequestError("this model has no chat template; use /v1/completions")
        names = {
            name: self.tokenizer.named(name) or ""
            for name in ("bos_token", "eos_token", "pad_token")
        }
        try:
            (text,), _ = render_jinja_template(
                conversations=[self.escape(messages)],
                chat_template=self.source,
                add_generation_prompt=not goes_on,
                continue_final_message=goes_on,
                **names | variables,
            )
        except Exception as error:  # a template can raise anything, on purpose or not
            raise RequestError(f"the chat template refuses these messages: {error}") from None
        return text

    def encode(self, text: str, most: int) -> list[int]:
        self.tokenizer.check_length(text, most)
        if BREAK not in text:
            return self.tokenizer.encode(text, add_special_tokens=False)
        parts = re.split(f"({self.special})", text)
        texts = self.plain.encode_batch_fast(
            [part.replace(BREAK, "") for part in parts[::2]], add_special_tokens=False
        )
        tokens = texts[0].ids
        for spelling, after in zip(parts[1::2], texts[1:], strict=True):
            tokens += [self.ids[spelling], *after.ids]
        return tokens
