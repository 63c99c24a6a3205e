"""A checkpoint's `tokenizer.json`, read as data: none of the checkpoint's code runs."""

import re
from collections.abc import Sequence
from functools import cache
from numbers import Integral
from typing import Any

import tokenizers

from minidsv4.configs.files import read_json
from minidsv4.configs.hub import SMALL_FILES, locate
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import RequestError, StartupError

Prompt = str | Sequence[int]
MAX_CHARACTERS = 1 << 23  # tokenising takes far more memory than the text

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def listed(prompts: Any) -> list[Prompt]:
    return (
        [prompts]
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral))
        else [*prompts]
    )


class Tokenizer:
    """Without a tokenizer file it knows no token, and so serves prompts of ids only."""

    def __init__(self, options: EngineOptions) -> None:
        self.folder = locate(options.tokenizer or options.model, SMALL_FILES)
        path = self.folder / "tokenizer.json"
        self.present = path.exists() or bool(options.tokenizer)
        self.backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        if self.present:
            try:
                self.backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
            except Exception as error:  # the library raises the bare base class
                raise StartupError(f"cannot read {path}: {error}") from None
        self.backend.no_truncation()  # files saved after training often have these on
        self.backend.no_padding()
        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            self.config |= read_json(self.folder / name) if (self.folder / name).exists() else {}
        self.added = self.backend.get_added_tokens_decoder()
        self.special: dict[int, str] = {
            token: added.content for token, added in self.added.items() if added.special
        }
        self.byte_level = "ByteLevel" in repr(self.backend.decoder)
        self.longest = max(map(len, self.backend.get_vocab()), default=0)
        self.piece = cache(self._piece)

    def named(self, name: str) -> str | None:
        """The spelling of `bos_token` and the like."""
        token = self.config.get(name)
        return token.get("content") if isinstance(token, dict) else token

    def require(self, use: str) -> None:
        if not self.present:
            raise RequestError(
                f"{use} needs a tokenizer, but the model has no tokenizer.json; see --tokenizer"
            )

    def check_length(self, text: str, most_tokens: int = MAX_CHARACTERS) -> None:
        """Refuses what cannot fit before seconds go into tokenising it."""
        self.require("text")
        if len(text) > MAX_CHARACTERS:
            raise RequestError(
                f"a text of {len(text)} characters exceeds the limit of {MAX_CHARACTERS}"
            )
        if len(text) > most_tokens * self.longest:
            raise RequestError(
                f"{len(text)} characters exceed the maximum context length of {most_tokens} tokens"
            )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_length(text)
        try:  # only the batch call lets other threads run
            return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
                0
            ].ids
        except (TypeError, UnicodeError):
            raise RequestError("the text is not valid Unicode") from None

    def tokens_of(
        self, prompt: Prompt, most_tokens: int, add_special_tokens: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            self.check_length(prompt, most_tokens)
            return self.encode(prompt, add_special_tokens)
        if not all(issubclass(kind, Integral) for kind in set(map(type, prompt))):
            raise RequestError("a prompt must be a text or a list of integer token ids")
        return list(map(int, prompt))

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode_batch([tokens], skip_special_tokens=False)[0]

    def spelling(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")

    def _piece(self, token: int) -> bytes:
        """The bytes that a token adds to a text: maybe part of a character, and none for an unknown id."""
        if token in self.added:
            return self.added[token].content.encode()
        name = self.backend.id_to_token(token) or ""
        if self.byte_level:
            return name.translate(_TO_LATIN1).encode("latin-1", errors="replace")
        return (
            bytes.fromhex(name[3:5])
            if re.fullmatch("<0x[0-9A-F]{2}>", name)
            else name.replace("▁", " ").encode()
        )
