"""Starts `minidsv4 serve` in a process of its own, as a user would."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from minidsv4.bench.client import Client, ServerError
from minidsv4.bench.geometry import BENCH_OPTIONS
from minidsv4.errors import StartupError

HOST = "127.0.0.1"


@contextlib.contextmanager
def running_server(model: str, options: dict[str, Any]) -> Iterator[Client]:
    """With random weights and these engine `options`, until the block ends."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *[sys.executable, "-m", "minidsv4", "serve", f"--model={model}"],
        *[_flag(name, value) for name, value in (BENCH_OPTIONS | options).items()],
        *[f"--host={HOST}", f"--port={port}", "--no-access-log", "--shutdown-timeout=0"],
    ]
    environment = {name: value for name, value in os.environ.items() if name != "MINIDSV4_API_KEY"}
    # Without a handler, SIGTERM would end this process alone, and the server would keep the GPU.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with subprocess.Popen(command, env=environment) as process:
            try:
                yield _wait_for_model(f"http://{HOST}:{port}", process)
            finally:
                process.terminate()
                process.wait()  # After an interrupt, `Popen` itself would not wait.
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _flag(name: str, value: Any) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag}={value}"


def _wait_for_model(url: str, process: subprocess.Popen[bytes]) -> Client:
    """Once the port is open, the server holds the client's first request until it has loaded."""
    while process.poll() is None:
        with contextlib.suppress(ServerError):
            return Client(url, use_proxies=False)
        time.sleep(0.1)
    raise StartupError(f"the server exited with status {process.returncode} while it started")
