"""What an operator sees: loading, the access log, progress, and the metrics."""

import json
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import ENDLESS, Server, launch, until

from minidsv4 import progress
from minidsv4.server.metrics import VLLM_NAMES

KEY = {"Authorization": "Bearer k3y"}
NAME = 'a "quoted" name'
FLAGS = [
    *("--api-key", "k3y", "--served-model-name", NAME, "alias", "--speculative", "off"),
    *("--allowed-origins", '["http://page.test"]', "--trust-remote-code"),
    *("--override-generation-config", '{"top_k": 1}'),
    *("--receive-timeout", 0.5, "--max-num-batched-tokens", 16),
]


@pytest.fixture(scope="module")
def start():
    """A server, and the answers that it gave while its engine was kept from loading."""
    with launch(*FLAGS) as (process, log), ThreadPoolExecutor(1) as pool:
        url = until(lambda: re.search(r"(http://\S+)/health", log.read_text()))[1]
        (engine,) = psutil.Process(process.pid).children()
        engine.suspend()
        body = json.dumps({"prompt": "early", "max_tokens": 1}) + " " * (8 << 20)
        early = pool.submit(
            httpx.post, f"{url}/v1/completions", content=body, headers=KEY, timeout=120
        )
        health = httpx.get(f"{url}/health")
        time.sleep(1)  # longer than --receive-timeout
        engine.resume()
        server = Server(process, log)
        server.http.headers.update(KEY)
        with server.http:
            yield SimpleNamespace(server=server, health=health, early=early)
        assert "Traceback" not in log.read_text()


@pytest.fixture
def monitored(start):
    start.early.exception()  # It must not run during a test.
    return start.server


def test_while_loading_health_is_503_and_a_request_waits(start):
    assert (start.health.status_code, start.health.headers["Retry-After"]) == (503, "5")
    assert start.early.result().json()["usage"]["completion_tokens"] == 1
    assert start.server.http.get("/health").status_code == 200


def test_a_request_id_is_returned_and_logged_and_nothing_private_is(monitored):
    def logged(request_id):
        return until(lambda: re.search(f".* id={request_id}.*", monitored.log.read_text()))[0]

    body = {"prompt": "confidential", "max_tokens": 2, "stream": True}
    response = monitored.http.post(
        "/v1/completions?q=confidential", json=body, headers={"X-Request-Id": "mine-%s"}
    )
    assert response.headers["X-Request-Id"] == "mine-%s"
    assert re.search(r"127.0.0.1 POST /v1/completions 200 [\d.]+ s id=mine-%s$", logged("mine-%s"))

    headers = {"X-Request-Id": "two words", "Authorization": ""}
    response = monitored.http.get("/k3y/a%0Aforged%1B", headers=headers)
    assert " GET /***/a%0Aforged%1B 401 " in logged(response.headers["X-Request-Id"])

    request = monitored.http.stream(
        "POST", "/v1/completions", json=ENDLESS | {"stream": True}, headers={"X-Request-Id": "left"}
    )
    with request as response:
        assert response.status_code == 200
    assert logged("left").endswith("(cut short)")
    assert not re.search("confidential|k3y|two words|GET /health", monitored.log.read_text())


def test_every_name_is_served(monitored):
    cards = monitored.http.get("/v1/models").json()["data"]
    assert (
        [card["id"] for card in cards]
        == [NAME, "alias"]
        == monitored.http.get("/").json()["models"]
    )
    assert monitored.http.get("/v1/models/alias").json() == cards[1]
    assert monitored.complete(model="alias", prompt="a", max_tokens=1)["model"] == NAME
    assert "/openapi.json" in monitored.http.get("/docs").text


def test_only_an_allowed_origin_passes_the_preflight(monitored):
    for origin, status in [("http://page.test", 200), ("http://other.test", 400)]:
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert (
            httpx.options(f"{monitored.url}/v1/completions", headers=headers).status_code == status
        )


def test_a_sampling_default_applies_unless_the_request_has_the_field(monitored):
    def text(**fields):
        return monitored.complete(prompt="a", seed=1, max_tokens=8, **fields)["choices"][0]["text"]

    assert text(temperature=0) == text(temperature=5) != text(temperature=5, top_k=0)
    assert monitored.log.read_text().count('"top_k": 1') == 1


def test_vllms_metrics_count_what_the_responses_say(monitored):
    def scrape():
        families = text_string_to_metric_families(monitored.http.get("/metrics").text)
        return {
            sample.name.removeprefix("vllm:")
            + sample.labels.get("finished_reason", ""): sample.value
            for family in families
            for sample in family.samples
            if sample.labels.get("model_name") == NAME
        }

    before = scrape()
    body = dict(prompt=list(range(20, 120)), max_tokens=5, ignore_eos=True)
    usages = [monitored.complete(**body)["usage"] for _ in range(2)]
    after = scrape()
    grown = {name: after[name] - before[name] for name in before}
    assert grown["prompt_tokens_total"] == grown["prefix_cache_queries_total"] == 200
    assert (
        grown["prefix_cache_hits_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    )
    assert grown["generation_tokens_total"] == grown["request_generation_tokens_sum"] == 10
    assert grown["request_success_totallength"] == grown["request_queue_time_seconds_count"] == 2
    assert grown["inter_token_latency_seconds_count"] == 8
    phases = [
        grown[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode")
    ]
    assert sum(phases) == pytest.approx(grown["e2e_request_latency_seconds_sum"])
    assert phases[2] == pytest.approx(grown["inter_token_latency_seconds_sum"])
    for names in VLLM_NAMES.values():
        assert all(any(key.startswith(name) for key in after) for name in names)

    with monitored.streaming(**ENDLESS):
        assert 0 < scrape()["kv_cache_usage_perc"] < 1
    until(lambda: scrape()["kv_cache_usage_perc"] == 0)


def test_the_log_shows_how_far_a_long_prefill_is(monitored):
    def prefill_and_read_log():
        salt = str(time.monotonic())  # so that there is no hit
        monitored.complete(prompt=[30] * 1000, max_tokens=1, cache_salt=salt)
        return re.search(r"prefilled ([\d,]+) of 1,000 tokens", monitored.log.read_text())

    assert int(until(prefill_and_read_log)[1].replace(",", "")) < 1000


def test_without_a_terminal_progress_is_lines_of_the_log(caplog, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "minidsv4.progress"):
        assert list(progress.ProgressBar("ab", desc="Working", mininterval=0)) == ["a", "b"]
    assert any(re.fullmatch(r"Working: +50% 1/2 \[.*\]", message) for message in caplog.messages)
    assert "\r" not in capsys.readouterr().err
