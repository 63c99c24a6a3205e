"""Start-up and shutdown of the front end and the engine."""

import asyncio
import contextlib
import functools
import gc
import json
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from minidsv4.configs.files import checked_config
from minidsv4.configs.generation import read_sampling_defaults
from minidsv4.configs.model import ModelConfig
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import StartupError
from minidsv4.server.app import create_app, with_middleware
from minidsv4.server.connections import DeadlineProtocol
from minidsv4.server.engine_client import EngineClient
from minidsv4.server.heap import release_freed_memory_forever
from minidsv4.server.loading_gate import LoadingGate
from minidsv4.server.metrics import Metrics
from minidsv4.server.options import ServerOptions
from minidsv4.server.served_model import ServedModel
from minidsv4.text.chat_format import ChatFormat
from minidsv4.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# At shutdown, the time for the errors of unfinished requests to reach their clients.
ERROR_DELIVERY_SECONDS = 2
# Longer than clients and proxies keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
LOADING_LOG_SECONDS = 30


class HttpServer(uvicorn.Server):
    """uvicorn, with signals left to this module."""

    def __init__(self, app: ASGIApp, receive_timeout: float) -> None:
        config = uvicorn.Config(
            app,
            http=cast(Any, functools.partial(DeadlineProtocol, receive_timeout)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again at the end, and so never exit with 0.


def run_server(engine_options: EngineOptions, options: ServerOptions) -> int:
    """Serve until a signal comes or the engine fails, and return the exit status."""
    # Bad options and a taken port are reported at once: not by every rank, or after a long load.
    engine_options = engine_options.pinned()
    config = checked_config(engine_options)
    _raise_descriptor_limit()
    with (
        _open_listener(options) as listener,
        contextlib.closing(EngineClient(options, engine_options)) as client,
    ):
        return asyncio.run(_start_and_serve(engine_options, config, client, listener))


def _raise_descriptor_limit() -> None:
    """Each connection takes a descriptor, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports an infinite limit, and refuses it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _open_listener(options: ServerOptions) -> socket.socket:
    """The listening socket. Connections inherit its TCP options."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {options.host} port {options.port}: {error.strerror}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Send each token at once.
    if sys.platform == "linux":
        # Otherwise what was written for a client that never reads would stay in memory.
        timeout_ms = int(options.send_timeout * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return listener


async def _start_and_serve(
    engine_options: EngineOptions,
    config: ModelConfig,
    client: EngineClient,
    listener: socket.socket,
) -> int:
    options = client.options
    signals = asyncio.Queue[int]()
    loop = asyncio.get_running_loop()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, signals.put_nowait, signal_number)
    first_signal = asyncio.create_task(signals.get())

    # Start-up.
    gate = LoadingGate(options.max_open_requests)
    server = HttpServer(with_middleware(gate, options), options.receive_timeout)
    host = f"[{options.host}]" if ":" in options.host else options.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    http_task = asyncio.create_task(server.serve([listener]))
    loading = asyncio.create_task(_load(engine_options, config, client, url))
    await _wait_for_any(loading, first_signal)
    if first_signal.done() or loading.exception():
        gate.fail()
        server.should_exit = True
        await asyncio.wait([http_task], timeout=ERROR_DELIVERY_SECONDS)
        if first_signal.done():
            return 0
    served_model = loading.result()
    metrics = Metrics(client, served_model.name)
    gate.open(create_app(served_model, client, metrics))
    gc.freeze()  # Later collections then skip everything that start-up has made.

    # Serving.
    output_task = asyncio.create_task(client.run_output_loop())
    logging_task = asyncio.create_task(metrics.log_load_forever())
    heap_task = asyncio.create_task(release_freed_memory_forever())
    log.info("Serving %s at %s", served_model.name, url)
    await _wait_for_any(http_task, output_task, first_signal)

    # Shutdown.
    server.should_exit = True  # uvicorn closes the port, then waits for the open requests.
    if first_signal.done():
        grace_seconds = options.shutdown_timeout
        log.info("Stopping: open requests have %g seconds, or until the next signal", grace_seconds)
        second_signal = asyncio.create_task(signals.get())
        await _wait_for_any(http_task, output_task, second_signal, timeout=grace_seconds)
    failed = output_task.done() or not first_signal.done()
    if failed:
        log.error("Stopping: %s", client.failure)
    client.fail("the server is shutting down")
    await asyncio.wait([http_task], timeout=ERROR_DELIVERY_SECONDS)
    logging_task.cancel()
    heap_task.cancel()
    if failed:
        return 1
    await client.announce_shutdown()
    return 0


async def _load(
    engine_options: EngineOptions, config: ModelConfig, client: EngineClient, url: str
) -> ServedModel:
    """Read the front end's files, and wait for the engine."""
    options = client.options
    start_time = time.monotonic()
    sampling_defaults = read_sampling_defaults(
        engine_options, config, options.generation_config, options.override_generation_config or {}
    )
    tokenizer = await asyncio.to_thread(Tokenizer, engine_options)  # It may have to be downloaded.
    log.info("Loading %s; until it is ready, %s/health answers 503", engine_options.model, url)
    if sampling_defaults != {"temperature": 1}:
        log.info("Sampling defaults (see --generation-config): %s", json.dumps(sampling_defaults))

    engine_ready = asyncio.create_task(client.wait_until_ready())
    await _wait_for_any(engine_ready, timeout=LOADING_LOG_SECONDS)
    while not engine_ready.done():
        log.info("Still loading after %.0f seconds", time.monotonic() - start_time)
        await _wait_for_any(engine_ready, timeout=LOADING_LOG_SECONDS)
    limits = engine_ready.result()

    given_names = [name for name in options.served_model_name or [] if name]
    name, *aliases = dict.fromkeys(given_names or [engine_options.model])
    return ServedModel(
        name=name,
        aliases=tuple(aliases),
        root=engine_options.model,
        limits=limits,
        tokenizer=tokenizer,
        chat_format=ChatFormat(tokenizer, config.model_type, limits.max_model_len),
        sampling_defaults=sampling_defaults,
        strict_requests=options.strict_requests,
    )


async def _wait_for_any(*tasks: asyncio.Task, timeout: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
