"""The serving benchmark: its trace, its figures, and its runs against servers real and faulty."""

import contextlib
import http.server
import itertools
import json
import sys
import threading

import pytest
from serving import SMALL

from minidsv4.bench.client import Reply
from minidsv4.bench.serving.load import Outcome, summarize
from minidsv4.bench.serving.trace import MAX_TURNS, SALT_TOKENS, Turn, fit_lengths, make_trace
from minidsv4.cli import main

SHORT_SWEEP = ["--cases", "serving", "--max-context", "256"]


def serving_figures(path):
    measurements = json.loads(path.read_text())["measurements"]
    return [point["figures"] for point in measurements if point["case"] == "serving"]


@pytest.mark.parametrize("context", [256, 1000, 4096, 32768])
def test_a_trace_has_its_load_and_fits_its_context(context):
    trace = make_trace(load=2, duration=40, lengths=fit_lengths(context), vocab_size=50, seed=1)
    turns = [turn for conversation in trace.conversations for turn in conversation.turns]
    assert len(turns) == 80
    assert all(0 <= turn.due_seconds <= 40 for turn in turns)
    assert max(len(conversation.turns) for conversation in trace.conversations) == MAX_TURNS
    for conversation in trace.conversations:
        assert conversation.token_ids[: context // 2] in trace.shared_histories
        assert len(conversation.token_ids) <= context
        for earlier, later in itertools.pairwise(conversation.turns):
            assert earlier.due_seconds <= later.due_seconds
            assert earlier.prompt_length + earlier.output_length < later.prompt_length
            assert later.seen_length == earlier.prompt_length


def test_a_seed_fixes_all_of_a_trace_but_its_first_tokens():
    first, again, other = (make_trace(3, 4, fit_lengths(512), 1000, seed) for seed in (1, 1, 2))
    for left, right in zip(first.conversations, again.conversations, strict=True):
        assert left.turns == right.turns
        assert left.token_ids[SALT_TOKENS:] == right.token_ids[SALT_TOKENS:]
        assert left.token_ids[:SALT_TOKENS] != right.token_ids[:SALT_TOKENS]
    assert first.conversations[0].turns != other.conversations[0].turns


def test_the_figures_of_a_worked_example():
    replies = [
        (Turn(0, 100, 3, seen_length=50), Reply(10, [11, 12, 14], cached_tokens=40)),
        (Turn(0, 300, 2, seen_length=250), Reply(10, [13, 19], cached_tokens=None)),
    ]
    summary = summarize(load=1, outcome=Outcome(seconds=10, replies=replies, failures=["lost"]))
    assert (summary.completed, summary.failed) == (2, 1)
    assert (summary.requests_per_second, summary.output_tokens_per_second) == (0.2, 0.5)
    assert (summary.hit_rate, summary.possible_hit_rate) == (0.1, 0.75)
    assert (summary.first_token_median, summary.first_token_p99) == pytest.approx((2, 2.98))
    assert (summary.gap_median, summary.gap_p99) == pytest.approx((2, 5.92))


def test_a_sweep_on_a_server_of_its_own_without_a_tokenizer(tmp_path, monkeypatch):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text((SMALL / "config.json").read_text())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MINIDSV4_API_KEY", "meant for another server")
    path = tmp_path / "results.json"
    flags = ["--loads", "10", "10", "--duration", "0.4", "--output", str(path)]
    main(["bench", str(model), *SHORT_SWEEP, *flags])
    first, second = serving_figures(path)
    for figures in (first, second):
        assert (figures["completed"], figures["failed"]) == (4, 0)
        # The second load has the first one's seed, and would exceed this if it found its pages.
        assert 0.5 < figures["hit_rate"] <= figures["possible_hit_rate"]
        assert 0 < figures["first_token_median"] <= figures["first_token_p99"]
    assert first["hit_rate"] == second["hit_rate"]


@contextlib.contextmanager
def faulty_server(faults):
    """Its first turns fail, one in each of these ways. It reports no cached tokens."""
    remaining = list(faults)

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(200, '{"data": [{"id": "mock"}]}')

        def do_POST(self):
            length = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
            fault = remaining.pop() if remaining and length > 1 else None
            tokens = [{"choices": [{"text": "a"}]}] * length
            chunks = {
                None: [*tokens, {"choices": [], "usage": {"completion_tokens": length}}],
                "short": [tokens[0], {"choices": [], "usage": {"completion_tokens": 1}}],
                "cut": tokens,
                "error": [tokens[0], {"error": {"message": "the engine died"}}],
            }
            if fault == "refused":
                self.reply(429, "too many")
            elif fault != "dropped":
                events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks[fault])
                self.reply(200, f": a comment\n\n{events}data: [DONE]\n\n")

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_every_failed_request_is_reported_with_its_cause(tmp_path, capsys):
    path = tmp_path / "results.json"
    flags = ["--loads", "50", "70", "--duration", "0.1", "--output", str(path)]
    with (
        faulty_server(["refused", "dropped", "short", "cut", "error"]) as url,
        pytest.raises(SystemExit, match=r"failed: serving at 50 requests/s$"),
    ):
        main(["bench", "--url", url, *SHORT_SWEEP, *flags])
    failed, healthy = serving_figures(path)
    assert (failed["completed"], failed["failed"], failed["gap_median"]) == (0, 5, None)
    assert (healthy["completed"], healthy["failed"], healthy["hit_rate"]) == (7, 0, None)
    printed = capsys.readouterr().out
    for cause in ["429: 'too many'", "closed connection", "another length", "usage", "engine died"]:
        assert cause in printed


def test_the_plot_names_its_lines_and_the_failures(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    path = tmp_path / "plot.svg"
    flags = ["--loads", "20", "40", "--duration", "0.1", "--plot", str(path)]
    with (
        matplotlib.rc_context({"svg.fonttype": "none"}),
        faulty_server(["refused"]) as url,
        pytest.raises(SystemExit, match="these cases failed"),
    ):
        main(["bench", "--url", url, *SHORT_SWEEP, *flags])
    for text in ["mock", "99th percentile", "time between tokens, ms", "1 failed"]:
        assert f">{text}<" in path.read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cases", "serving", "--plot", "plot.png"], "needs matplotlib"),
        (["--plot", "plot.png"], "add --cases serving"),
        (["--max-context", "100"], "at least 256"),
        (["--duration", "1e9"], "100,000 at one load"),
        (["--cases", "serving", "--url", "no address"], "cannot benchmark no address"),
    ],
)
def test_bad_flags_are_refused_before_a_server_starts(flags, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match=cause):
        main(["bench", *flags])
