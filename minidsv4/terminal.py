"""`minidsv4 chat`: a terminal chat with a running server."""

import contextlib
import json
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterable
from http.client import HTTPResponse
from typing import Any

from minidsv4.errors import RequestError, StartupError


class ApiClient:
    """A blocking HTTP client that reports failures as this package's errors."""

    def __init__(self, url: str, api_key: str | None) -> None:
        if api_key and not api_key.isprintable():  # urllib's error would quote it.
            raise StartupError("the API key holds a character that no header can")
        self.base_url = url.rstrip("/").removesuffix("/v1")
        self.headers = {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {api_key or ''}",
        }

    def request(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        """POST `body`, or GET if there is none."""
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.base_url + path, data, self.headers)
            return urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            if error.headers.get_content_type() != "application/json":
                raise RequestError(error) from None  # A proxy may answer in HTML.
            details = json.load(error).get("error", {})
            raise RequestError(details.get("message", error)) from None
        except (OSError, ValueError) as error:
            raise StartupError(
                f"no server at {self.base_url}; start one with `minidsv4 serve MODEL` ({error})"
            ) from None


def dim(text: str) -> str:
    return f"\033[2m{text}\033[0m" if sys.stdout.isatty() else text


def chat(
    url: str, api_key: str | None, system_prompt: str | None, request_fields: dict[str, Any]
) -> None:
    """Run the chat. Ctrl-C drops the answer under way, and Ctrl-D ends the chat."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (Importing it gives `input` editing and history.)
    client = ApiClient(url, api_key)
    model_name = json.load(client.request("/v1/models"))["data"][0]["id"]
    print(dim(f"Chatting with {model_name}. Ctrl-D ends."))

    history = [{"role": "system", "content": system_prompt}] if system_prompt else []
    request_fields = request_fields | {"stream": True, "stream_options": {"include_usage": True}}
    while True:
        try:
            question = {"role": "user", "content": input("> ")}
        except EOFError:
            return
        body = request_fields | {"messages": [*history, question]}
        try:
            with client.request("/v1/chat/completions", body) as stream:
                answer = print_answer(stream)
            history += [question, answer]
        except (RequestError, KeyboardInterrupt) as error:
            cause = str(error) or "interrupted"
            print("\n" + dim(f"[{cause}]"))


def print_answer(stream: Iterable[bytes]) -> dict[str, str]:
    """Print a streamed answer as it arrives, and return it as an assistant message."""
    first_token_time = time.perf_counter()  # The server opens a stream with its first token.
    reasoning = ""
    content = ""
    for line in stream:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise RequestError(chunk["error"]["message"])
        for choice in chunk["choices"]:
            new_reasoning = choice["delta"].get("reasoning_content") or ""
            new_content = choice["delta"].get("content") or ""
            if new_reasoning:
                print(dim(new_reasoning), end="")
            if new_content and reasoning and not content:
                print("\n")  # A blank line separates the reasoning from the content.
            print(new_content, end="", flush=True)
            reasoning += new_reasoning
            content += new_content
        if chunk.get("usage"):
            num_tokens = chunk["usage"]["completion_tokens"]
            tokens_per_second = max(num_tokens - 1, 0) / (time.perf_counter() - first_token_time)
            print("\n" + dim(f"[{num_tokens} tokens, {tokens_per_second:.1f} tokens/s]"))
    return {"role": "assistant", "reasoning_content": reasoning, "content": content}
