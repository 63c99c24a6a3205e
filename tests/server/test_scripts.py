"""The scripts that drive a server, judged by what they print."""

import ast
import asyncio
import importlib
import re
import statistics
import subprocess
import sys
from collections import Counter

import pytest
from helpers.checkpoints import CHECKPOINT
from serving import ENVIRONMENT, ROOT, SMALL, TOKENIZER, serve

from minidsv4 import LLM, SamplingParams
from minidsv4.bench.timing import remote_timer


def run_script(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)


def numbers(pattern, line):
    """The numbers that stand in `line` where `pattern` has a `#`."""
    match = re.fullmatch(re.escape(pattern).replace(r"\#", r"([-+]?[\d.]+)"), line)
    assert match, line
    return [float(number) for number in match.groups()]


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_a_short_soak():
    sizes = ["--seconds", 3, "--clients", 16, "--cases", 6, "--num-speculative-tokens", 2]
    done = run_script("soak.py", SMALL, "--load-format", "dummy", *sizes)
    assert done.stdout, done.stderr
    outcome_line, *counter_lines, front_end_line, engine_line, verdict = done.stdout.splitlines()

    outcomes = ast.literal_eval(outcome_line)
    assert {"finished", "bad request refused"} <= outcomes.keys()
    assert outcomes.keys() <= {"finished", "bad request refused", "disconnected", "queue full"}
    counters = {name: int(value) for name, value in (line.split(": ") for line in counter_lines)}
    assert counters["generation_tokens"] >= outcomes["finished"]
    assert counters["spec_drafts"] > 0
    assert counters["spec_accepted_tokens"] <= 2 * counters["spec_drafts"]
    assert counters["pages in use at the end"] == 0

    # The run is too short for memory to settle, so it may fail, but only for that reason.
    growths = []
    for name, line in [("front end", front_end_line), ("engine", engine_line)]:
        pattern = f"{name}: peak of # MiB in the second quarter, # MiB in the last"
        early, late = numbers(pattern, line)
        assert early > 10
        growths.append((late + 0.5) / (early - 0.5))  # The figures are rounded.
    assert (verdict, done.returncode) in [("passed", 0), ("FAILED", 1)]
    assert verdict == "passed" or max(growths) > 1.1


@pytest.mark.parametrize(
    ("outcomes", "pages_in_use", "last_mib", "verdict"),
    [
        ({"finished": 5, "queue full": 1}, 0, 109, "passed"),
        ({"finished": 5, "DIFFERENT ANSWER": 1}, 0, 100, "FAILED"),
        ({"disconnected": 5}, 0, 100, "FAILED"),
        ({"finished": 5}, 1, 100, "FAILED"),
        ({"finished": 5}, 0, 111, "FAILED"),
    ],
)
def test_the_soaks_verdict(import_script, capsys, outcomes, pages_in_use, last_mib, verdict):
    soak = import_script("soak")
    mib = [50] * 10 + [100] * 29 + [last_mib]
    samples = [dict.fromkeys(soak.MEMORY_METRICS.values(), size << 20) for size in mib]
    final_metrics = Counter(minidsv4_kv_pages_in_use=pages_in_use)
    passed = soak.report(soak.SoakResult(Counter(outcomes), samples, final_metrics))
    assert passed == (verdict == "passed")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"engine: peak of 100 MiB in the second quarter, {last_mib} MiB in the last",
        verdict,
    ]


def test_the_load_script_counts_tokens_drafts_and_pages(
    import_script, capsys, monkeypatch, tmp_path
):
    serve_load = import_script("serve_load")
    path = tmp_path / "questions.jsonl"
    path.write_text('{"question": "How many?"}\n{"turns": ["Why?", "And?"]}\n' * 4)
    questions = serve_load.read_questions(path)
    assert questions == ["How many?", "Why?"] * 4

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = [str(SMALL), "--load-format=dummy", "--device=cpu", "--num-speculative-tokens=2"]
    load = serve_load.Load(num_questions=6, concurrency=3, output_len=10)
    assert asyncio.run(serve_load.measure(questions, flags, load, load))
    first_token, throughput, pages = capsys.readouterr().out.splitlines()
    assert numbers("start to first token: # s", first_token)[0] > 0
    _, drafts = numbers("6 questions, 60 tokens in # s; # drafts", throughput)
    # Nine tokens of each answer follow its prefill, and a step yields from one to three.
    assert 6 * 3 <= drafts <= 6 * 9
    assert pages == "pages in use at the end: 0"


def test_the_cost_of_bounded_replay_is_the_librarys():
    context, scored, num_samples = 60, 4, 3
    sizes = ["--context", context, "--scored", scored, "--samples", num_samples]
    with serve("--speculative", "off", "--kv-cache-dtype", "float32", model=CHECKPOINT) as server:
        done = run_script("replay_cost.py", ROOT / "LICENSE", "--url", server.url, *sizes)
        assert server.metric("replay_skipped_rows_total") > 0
    assert done.returncode == 0, done.stderr
    loss_line, cost_line = done.stdout.splitlines()

    tokens = TOKENIZER.encode((ROOT / "LICENSE").read_text()).ids
    size = context + scored
    prompts = [tokens[index * size : (index + 1) * size] for index in range(num_samples)]
    params = SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs_from=context)

    def losses(replay):
        options = {"device": "cpu", "kv_cache_dtype": "float32", "speculative": "off"}
        answers = LLM(CHECKPOINT, decoder_replay=replay, **options).generate(prompts, params)
        return [
            -statistics.fmean(entry.logprob for entry in answer.prompt_logprobs)
            for answer in answers
        ]

    without_replay = losses("off")
    costs = [bounded - off for bounded, off in zip(losses("bounded"), without_replay, strict=True)]
    standard_error = statistics.stdev(costs) / num_samples**0.5
    assert standard_error > 1e-3
    # The script prints four decimals.
    printed_loss = numbers("3 samples; nats per token with replay off #", loss_line)
    assert printed_loss == pytest.approx([statistics.fmean(without_replay)], abs=2e-4)
    printed_cost = numbers("replay adds # ± # (standard error)", cost_line)
    assert printed_cost == pytest.approx([statistics.fmean(costs), standard_error], abs=2e-4)


def test_the_benchmark_client_gets_the_tokens_that_it_times(server):
    before = server.metric("generation_tokens_total")
    remote_timer(server.url, vocab_size=500, repeats=1).decode(batch_size=2, length=20)
    assert server.metric("generation_tokens_total") - before == 2 * (8 + 8 + 72)
