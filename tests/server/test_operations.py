"""What an operator relies on: keys, overload, bad clients, signals, and a failing engine."""

import contextlib
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from serving import COMMAND, ENDLESS, ENVIRONMENT, SMALL, serve, until


@pytest.fixture(scope="module")
def guarded():
    with serve(
        "--max-open-requests",
        4,
        "--send-timeout",
        1,
        "--speculative",
        "off",
        MINIDSV4_API_KEY="k3y",
    ) as server:
        server.http.headers["Authorization"] = "Bearer k3y"
        yield server


@contextlib.contextmanager
def unread(server, body):
    """A request whose response nobody reads."""
    content = json.dumps(body).encode()
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: x\r\nx-api-key: k3y\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", int(server.port)))
        connection.sendall(head.encode() + content)
        yield


def idle(server):
    return until(lambda: server.metric("requests_running") == server.metric("kv_pages_in_use") == 0)


def engine_of(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return engine


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_every_route_but_health_and_metrics_needs_the_key(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
    for path, (method,) in paths.items():
        for offer in ("Bearer", "Bearer k3", "Bearer k3yy", b"Bearer \xe9"):
            status = guarded.http.request(
                method, path, headers={"Authorization": offer}
            ).status_code
            assert status == (200 if path in ("/health", "/metrics") else 401)
    assert (
        guarded.http.get(
            "/v1/models", headers={"Authorization": "", "x-api-key": "k3y"}
        ).status_code
        == 200
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(guarded, stream):
    finished = guarded.metric("requests_finished_total")
    with unread(guarded, ENDLESS | {"n": 4, "stream": stream}):
        until(lambda: guarded.metric("requests_running") == 4)
        response = guarded.http.post("/v1/completions", json={"prompt": "a"})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    idle(guarded)
    assert guarded.metric("requests_finished_total") == finished  # aborted, not run to its end
    assert guarded.complete(prompt="a")["choices"]


def test_a_client_that_stops_reading_is_dropped_and_holds_up_no_other(guarded):
    finished, prompt = guarded.metric("requests_finished_total"), list(range(20, 500))
    with unread(
        guarded,
        ENDLESS
        | {
            "prompt": prompt,
            "max_tokens": 3500,
            "n": 32,
            "echo": True,
            "logprobs": 20,
            "stream": True,
        },
    ):
        until(lambda: guarded.metric("requests_running"))
        idle(guarded)
        assert (
            guarded.metric("requests_finished_total") == finished
            and guarded.complete(prompt="a")["choices"]
        )


def test_the_log_tells_the_load_and_no_prompt(guarded):
    guarded.http.post("/v1/completions", json={"prompt": "confidential", "max_tokens": 10**6})
    guarded.complete(prompt="confidential")
    until(lambda: "tokens/s" in guarded.log.read_text())
    assert "confidential" not in guarded.log.read_text() and "k3y" not in guarded.log.read_text()


SLOW_SCHEMA = {
    "type": "object",
    "properties": {str(name): {} for name in range(4900)},
    "required": ["0"],
}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "many words " * 200_000}),
        (
            "/v1/completions",
            {
                "prompt": "a",
                "max_tokens": 1,
                "response_format": {"type": "json_schema", "schema": SLOW_SCHEMA},
            },
        ),
    ],
    ids=["prompt", "schema"],
)
def test_other_requests_come_and_go_during_slow_preparation(guarded, path, body):
    with ThreadPoolExecutor(1) as pool:
        slow, served = pool.submit(guarded.post, path, **body), 0
        while not slow.done():
            served += len(guarded.complete(prompt="a", max_tokens=1)["choices"])
    assert slow.result() and served > 10


def test_sigterm_lets_a_request_finish_and_ends_an_endless_one():
    with serve("--shutdown-timeout", 4) as server, server.streaming(**ENDLESS) as endless:
        engine = engine_of(server)
        with server.streaming(**ENDLESS | {"max_tokens": 10}) as short:
            for process in (engine, server.process):  # as a service manager does
                process.send_signal(signal.SIGTERM)
            assert "data: [DONE]" in list(short)
        assert "shutting down" in list(endless)[-2]
        assert server.process.wait() == 0 and gone(engine)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "hung")])
def test_a_failed_engine_fails_open_requests_and_the_server(number, cause):
    with (
        serve("--step-timeout", 3) as server,
        server.streaming(**ENDLESS) as lines,
        ThreadPoolExecutor(1) as pool,
    ):
        engine, whole = (
            engine_of(server),
            pool.submit(server.http.post, "/v1/completions", json=ENDLESS),
        )
        until(lambda: server.metric("requests_running") == 2)
        engine.send_signal(number)
        assert (
            cause in list(lines)[-2]
            and cause in whole.result().text
            and whole.result().status_code == 503
        )
        assert server.process.wait() == 1 and gone(engine)


def test_killing_the_front_end_leaves_no_engine_even_a_hung_one():
    with serve() as server:
        engine = engine_of(server)
        engine.suspend()
        server.process.kill()
        assert until(lambda: gone(engine))


def test_a_start_that_fails_says_why_in_one_line(guarded, tmp_path):
    for arguments, cause in [
        ([SMALL, "--port", guarded.port], "cannot listen"),
        ([SMALL, "--tensor-parallel-size", 3], "these do: 1, 2"),
        ([SMALL, "--max-model-len", "many"], "--max-model-len"),
        ([SMALL, "--port", 0, "--tokenizer", tmp_path], "tokenizer.json"),
        ([tmp_path, "--port", 0], "config.json"),
    ]:
        done = subprocess.run(
            [*COMMAND, "serve", *map(str, arguments)],
            capture_output=True,
            text=True,
            env=ENVIRONMENT,
        )
        assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1
