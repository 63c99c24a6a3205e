"""`minidsv4 chat`: a terminal chat with a running server."""

import contextlib
import json
import sys
import time
import urllib.error
import urllib.request
from typing import Any

from minidsv4.errors import RequestError, StartupError

DIM, NORMAL = ("\033[2m", "\033[0m") if sys.stdout.isatty() else ("", "")


def chat(url: str, key: str | None, system: str | None, fields: dict[str, Any]) -> None:
    """Ctrl-C drops the answer under way; Ctrl-D ends the chat."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    base = url.rstrip("/").removesuffix("/v1")

    def call(path: str, body: Any = None) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key or ''}"}
        try:
            return urllib.request.urlopen(
                urllib.request.Request(base + path, body and json.dumps(body).encode(), headers)
            )
        except urllib.error.HTTPError as error:
            ours = error.headers.get_content_type() == "application/json"
            raise RequestError(
                json.load(error).get("error", {}).get("message", error) if ours else error
            ) from None
        except (OSError, ValueError) as error:
            raise StartupError(
                f"no server at {base}; start one with `minidsv4 serve MODEL` ({error})"
            ) from None

    print(
        f"{DIM}Chatting with {json.load(call('/v1/models'))['data'][0]['id']}. Ctrl-D ends.{NORMAL}"
    )
    messages = [{"role": "system", "content": system}] if system else []
    fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
    with contextlib.suppress(EOFError):
        while True:
            asked = [*messages, {"role": "user", "content": input("> ")}]
            try:
                with call("/v1/chat/completions", fields | {"messages": asked}) as stream:
                    messages = [*asked, show(stream)]
            except (RequestError, KeyboardInterrupt) as error:
                print(f"\n{DIM}[{str(error) or 'interrupted'}]{NORMAL}")


def show(stream: Any) -> dict[str, str]:
    """Prints an answer as it comes, and gives it as a message. The stream opens with the first token."""
    message, start = (
        {"role": "assistant", "reasoning_content": "", "content": ""},
        time.perf_counter(),
    )
    for line in stream:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line[6:])
        if "error" in chunk:
            raise RequestError(chunk["error"]["message"])
        for choice in chunk["choices"]:
            thought, text = (
                choice["delta"].get(name) or "" for name in ("reasoning_content", "content")
            )
            gap = "\n\n" if text and message["reasoning_content"] and not message["content"] else ""
            print(f"{DIM}{thought}{NORMAL}" * bool(thought) + gap + text, end="", flush=True)
            message["reasoning_content"] += thought
            message["content"] += text
        if usage := chunk.get("usage"):
            tokens = usage["completion_tokens"]
            print(
                f"\n{DIM}[{tokens} tokens, {max(tokens - 1, 0) / (time.perf_counter() - start):.1f} tokens/s]{NORMAL}"
            )
    return message
