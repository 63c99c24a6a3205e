"""Where each token of a completion begins in its text: the API's `text_offset`."""

from collections.abc import Mapping, Sequence

from minidsv4.text.detokenizer import IncrementalDetokenizer
from minidsv4.text.tokenizer import Tokenizer

UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)


class TextOffsets:
    """Follows one choice's text, in characters. All tokens of a character begin where it does."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        special_spellings: Mapping[int, bytes],
        prompt_token_ids: Sequence[int],
    ) -> None:
        self._tokenizer = tokenizer
        self._prompt_token_ids = prompt_token_ids
        self._detokenizer = IncrementalDetokenizer(tokenizer, special_spellings, prompt_token_ids)
        self._num_chars = 0

    def take(self, token_ids: Sequence[int], echoed_text: str | None = None) -> list[int]:
        """The offsets of the next generated tokens, after those of the prompt if it is echoed."""
        offsets = []
        if echoed_text is not None:
            offsets = self._prompt_offsets(echoed_text)
            self._num_chars = len(echoed_text)
        for token_id in token_ids:
            if not self._detokenizer.is_skipped(token_id):
                self._num_chars += self._end_character(self._detokenizer, token_id)
            offsets.append(self._num_chars)
            self._num_chars += len(self._detokenizer.decode(token_id))
        return offsets

    def _prompt_offsets(self, text: str) -> list[int]:
        """The prompt's text lacks what its tokenizer added: special tokens, and leading spaces."""
        special_tokens = self._tokenizer.special_tokens
        detokenizer = IncrementalDetokenizer(self._tokenizer, {})
        # A match does not tell which of several leading spaces was added, so they are counted.
        text_ids = [token for token in self._prompt_token_ids if token not in special_tokens]
        token_text = "".join(map(self._tokenizer.token_text, text_ids))
        has_added_space = _count_leading_spaces(token_text) > _count_leading_spaces(text)
        offsets = []
        position = 0
        for token_id in self._prompt_token_ids:
            position += self._end_character(detokenizer, token_id)
            offsets.append(min(position, len(text)))
            piece = special_tokens.get(token_id) or detokenizer.decode(token_id)
            is_in_text = text.startswith(piece, position)
            if token_id in special_tokens:
                piece = piece if is_in_text else ""
            elif not is_in_text or (has_added_space and position == 0):
                piece = piece.removeprefix(" ")
                has_added_space = False
            position += len(piece)
        return offsets

    def _end_character(self, detokenizer: IncrementalDetokenizer, token_id: int) -> int:
        """1 if this token leaves an earlier character unfinished, which then shows as U+FFFD."""
        data = self._tokenizer.token_bytes(token_id)
        if not data or data[0] in UTF8_CONTINUATION_BYTES:
            return 0
        return len(detokenizer.flush())


def _count_leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
