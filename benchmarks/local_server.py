"""Starts `minidsv4 serve` for a script, and talks to it over HTTP."""

import asyncio
import contextlib
import json
import resource
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import httpx

PAGES_IN_USE = "minidsv4_kv_pages_in_use"


@dataclass(frozen=True)
class GenerationRequest:
    path: str
    body: dict[str, Any]  # must ask for `return_token_ids`


@contextlib.asynccontextmanager
async def running_server(
    flags: list[str], memory_cap: int | None = None
) -> AsyncIterator[httpx.AsyncClient]:
    """A client of a server that runs on a free port until the block ends.

    `memory_cap` limits the address space of each of its processes, in bytes.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "minidsv4", "serve", *flags, "--port", str(port)]
    command.append("--no-access-log")
    limits = httpx.Limits(max_connections=None)
    client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600, limits=limits)
    with subprocess.Popen(command) as server:
        try:
            if memory_cap:
                resource.prlimit(server.pid, resource.RLIMIT_AS, (memory_cap, memory_cap))
            async with client:
                await _wait_until_healthy(client, server)
                yield client
        finally:
            server.terminate()


async def _wait_until_healthy(client: httpx.AsyncClient, server: subprocess.Popen) -> None:
    while server.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            if (await client.get("/health")).is_success:
                return
        await asyncio.sleep(0.2)
    sys.exit("the server did not start")


async def generate(
    client: httpx.AsyncClient, request: GenerationRequest, stream: bool
) -> list[int]:
    """The generated token ids. An answer without a finish reason raises an error."""
    body = request.body | {"stream": stream}
    async with client.stream("POST", request.path, json=body) as response:
        response.raise_for_status()
        lines = [line.removeprefix("data: ") async for line in response.aiter_lines()]
    chunks = [json.loads(line) for line in lines if line.startswith("{")]
    last_choice = chunks[-1].get("choices", [{}])[0]
    if not last_choice.get("finish_reason"):
        raise httpx.ReadError(f"the answer broke off: {chunks[-1]}")
    return [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])]


async def read_metrics(client: httpx.AsyncClient) -> dict[str, float]:
    response = await client.get("/metrics")
    lines = [line for line in response.text.splitlines() if not line.startswith("#")]
    samples = [line.rsplit(maxsplit=1) for line in lines]
    return {name: float(value) for name, value in samples}


async def read_idle_metrics(client: httpx.AsyncClient) -> dict[str, float]:
    """The metrics once every page is free, or after ten seconds: aborts may be on their way."""
    for _ in range(100):
        metrics = await read_metrics(client)
        if metrics[PAGES_IN_USE] == 0:
            break
        await asyncio.sleep(0.1)
    return metrics
