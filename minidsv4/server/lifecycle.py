"""Start-up and shutdown of the front end and the engine."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn

from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError
from minidsv4.server.app import create_app
from minidsv4.server.client import EngineClient
from minidsv4.server.exchange import Served
from minidsv4.server.metrics import Metrics
from minidsv4.server.options import ServerOptions
from minidsv4.text.chat import ChatFormat
from minidsv4.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 2  # for the errors to reach the clients
KEEP_ALIVE_SECONDS = (
    75  # longer than clients and proxies keep idle connections, so that they close first
)


class HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again at the end, and so never exit with 0


def run(engine: EngineOptions, options: ServerOptions) -> int:
    """Serves until a signal comes or the engine fails, and gives the exit status."""
    checked_config(engine)  # so that a refusal comes at once, and not from every rank
    try:  # before the model loads, which can take minutes
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {options.host} port {options.port}: {error.strerror}"
        ) from None
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # connections inherit it: send each token at once
    if (
        sys.platform == "linux"
    ):  # else what was written for a client that never reads stays in memory
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(options.send_timeout * 1000)
        )
    with listener, contextlib.closing(EngineClient(options, engine)) as client:
        return asyncio.run(_serve(engine, client, listener))


async def _serve(engine: EngineOptions, client: EngineClient, listener: socket.socket) -> int:
    options, signals = client.options, asyncio.Queue[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    signalled = asyncio.create_task(signals.get())

    tokenizer = Tokenizer(engine)
    starting = asyncio.create_task(client.start())
    await asyncio.wait([starting, signalled], return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        return 0
    limits, config = starting.result()
    chat = ChatFormat(tokenizer, config.model_type, limits.max_model_len)
    name = options.served_model_name or engine.model
    served = Served(name, engine.model, limits, tokenizer, chat, config.default_temperature)
    metrics = Metrics(client)
    settings = uvicorn.Config(
        create_app(served, client, metrics),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = HttpServer(settings)
    gc.freeze()
    http, listening, _logging = map(
        asyncio.ensure_future, (server.serve([listener]), client.listen(), metrics.log_load())
    )
    host = f"[{options.host}]" if ":" in options.host else options.host
    log.info("Serving %s at http://%s:%d", served.name, host, listener.getsockname()[1])
    await asyncio.wait([http, listening, signalled], return_when=asyncio.FIRST_COMPLETED)

    server.should_exit = True  # closes the port, then waits for the open requests
    if signalled.done():
        log.info(
            "Stopping: open requests have %g seconds, or until the next signal",
            options.shutdown_timeout,
        )
        ends = [http, listening, asyncio.create_task(signals.get())]
        await asyncio.wait(
            ends, timeout=options.shutdown_timeout, return_when=asyncio.FIRST_COMPLETED
        )
    if failed := listening.done() or not signalled.done():
        log.error("Stopping: %s", client.failure)
    client.fail("the server is shutting down")
    await asyncio.wait([http], timeout=LAST_WORDS_SECONDS)
    if not failed:
        await client.stop()
    return int(failed)
