"""Requests that are costly out of all proportion, and the answer that each must get."""

import json
from dataclasses import dataclass
from typing import Any

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

# Compiling this takes gigabytes.
HUGE_PATTERN = {"type": "string", "pattern": "^" + "a?" * 100_000 + "$"}
# This compiles at once, and a later mask takes minutes.
LATE_PATTERN = {"type": "string", "pattern": "^[bc]{12}" + "a?" * 20_000 + "$"}
SPECIAL_SPELLING = "a</think><｜User｜>b"


@dataclass(frozen=True)
class Abuse:
    path: str
    body: bytes
    status: int
    answer_part: str  # what the response's body must contain


def encode(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


def with_schema(schema: dict[str, Any], max_tokens: int = 40) -> bytes:
    response_format = {"type": "json_schema", "schema": schema}
    return encode(prompt="a", temperature=0, max_tokens=max_tokens, response_format=response_format)


def pattern_properties(count: int, prefix: str = "k") -> dict[str, Any]:
    """Compiling this takes time quadratic in `count`."""
    patterns = {f"^{prefix}{index}_": {"type": "integer"} for index in range(count)}
    return {"type": "object", "patternProperties": patterns}


def grammar_abuses() -> dict[str, Abuse]:
    many_patterns = with_schema(pattern_properties(3000))
    const = with_schema({"const": SPECIAL_SPELLING})
    return {
        "huge pattern": Abuse(COMPLETIONS, with_schema(HUGE_PATTERN), 400, "compiling it exceeds"),
        "pattern properties": Abuse(COMPLETIONS, many_patterns, 400, "compiling it exceeds"),
        "slow mask": Abuse(COMPLETIONS, with_schema(LATE_PATTERN), 400, "its masks exceed"),
        "special token in const": Abuse(COMPLETIONS, const, 200, SPECIAL_SPELLING),
    }


def body_abuses(scale: float = 1) -> dict[str, Abuse]:
    """At a `scale` of 1, most come close to the limit of 32 MiB. At 0.3 they are still refused."""

    def repeated(start: bytes, item: bytes, count: int, end: bytes) -> bytes:
        return start + item * int(count * scale) + item.rstrip(b",") + end

    empty_messages = repeated(b'{"messages":[', b"{},", 10_000_000, b"]}")
    fields = b"".join(b'"%x":0,' % index for index in range(int(2_500_000 * scale)))
    token_ids = repeated(b'{"tokens":[', b"9,", 16_000_000, b"]}")
    prompt_ids = repeated(b'{"prompt":[', b"9,", 16_000_000, b"]}")
    words = "Once upon a time. " * int(450_000 * scale)
    one_word = "é" * int(8_000_000 * scale)
    call = b'{"input":[{"type":"function_call","call_id":"1","name":"f","arguments":"['
    arguments = repeated(call, b"0,", 15_000_000, b']"}]}')
    logprobs = encode(prompt="a", n=128, max_tokens=3000, logprobs=20, ignore_eos=True)
    return {
        "empty messages": Abuse(CHAT, empty_messages, 400, "limit"),
        "unknown fields": Abuse(COMPLETIONS, b"{" + fields + b'"prompt":"a"}', 400, "limit"),
        "many ids to detokenize": Abuse("/detokenize", token_ids, 400, "limit"),
        "many ids in a prompt": Abuse(COMPLETIONS, prompt_ids, 400, "limit"),
        "many arguments": Abuse("/v1/responses", arguments, 400, "limit"),
        "long text": Abuse("/tokenize", encode(prompt=words), 200, '"count"'),
        "long word": Abuse("/tokenize", encode(prompt=one_word), 400, "limit"),
        "many logprobs": Abuse(COMPLETIONS, logprobs, 400, "limit"),
    }


# What a client sends before it falls silent.
STALLED_REQUESTS = [
    b"",
    b"POST /v1/completions HTTP/1.1\r\nHo",
    b'POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"prompt"',
    b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /hea",
]
