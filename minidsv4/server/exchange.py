"""One generating request, from its submission to the last byte of its response, whatever the protocol."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.request import Limits, Output
from minidsv4.errors import RequestError
from minidsv4.server.client import EngineClient
from minidsv4.server.metrics import Metrics
from minidsv4.text.chat import ChatFormat
from minidsv4.text.tokenizer import Tokenizer
from minidsv4.text.transcript import Transcript

MAX_PROMPT_ENTRIES = 1 << 24
DONE = b"data: [DONE]\n\n"
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "api_error",
}


@dataclass(frozen=True)
class Served:
    name: str
    root: str
    limits: Limits
    tokenizer: Tokenizer
    chat: ChatFormat
    temperature: float  # the default

    def check_name(self, name: str) -> None:
        if name != self.name:
            raise HTTPException(
                404, f"the model {name[:200]!r} is not served here; {self.name!r} is"
            )


def dump(content: Any) -> bytes:
    return to_json(content, inf_nan_mode="null")


def event(content: Any, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + dump(content) + b"\n\n"


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status, and one body that OpenAI's and Anthropic's clients both understand."""
    status, message = (
        (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    )
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return status, {
        "type": "error",
        "error": {"message": message, "type": kind, "param": None, "code": kind},
    }


class Exchange(ABC):
    """A checked request, and how its protocol spells the answer. It has `params.n` transcripts for each prompt."""

    transcripts: list[Transcript]

    def __init__(
        self, served: Served, prompts: list[list[int]], params: SamplingParams, stream: bool
    ) -> None:
        scores = 1 + (params.logprobs or 0) * bool(params.prompt_logprobs_from)
        if (size := sum(map(len, prompts)) * params.n * scores) > MAX_PROMPT_ENTRIES:
            raise RequestError(
                f"prompt tokens times n times echoed logprobs is {size}, above {MAX_PROMPT_ENTRIES}"
            )
        for prompt in prompts:
            served.limits.check(prompt, params)
        self.served, self.prompts, self.params, self.stream = served, prompts, params, stream

    def add(self, index: int, output: Output) -> bool:
        return self.transcripts[index].add(output)

    @abstractmethod
    def events(self, index: int) -> bytes:
        """For what is new in one transcript."""

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """The body, if the answer is not streamed."""

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        prompt, generated = (
            sum(map(len, self.prompts)),
            sum(transcript.length for transcript in self.transcripts),
        )
        cached = sum(transcript.cached_tokens for transcript in self.transcripts[:: self.params.n])
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def usage_and_done(self, head: dict[str, Any], include_usage: bool | None) -> bytes:
        """How the streams of Completions and Chat Completions end."""
        return (
            event(head | {"choices": [], "usage": self.usage()}) + DONE if include_usage else DONE
        )


class Reply(Response):
    """The headers wait for the first token, so that any refusal has its own status."""

    def __init__(
        self, exchange: Exchange, client: EngineClient, metrics: Metrics, arrival: float
    ) -> None:
        super().__init__()
        self.exchange, self.client, self.metrics, self.arrival = exchange, client, metrics, arrival
        self.started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so all that can still be received is the disconnect.
        answer, gone = (
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except TimeoutError:
            pass  # the client has stopped reading; uvicorn closes an unfinished response
        finally:
            answer.cancel()
            gone.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self.exchange
        try:
            await self._generate(send)
            if exchange.stream:
                await self._send(send, exchange.last_events(), more=False)
            else:
                body = await asyncio.to_thread(lambda: dump(exchange.whole()))
                await Response(body, media_type="application/json")(scope, receive, send)
        except (RequestError, HTTPException) as error:
            if not self.started:
                raise
            await self._send(send, event(describe(error)[1], "error"), more=False)

    async def _generate(self, send: Send) -> None:
        exchange, unfinished = self.exchange, len(self.exchange.transcripts)
        with self.client.submit(exchange.prompts, exchange.params) as job:
            while unfinished:
                changed = {}  # a reader that lags gets fewer, larger events
                for output in await self.client.read(job):
                    index = output.request_id - job.ids.start
                    if exchange.transcripts[index].finish_reason:
                        continue  # it ran on until the abort for its stop string arrived
                    if self._add(index, output):
                        self.client.abort([output.request_id])
                        unfinished -= 1
                    if exchange.stream and (output.tokens or output.finish_reason):
                        changed[index] = True
                if data := b"".join(map(exchange.events, changed)):
                    await self._send(send, data, more=True)

    def _add(self, index: int, output: Output) -> bool:
        metrics, transcript = self.metrics, self.exchange.transcripts[index]
        before, finished = transcript.length, self.exchange.add(index, output)
        metrics.generated_tokens += transcript.length - before
        if not before and (finished or transcript.length):
            metrics.first_token.observe(time.monotonic() - self.arrival)
            metrics.prompt_tokens += len(transcript.prompt)
            metrics.cached_tokens += transcript.cached_tokens
        if finished:
            metrics.duration.observe(time.monotonic() - self.arrival)
            metrics.finished += 1
        return finished

    async def _send(self, send: Send, data: bytes, more: bool) -> None:
        async with asyncio.timeout(self.client.options.send_timeout):
            if not self.started:
                self.started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": data, "more_body": more})
