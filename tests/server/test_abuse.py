"""One client cannot hurt the others. The short soak adds the large bodies, a flood and a pause."""

import ast
import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from serving import ENVIRONMENT, HELLO, ROOT, SMALL, serve, until

from benchmarks import abuses
from minidsv4 import RequestError, SamplingParams
from minidsv4.engine.outputs import Limits, Logprobs, Output
from minidsv4.server.handlers import base
from minidsv4.server.worker import Worker

# This is short enough for a prompt, and takes several times the server's limit to compile.
COSTLY = {"type": "object", "patternProperties": {f"^{index}_": {} for index in range(220)}}
PARAMETERS = {"type": "object", "properties": {"text": COSTLY}, "required": ["text"]}
FUNCTION = {"name": "f", "parameters": PARAMETERS}
COSTLY_GRAMMAR = f"start: %json {json.dumps(COSTLY)}"
FORMAT = {"type": "json_schema", "name": "costly", "schema": COSTLY}


@pytest.fixture(scope="module")
def guarded():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    flags = ["--api-key", "first-key", "second-key", "--receive-timeout", 1]
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        server = stack.enter_context(serve(*flags, "--grammar-timeout", 0.05))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        server.http.headers["x-api-key"] = "second-key"
        yield server
        assert "Traceback" not in server.log.read_text()


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.port)), timeout=60)


def head(num_bytes):
    return (
        "POST /v1/completions HTTP/1.1\r\nHost: x\r\nx-api-key: first-key\r\n"
        f"Content-Length: {num_bytes}\r\n\r\n"
    ).encode()


def grammar_workers(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return [worker for fork_server in engine.children() for worker in fork_server.children()]


def test_each_key_works_and_none_reaches_the_log_or_a_workers_arguments(guarded):
    for key, status in [("first-key", 200), ("second-key", 200), ("first-key second-key", 401)]:
        assert guarded.http.get("/v1/models", headers={"x-api-key": key}).status_code == status
    children = psutil.Process(guarded.process.pid).children(recursive=True)
    shown = guarded.log.read_text() + str([child.cmdline() for child in children])
    assert "first-key" not in shown and "second-key" not in shown


def test_the_engine_comes_before_grammar_workers_and_does_not_spin_for_long(guarded):
    guarded.http.post(abuses.COMPLETIONS, content=abuses.with_schema({"const": "a"}))
    (engine,) = psutil.Process(guarded.process.pid).children()
    (fork_server,) = engine.children()
    assert fork_server.nice() == min(engine.nice() + 5, 19)
    assert os.getsid(fork_server.pid) == os.getsid(engine.pid)  # or its niceness would not count
    assert os.getpgid(fork_server.pid) != os.getpgid(engine.pid)  # or it would get Ctrl-C
    assert engine.environ()["GOMP_SPINCOUNT"] == ENVIRONMENT.get("GOMP_SPINCOUNT", "10000")


def test_the_descriptor_limit_is_raised(guarded):
    soft, hard = resource.prlimit(guarded.process.pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 256


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            {
                "messages": HELLO,
                "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
            },
        ),
        (
            "/v1/chat/completions",
            {
                "messages": HELLO,
                "tools": [{"type": "function", "function": FUNCTION}],
                "tool_choice": "required",
            },
        ),
        ("/v1/responses", {"input": "a", "text": {"format": FORMAT}, "stream": True}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "output_config": {"format": FORMAT}}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"grammar": COSTLY_GRAMMAR}}),
    ],
    ids=["strict tool", "forced call", "responses", "messages", "structured outputs"],
)
def test_a_costly_grammar_is_refused_however_it_arrives(guarded, path, body):
    response = guarded.http.post(path, json=body)
    assert response.status_code == 400 and "exceeds the limit of 0.05 s" in response.text


def test_slow_grammars_hold_up_no_other_and_end_with_their_clients(server):
    with contextlib.ExitStack() as stack:
        for index in range(6):
            body = abuses.with_schema(abuses.pattern_properties(3000, prefix=f"k{index}x"))
            stack.enter_context(connect(server)).sendall(head(len(body)) + body)
        until(lambda: server.metric("requests_waiting") == 6)
        response = server.http.post("/v1/completions", content=abuses.with_schema({"const": 7}))
        assert response.json()["choices"][0]["text"] == "7"
        assert server.metric("requests_waiting") == 6

    cpu_seconds = [0]

    def all_have_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            workers = grammar_workers(server)
            cpu_seconds.extend(worker.cpu_times().user for worker in workers)
            return not workers and server.metric("requests_waiting") == 0

    until(all_have_ended)
    assert max(cpu_seconds) < 4  # so they were cancelled, and did not run into their limit of 5


