"""Counts what a JSON text holds, before parsing takes hundreds of bytes for each value."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class JsonSize:
    num_structures: int  # objects, arrays and strings, keys included
    num_values: int  # those that hold no others


def measure_json(text: bytes) -> JsonSize:
    # Without its escapes, the text is inside a string after each odd quote.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped, np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    syntax = codes[~in_string].tobytes()  # This keeps each string's closing quote.
    return JsonSize(
        num_structures=sum(map(syntax.count, b'{["')), num_values=syntax.count(b",") + 1
    )
