"""A client of any OpenAI-compatible server that takes token ids and `ignore_eos`."""

import http.client
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from minidsv4.errors import StartupError

TIMEOUT_SECONDS = 600  # of silence on a connection
MAX_ERROR_LENGTH = 300


class ServerError(Exception):
    """A request was refused, broke off, or got another answer than it asked for."""


# What a failed connection or a malformed reply raises.
TRANSPORT_ERRORS = (OSError, ValueError, http.client.HTTPException, msgspec.DecodeError)


class ModelCard(msgspec.Struct):
    id: str
    max_model_len: int | None = None  # not in OpenAI's own API


class ModelList(msgspec.Struct):
    data: list[ModelCard]


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class TokenChoice(msgspec.Struct):
    token_ids: list[int] = []


class Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] = []
    usage: Usage | None = None
    error: Any = None


@dataclass(frozen=True)
class Reply:
    """A whole streamed answer. Times are those of `time.perf_counter`."""

    send_time: float
    chunk_times: list[float]  # of the chunks that brought tokens
    cached_tokens: int | None  # None if the server does not say


class Client:
    """Its requests are greedy, and run to their full length. Threads may share it."""

    def __init__(self, url: str, api_key: str = "", use_proxies: bool = True) -> None:
        if not api_key.isprintable():  # urllib's error would quote it.
            raise StartupError("the API key holds a character that no header can")
        self.base_url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}
        proxies = urllib.request.ProxyHandler(None if use_proxies else {})
        self._opener = urllib.request.build_opener(proxies)
        try:
            with self._open("v1/models") as response:
                cards = msgspec.json.decode(response.read(), type=ModelList).data
        except TRANSPORT_ERRORS as error:
            raise ServerError(str(error)) from None
        if not cards:
            raise ServerError("it lists no model")
        self.model = cards[0]

    def complete(self, prompts: list[list[int]], max_tokens: int) -> None:
        try:
            with self._open("v1/completions", self._body(prompts, max_tokens)) as response:
                response.read()
        except TRANSPORT_ERRORS as error:
            raise ServerError(str(error)) from None

    def stream(self, prompt: list[int], max_tokens: int) -> Reply:
        body = self._body(prompt, max_tokens)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        chunk_times = []
        usage = None
        send_time = time.perf_counter()
        try:
            with self._open("v1/completions", body) as response:
                for line in response:
                    now = time.perf_counter()
                    chunk = _parse_event_line(line)
                    if chunk.choices:
                        chunk_times.append(now)
                    usage = chunk.usage or usage
        except TRANSPORT_ERRORS as error:
            raise ServerError(str(error)) from None
        if usage is None or not chunk_times:
            raise ServerError("the stream ended without its tokens or its usage")
        if usage.completion_tokens != max_tokens:
            raise ServerError("an answer had another length than max_tokens, despite ignore_eos")
        details = usage.prompt_tokens_details or PromptDetails()
        # Some servers send the finish reason in a chunk of its own, after the last token.
        return Reply(send_time, chunk_times[:max_tokens], details.cached_tokens)

    def count_tokens(self, prompt: list[int], max_tokens: int) -> Iterator[int]:
        """Yields the answer's length whenever it grows. The server must take `return_token_ids`."""
        body = self._body(prompt, max_tokens) | {"stream": True, "return_token_ids": True}
        num_tokens = 0
        try:
            with self._open("v1/completions", body) as response:
                for line in response:
                    for choice in _parse_event_line(line).choices:
                        num_tokens += len(msgspec.json.decode(choice, type=TokenChoice).token_ids)
                        yield num_tokens
        except TRANSPORT_ERRORS as error:
            raise ServerError(str(error)) from None

    def metrics(self) -> str:
        """In Prometheus's text format."""
        try:
            with self._open("metrics") as response:
                return response.read().decode()
        except TRANSPORT_ERRORS as error:
            raise ServerError(str(error)) from None

    def _body(self, prompt: list[int] | list[list[int]], max_tokens: int) -> dict[str, Any]:
        return dict(
            model=self.model.id,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
        )

    def _open(self, route: str, body: dict[str, Any] | None = None) -> http.client.HTTPResponse:
        data = msgspec.json.encode(body) if body else None
        request = urllib.request.Request(f"{self.base_url}/{route}", data, self._headers)
        try:
            return self._opener.open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            with error:
                text = error.read(MAX_ERROR_LENGTH).decode(errors="replace")
            raise ServerError(f"HTTP {error.code}: {text!r}") from None


def connect(url: str) -> Client:
    """To a server that the user has named."""
    return Client(url, os.getenv("OPENAI_API_KEY", ""))


def _parse_event_line(line: bytes) -> Chunk:
    """A line without a chunk, such as a comment or the final `[DONE]`, gives an empty one."""
    field, _, data = line.partition(b":")
    if field != b"data" or data.strip() == b"[DONE]":
        return Chunk()
    chunk = msgspec.json.decode(data, type=Chunk)
    if chunk.error:
        raise ServerError(f"the stream broke off: {chunk.error!r:.{MAX_ERROR_LENGTH}}")
    return chunk
