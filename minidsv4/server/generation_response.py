"""Runs one generating request, from its submission to the last byte of its response."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from minidsv4.engine.outputs import Output
from minidsv4.errors import RequestError
from minidsv4.server.engine_client import EngineClient
from minidsv4.server.handlers.base import GenerationHandler
from minidsv4.server.metrics import AnswerMeter, Metrics
from minidsv4.server.serialization import dump_json, error_body, sse_event

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class GenerationResponse(Response):
    """A response that generates while it is sent, and aborts if the client leaves.

    Its headers wait for the first token, so that even a streamed request is refused with a status.
    """

    def __init__(
        self,
        handler: GenerationHandler,
        client: EngineClient,
        metrics: Metrics,
        arrival_time: float,
    ) -> None:
        super().__init__()
        self.handler = handler
        self.client = client
        self.meters = [AnswerMeter(metrics, arrival_time) for _ in handler.processors]
        self.headers_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(scope, receive, send))
        # The body has been read, so all that can still be received is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        except TimeoutError:
            pass  # The client has stopped reading, and uvicorn closes an unfinished response.
        finally:
            responding.cancel()
            disconnect.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._generate(send)
            if self.handler.stream:
                await self._send_events(send, self.handler.final_events(), more_body=False)
            else:
                # A large body is built in a thread, so that it holds up no stream.
                body = await asyncio.to_thread(lambda: dump_json(self.handler.full_response()))
                await Response(body, media_type="application/json")(scope, receive, send)
        except (RequestError, HTTPException) as error:
            if not self.headers_sent:
                raise
            await self._send_events(send, sse_event(error_body(error), "error"), more_body=False)

    async def _generate(self, send: Send) -> None:
        """Feed the engine's outputs to the handler, and stream, until every choice has ended."""
        handler = self.handler
        num_unfinished = len(handler.processors)
        with self.client.submit(handler.prompts, handler.params) as group:
            while num_unfinished:
                # Outputs pile up for a slow client, which then gets fewer and larger events.
                updated_choices = []
                for output in await self.client.wait_for_outputs(group):
                    index = output.request_id - group.request_ids.start
                    if handler.processors[index].finish_reason:
                        continue  # It ran on until the abort for its stop string arrived.
                    finished = self._process_output(index, output)
                    if finished:
                        self.client.abort([output.request_id])
                        num_unfinished -= 1
                    if handler.stream and (output.tokens or output.finish_reason):
                        updated_choices.append(index)
                events = b"".join(map(handler.stream_events, dict.fromkeys(updated_choices)))
                if events:
                    await self._send_events(send, events, more_body=True)

    def _process_output(self, index: int, output: Output) -> bool:
        """Pass one output to the handler, and count it. True once its choice has ended."""
        processor = self.handler.processors[index]
        num_tokens_before = processor.num_output_tokens
        finished = self.handler.process_output(index, output)
        num_new_tokens = processor.num_output_tokens - num_tokens_before

        self.meters[index].record(output, processor, num_new_tokens, finished)
        return finished

    async def _send_events(self, send: Send, events: bytes, more_body: bool) -> None:
        async with asyncio.timeout(self.client.options.send_timeout):
            if not self.headers_sent:
                self.headers_sent = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": events, "more_body": more_body})
