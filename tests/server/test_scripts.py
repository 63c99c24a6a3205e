"""The scripts that drive a server."""

import re
import subprocess
import sys

from helpers import CHECKPOINT
from serving import ENVIRONMENT, ROOT, SMALL, serve

from minidsv4.bench.timing import remote


def run(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    return done.stdout + done.stderr


def test_a_short_soak():
    """Too short for memory to settle, so only the rest is judged."""
    output = run(
        "soak.py", SMALL, "--load-format", "dummy", "--seconds", 3, "--clients", 16, "--cases", 12
    )
    outcomes = re.search(r"\{.*'finished'.*\}", output)
    assert outcomes and outcomes[0].islower() and "pages in use at the end: 0" in output, output


def test_the_cost_of_bounded_replay_is_measured():
    with serve("--speculative", "off", model=CHECKPOINT) as server:
        output = run(
            "replay_cost.py",
            ROOT / "LICENSE",
            "--url",
            server.url,
            "--context",
            60,
            "--scored",
            4,
            "--samples",
            3,
        )
        assert (
            float(re.search(r"± (\S+)", output)[1]) > 0
            and server.metric("replay_skipped_rows_total") > 0
        )


def test_the_benchmark_client_gets_the_tokens_that_it_times(server):
    before = server.metric("generation_tokens_total")
    remote(server.url, vocab_size=500, repeats=1).decode(batch=2, length=20)
    assert server.metric("generation_tokens_total") - before == 2 * (8 + 8 + 72)
