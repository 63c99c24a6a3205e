"""Several ranks against one, through HTTP."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from helpers.checkpoints import CHECKPOINT, IDS, V4, random_tokens, tiny_gpt_oss, tiny_llama
from helpers.jobs import Job
from helpers.oracles import assert_close, plain
from serving import COMMAND, ENDLESS, ENVIRONMENT, HELLO, SMALL, WEATHER, serve, until

MODELS = {"v41": lambda: CHECKPOINT, "v4": lambda: V4, "gpt-oss": tiny_gpt_oss, "llama": tiny_llama}
EXACT = [
    "--dtype",
    "float32",
    "--kv-cache-dtype",
    "float32",
    "--kv-cache-tokens",
    2048,
    "--max-num-seqs",
    4,
    "--max-num-batched-tokens",
    48,
]
ON_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}
PLACES = {
    "cpu": ([], {}),
    "one-gpu": (
        ["--distributed-backend", "gloo", "--enforce-eager"],
        {"CUDA_VISIBLE_DEVICES": "0"},
    ),
    "nccl": ([], ON_GPUS),
}


def assert_serves_like_one_rank(server, model):
    def ask(job):
        p = job.params
        body = dict(
            max_tokens=p.max_tokens,
            temperature=p.temperature,
            seed=p.seed,
            logprobs=0,
            ignore_eos=True,
        )
        return server.complete(prompt=job.prompt, **body)

    long = Job(IDS[:63] + random_tokens(77, 1), 8)
    jobs = [long, Job(IDS[70:75], 14, temperature=0.8, seed=2), Job(IDS[:43], 6), long]
    with ThreadPoolExecutor(3) as pool:
        answers = [*pool.map(ask, jobs[:3]), ask(long)]
    for job, answer in zip(jobs, answers, strict=True):
        expected = plain(job, model)
        assert_close(
            answer["choices"][0]["logprobs"]["token_logprobs"],
            [x.logprob for x in expected.logprobs],
        )
        if (model / "tokenizer.json").exists():
            assert answer["choices"][0]["logprobs"]["tokens"] == [
                server.post("/detokenize", tokens=[token])["prompt"] for token in expected.tokens
            ]
    assert answers[3]["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    assert server.metric("replay_skipped_rows_total") > 0


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "place", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("one-gpu", "nccl"))]
)
@pytest.mark.sample("v41", "gpt-oss")
def test_two_ranks_give_one_rank_s_answers(place, name):
    if place == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, (flags, environment) = MODELS[name](), PLACES[place]
    with serve("--tensor-parallel-size", 2, *EXACT, *flags, model=model, **environment) as server:
        assert_serves_like_one_rank(server, model)
        if name.startswith("v4"):
            assert server.metric("spec_drafts_total") > 0
            # Ranks that differed on the unseeded draw or on the grammar would not end together.
            schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
            answer = server.post(
                "/v1/chat/completions",
                messages=HELLO,
                response_format=schema,
                reasoning_effort="none",
                max_tokens=8,
            )
            assert answer["choices"][0]["message"]["content"].startswith("{")
            # Only rank 0 sees this grammar fail, and the ranks must still agree afterwards.
            late_failure = {"type": "string", "pattern": "^[bc]{3}" + "a?" * 20_000 + "$"}
            body = {
                "prompt": "a",
                "response_format": {"type": "json_schema", "schema": late_failure},
            }
            assert "masks exceed" in server.http.post("/v1/completions", json=body).text
            assert server.complete(prompt="a", max_tokens=4)["choices"]
        server.process.terminate()
        assert server.process.wait() == 0 and "Traceback" not in server.log.read_text()


def test_ranks_listen_on_loopback_and_a_dead_one_ends_them_all():
    with serve("--tensor-parallel-size", 2) as server, server.streaming(**ENDLESS) as lines:
        ranks = psutil.Process(server.process.pid).children(recursive=True)
        addresses = {
            own.laddr.ip
            for rank in ranks
            for own in rank.net_connections()
            if own.status == "LISTEN"
        }
        assert len(ranks) == 2 and addresses == {"127.0.0.1"}
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").send_signal(signal.SIGKILL)
        assert "rank 1 has died" in list(lines)[-2]
        assert server.process.wait() == 1 and not any(rank.is_running() for rank in ranks)


def test_a_rank_that_dies_during_start_up_ends_it():
    command = [
        *COMMAND,
        "serve",
        str(SMALL),
        "--load-format",
        "dummy",
        "--port",
        "0",
        "--tensor-parallel-size",
        "2",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        until(lambda: len(psutil.Process(process.pid).children()) == 2)
        first, second = sorted(psutil.Process(process.pid).children(), key=lambda rank: rank.pid)
        second.kill()
        assert (
            "has died" in process.stderr.read() and process.wait() == 1 and not first.is_running()
        )
