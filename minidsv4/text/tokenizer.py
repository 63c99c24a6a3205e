"""A checkpoint's `tokenizer.json`, read as data: none of the checkpoint's code runs."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from numbers import Integral, Number
from pathlib import Path
from typing import Any

import tokenizers

from minidsv4.configs.files import named_token, read_chat_template, read_tokenizer_config
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import ContextLengthError, RequestError, StartupError
from minidsv4.text.chunked_encoding import encode_in_chunks

Prompt = str | Sequence[int]

MAX_CHARACTERS = 1 << 23  # of one text
MAX_TOKENS = 1 << 22  # of one request
NAMED_TOKENS = ("bos_token", "eos_token", "pad_token")
_PROMPT_TYPES = "a prompt must be a text or a list of integer token ids"

# A byte-level vocabulary spells a printable byte as itself, and the other bytes as the characters
# from 256 on.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}
# SentencePiece's spelling of a single byte.
_BYTE_FALLBACK_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def as_prompt_list(prompts: Any) -> list[Prompt]:
    """A list of prompts, from either one prompt or many. `encode_prompt` checks each."""
    if isinstance(prompts, str):
        return [prompts]
    items = _items_of(prompts)
    is_token_ids = len(items) > 0 and isinstance(items[0], Number)
    return [items] if is_token_ids else items


def _items_of(sequence: Any) -> list[Any]:
    """The items of a list, an array, a tensor or the like. Anything else is no prompt."""
    is_indexed = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
    is_scalar = getattr(sequence, "ndim", None) == 0
    if not is_indexed or is_scalar or isinstance(sequence, Mapping | bytes | bytearray):
        raise RequestError(f"{_PROMPT_TYPES}, not {type(sequence).__name__}")
    return sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises the bare base class.
        raise StartupError(f"cannot read {path}: {error}") from None
    # Files that were saved after training often have these switched on.
    backend.no_truncation()
    backend.no_padding()
    return backend


class Tokenizer:
    """A model's tokenizer. Without a tokenizer file it is empty, and serves prompts of ids only."""

    def __init__(self, options: EngineOptions) -> None:
        self.folder = options.tokenizer_folder()
        path = self.folder / "tokenizer.json"
        self.is_available = path.exists() or bool(options.tokenizer)
        if self.is_available:
            self.backend = _load_backend(path)
        else:
            self.backend = tokenizers.Tokenizer(tokenizers.models.BPE())

        self.config = read_tokenizer_config(self.folder)
        self.given_template = options.chat_template and read_chat_template(options.chat_template)

        self._added_tokens = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {
            token_id: added.content
            for token_id, added in self._added_tokens.items()
            if added.special
        }
        self._is_byte_level = "ByteLevel" in repr(self.backend.decoder)
        # SentencePiece puts a space before a text's first word, and its decoder takes that off.
        decoder = self.backend.decoder
        self.adds_leading_space = decoder is not None and decoder.decode(["▁a"]) == "a"
        self._max_token_chars = max(map(len, self.backend.get_vocab()), default=0)
        self.token_bytes = cache(self._token_bytes)

    def named_token(self, name: str) -> str | None:
        """The spelling of one of `NAMED_TOKENS`."""
        return named_token(self.config, name)

    def check_available(self, feature: str) -> None:
        """Refuse `feature` if the model came without a tokenizer."""
        if not self.is_available:
            raise RequestError(
                f"{feature} needs a tokenizer, but the model has no tokenizer.json; see --tokenizer"
            )

    def check_length(self, text: str, max_tokens: int = MAX_TOKENS) -> None:
        """Refuse a text that cannot fit, before seconds go into tokenising it."""
        self.check_available("text")
        if len(text) > MAX_CHARACTERS:
            raise RequestError(
                f"a text of {len(text)} characters exceeds the limit of {MAX_CHARACTERS}"
            )
        if len(text) > max_tokens * self._max_token_chars:
            raise ContextLengthError(
                f"{len(text)} characters exceed the maximum context length of {max_tokens} tokens",
                num_prompt_tokens=max_tokens + 1,  # at least
            )

    def encode(
        self, text: str, add_special_tokens: bool = True, max_tokens: int = MAX_TOKENS
    ) -> list[int]:
        """A text far beyond `max_tokens` is refused before it is all tokenised."""
        self.check_length(text, max_tokens)
        token_ids = encode_in_chunks(self.backend, text, max_tokens)
        if not add_special_tokens:
            return token_ids
        prefix, suffix = self._added_around_text
        return [*prefix, *token_ids, *suffix]

    @cached_property
    def _added_around_text(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those after it."""
        text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
        framed = self.backend.post_process(text)
        position = framed.special_tokens_mask.index(0)
        return framed.ids[:position], framed.ids[position + 1 :]

    def without_added_tokens(self) -> tokenizers.Tokenizer:
        """A backend for which the spelling of an added token is ordinary text."""
        content = json.loads(self.backend.to_str()) | {"added_tokens": []}
        return tokenizers.Tokenizer.from_str(json.dumps(content))

    def encode_prompt(
        self, prompt: Prompt, max_tokens: int, add_special_tokens: bool = True
    ) -> list[int]:
        """The token ids of a prompt. Nothing is added to one that is given as ids."""
        if isinstance(prompt, str):
            return self.encode(prompt, add_special_tokens, max_tokens)
        items = _items_of(prompt)
        item_types = set(map(type, items))
        for item_type in item_types:
            if item_type is bool or not issubclass(item_type, Integral):
                raise RequestError(f"{_PROMPT_TYPES}, not a list with {item_type.__name__}")
        return items if item_types == {int} else list(map(int, items))

    def decode(self, tokens: list[int]) -> str:
        """The text of `tokens`, special tokens included."""
        return self.backend.decode_batch([tokens], skip_special_tokens=False)[0]

    def token_text(self, token_id: int) -> str:
        """One token's text, in which a part of a character shows as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def _token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds: maybe part of a character, and none for an unknown id."""
        if token_id in self._added_tokens:
            return self._added_tokens[token_id].content.encode()
        token = self.backend.id_to_token(token_id) or ""
        if self._is_byte_level:
            return token.translate(_BYTE_LEVEL_TO_LATIN1).encode("latin-1", errors="replace")
        single_byte = _BYTE_FALLBACK_TOKEN.fullmatch(token)
        if single_byte:
            return bytes.fromhex(single_byte[1])
        return token.replace("▁", " ").encode()
