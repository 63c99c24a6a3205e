"""Tokenises a long text in chunks, since the library takes hundreds of bytes for each character.

A chunk is encoded after some of the text before it, whose tokens are then dropped. So the ids are
those of the whole text, also with a tokenizer that treats the start of a text differently.
"""

import re
from array import array

import tokenizers

from minidsv4.errors import ContextLengthError, RequestError

CHUNK_CHARS = 1 << 16
MAX_CHUNK_BYTES = 1 << 20  # A chunk grows until the text can be cut.
CONTEXT_CHARS = 256
RETRY_CHARS = 1009  # from a cut that fails to the next try; a prime, for the sake of periodic text
WORD_END = re.compile(r"\w(?=\W)|\S(?=\s)")


def encode_in_chunks(backend: tokenizers.Tokenizer, text: str, max_tokens: int) -> list[int]:
    """The ids of `text`, with nothing added. It gives up well beyond `max_tokens`."""
    return encode_segments(backend, [text], [], max_tokens)


def encode_segments(
    backend: tokenizers.Tokenizer, segments: list[str], special_ids: list[int], max_tokens: int
) -> list[int]:
    """The ids of the segments, with one of `special_ids` between each two."""
    # A list's integers would pile up among other requests' objects, which then pin their memory.
    token_ids = array("I")
    for index, text in enumerate(segments):
        if index > 0:
            token_ids.append(special_ids[index - 1])
        start = 0
        while start < len(text):
            # A smaller excess is left to the caller, whose error can then give the exact length.
            if len(token_ids) > max_tokens + CHUNK_CHARS:
                raise ContextLengthError(
                    f"the text exceeds the maximum context length or limit of {max_tokens} tokens",
                    num_prompt_tokens=max_tokens + 1,  # at least
                )
            end = _find_cut(backend, text, start)
            token_ids.extend(_encode_chunk(backend, text, start, end))
            start = end
    return token_ids.tolist()


def _encode_chunk(backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> list[int]:
    chunk = text[start:end]
    if len(chunk.encode(errors="replace")) > MAX_CHUNK_BYTES:
        raise RequestError(f"a word or run of symbols exceeds the limit of {MAX_CHUNK_BYTES} bytes")
    if start == 0:
        return _encode(backend, chunk)
    context = text[start - CONTEXT_CHARS : start]
    return _encode(backend, context + chunk)[len(_encode(backend, context)) :]


def _find_cut(backend: tokenizers.Tokenizer, text: str, start: int) -> int:
    """The end of the chunk: a word's end at which the text that follows changes no token."""
    position = start + CHUNK_CHARS
    while word_end := WORD_END.search(text, position, start + MAX_CHUNK_BYTES):
        cut = word_end.end()
        before = _encode(backend, text[cut - CONTEXT_CHARS : cut])
        across = _encode(backend, text[cut - CONTEXT_CHARS : cut + CONTEXT_CHARS])
        if across[: len(before)] == before:
            return cut
        position = cut + RETRY_CHARS
    return len(text)


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        # Only the batch call releases the GIL.
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    except (TypeError, UnicodeError):
        raise RequestError("the text is not valid Unicode") from None
