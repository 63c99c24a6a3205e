"""Turns a growing list of tokens into text."""

import codecs
from collections.abc import Mapping, Sequence

from minidsv4.text.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Decodes one token at a time, and holds back the bytes of an unfinished character.

    A special token has no text, unless `special_spellings` gives it one. The text continues
    another, so it keeps SentencePiece's leading space unless a prompt without text is given.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        special_spellings: Mapping[int, bytes],
        prompt_token_ids: Sequence[int] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._special_spellings = special_spellings
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        starts_text = prompt_token_ids is not None and all(map(self.is_skipped, prompt_token_ids))
        self._strips_leading_space = tokenizer.adds_leading_space and starts_text

    def is_skipped(self, token_id: int) -> bool:
        """Whether this is a special token without text."""
        is_special = token_id in self._tokenizer.special_tokens
        return is_special and token_id not in self._special_spellings

    def decode(self, token_id: int) -> str:
        """The characters that this token completes."""
        if self.is_skipped(token_id):
            return ""
        data = self._special_spellings.get(token_id) or self._tokenizer.token_bytes(token_id)
        if self._strips_leading_space:
            self._strips_leading_space = False
            data = data.removeprefix(b" ")
        return self._utf8_decoder.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, and else nothing."""
        return self._utf8_decoder.decode(b"", final=True)

    def discard_pending(self) -> None:
        """Forget the bytes of an unfinished character."""
        self._utf8_decoder.reset()