def test_grammars_are_served_after_their_processes_were_killed(guarded):
    body = abuses.with_schema({"const": 7})
    guarded.http.post("/v1/completions", content=body).raise_for_status()
    (engine,) = psutil.Process(guarded.process.pid).children()
    (fork_server,) = engine.children()
    fork_server.kill()
    until(lambda: fork_server.status() == psutil.STATUS_ZOMBIE)
    assert guarded.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == "7"


def test_a_stalled_or_trickling_request_is_dropped_and_an_idle_connection_is_kept(guarded):
    with contextlib.ExitStack() as stack:
        idle = stack.enter_context(connect(guarded))
        idle.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"200 OK" in idle.recv(4096)
        stalled = [stack.enter_context(connect(guarded)) for _ in abuses.STALLED_REQUESTS]
        for connection, data in zip(stalled, abuses.STALLED_REQUESTS, strict=True):
            connection.sendall(data)

        trickling = stack.enter_context(connect(guarded))
        trickling.sendall(head(1000))
        with pytest.raises(ConnectionError):
            for _ in range(999):
                trickling.sendall(b" ")
                time.sleep(0.05)
        for connection in stalled:
            while connection.recv(4096):  # This raises a timeout unless the server closes.
                pass
        idle.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"200 OK" in idle.recv(4096)


def test_large_bodies_that_fill_their_lane_leave_room_for_small_ones(server):
    filler = bytes(30 << 20)
    large = b'{"prompt": "a", "max_tokens": 1}' + b" " * (20 << 20)
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(connect(server)).sendall(head(len(filler) + 1) + filler)
        until(lambda: server.http.post("/v1/completions", content=large).status_code == 429)
        assert server.complete(prompt="a", max_tokens=1)["choices"]
    until(lambda: server.http.post("/v1/completions", content=large).status_code == 200)


def test_logprobs_without_max_tokens_are_limited_as_they_grow(monkeypatch):
    monkeypatch.setattr(base, "MAX_LOGPROB_ENTRIES", 6)
    monkeypatch.setattr(base.GenerationHandler, "__abstractmethods__", frozenset())
    model = SimpleNamespace(limits=Limits(vocab_size=8, max_model_len=100))
    params = SamplingParams(max_tokens=None, logprobs=2)
    handler = base.GenerationHandler(model, [[1]], params, stream=False)
    handler.processors = [SimpleNamespace(process=lambda output: False)]
    output = Output(0, 0, tokens=[1, 1], logprobs=[Logprobs(0, [])] * 2)
    handler.process_output(0, output)
    with pytest.raises(RequestError, match="above the limit of 6"):
        handler.process_output(0, output)


def test_a_short_soak_with_abuse():
    sizes = "--seconds 6 --clients 2 --cases 6 --interval 2 --scale 0.3 --step-timeout 3"
    timeouts = "--receive-timeout 2 --grammar-timeout 0.25 --load-format dummy"
    script = ROOT / "benchmarks/soak_abuse.py"
    command = [sys.executable, script, SMALL, *sizes.split(), *timeouts.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.stdout and "Traceback" not in done.stderr, done.stderr
    outcome_line, _, _, leak_line, *_ = done.stdout.splitlines()
    others = {"ordinary", "grammar flood", "stalled connection", "pause"}
    catalogue = abuses.grammar_abuses() | abuses.body_abuses(scale=0)
    assert ast.literal_eval(outcome_line).keys() == catalogue.keys() | others
    assert leak_line == "left at the end: 0 pages, 0 workers"


@pytest.mark.parametrize(
    ("fault", "passed"),
    [
        ({}, True),
        ({"outcomes": Counter(["ordinary", "DIFFERENT ANSWER"])}, False),
        ({"waits": [1, 10.1]}, False),
        ({"pages_left": 1}, False),
        ({"workers_left": 1}, False),
        ({"memory_mib": {"engine": [50, 100, 100, 111]}}, False),
    ],
)
def test_the_soaks_verdict(monkeypatch, fault, passed):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from soak_abuse import Result, report

    sound = {
        "outcomes": Counter(["ordinary"]),
        "waits": [9.9],
        "memory_mib": {"engine": [50, 100, 100, 109]},
    }
    assert report(Result(**sound | fault)) == passed


@pytest.mark.parametrize(("world_size", "expected"), [(1, [3, 1, 4]), (2, [4, 4, 4])])
def test_a_lone_rank_leaves_cores_to_the_compilers(request, world_size, expected):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    engine = SimpleNamespace(tp=SimpleNamespace(world_size=world_size))
    worker = SimpleNamespace(engine=engine, _max_threads=4)
    threads = []
    for num_cores in (1, 9, 0):
        Worker.leave_cores_free(worker, num_cores)
        threads.append(torch.get_num_threads())
    assert threads == expected
