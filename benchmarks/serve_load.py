"""Serves the benchmark model on a GPU, with DSpark and graphs on, and sends it real questions.

    python benchmarks/serve_load.py questions.jsonl

Each line has a "question", as GSM8K's do, or a list of "turns". The script prints the time from
start to the first token, the throughput of 200 questions at 32 at a time, and how long the GPU
idles at 64. It fails on an error, a missing token or a leaked page.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from local_server import (
    PAGES_IN_USE,
    GenerationRequest,
    generate,
    read_idle_metrics,
    read_metrics,
    running_server,
)

from minidsv4.bench.geometry import write_config

BENCHMARKS = Path(__file__).parent.resolve()


@dataclass(frozen=True, kw_only=True)
class Load:
    num_questions: int
    concurrency: int
    output_len: int


FIRST_TOKEN_LOAD = Load(num_questions=1, concurrency=1, output_len=1)
THROUGHPUT_LOAD = Load(num_questions=200, concurrency=32, output_len=64)
# idle_probe/ profiles the engine once 64 requests are decoding.
IDLE_PROBE_LOAD = Load(num_questions=64, concurrency=64, output_len=80)


async def send_load(client: httpx.AsyncClient, questions: list[str], load: Load) -> int:
    """Stream answers to the first questions, and return the number of generated tokens."""
    semaphore = asyncio.Semaphore(load.concurrency)

    async def count_tokens(question: str) -> int:
        body = {
            "prompt": question,
            "max_tokens": load.output_len,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        async with semaphore:
            tokens = await generate(client, GenerationRequest("/v1/completions", body), stream=True)
        return len(tokens)

    return sum(await asyncio.gather(*map(count_tokens, questions[: load.num_questions])))


async def measure(
    questions: list[str], flags: list[str], throughput_load: Load, idle_probe_load: Load
) -> bool:
    """Start a server with `flags`, and print the figures. True if nothing was lost or leaked."""
    launch_time = time.monotonic()
    async with running_server(flags) as client:
        await send_load(client, questions, FIRST_TOKEN_LOAD)
        print(f"start to first token: {time.monotonic() - launch_time:.1f} s")

        start_time = time.monotonic()
        num_tokens = await send_load(client, questions, throughput_load)
        seconds = time.monotonic() - start_time
        num_drafts = (await read_metrics(client))["minidsv4_spec_drafts_total"]
        num_questions = throughput_load.num_questions
        print(
            f"{num_questions} questions, {num_tokens} tokens in {seconds:.1f} s; "
            f"{num_drafts:.0f} drafts"
        )

        await send_load(client, questions[num_questions:], idle_probe_load)
        pages_in_use = (await read_idle_metrics(client))[PAGES_IN_USE]
        print(f"pages in use at the end: {pages_in_use:.0f}")
    return num_tokens == num_questions * throughput_load.output_len and pages_in_use == 0


def read_questions(path: Path) -> list[str]:
    records = map(json.loads, path.read_text().splitlines())
    return [record.get("question") or record["turns"][0] for record in records]


def main() -> None:
    questions = read_questions(Path(sys.argv[1]))
    # The engine's process then imports idle_probe/sitecustomize.py as it starts.
    module_path = [str(BENCHMARKS / "idle_probe"), str(BENCHMARKS), os.getenv("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(module_path)
    tokenizer = BENCHMARKS.parent / "tests/data/v41/checkpoint"
    with tempfile.TemporaryDirectory() as folder:
        model = write_config("flash", Path(folder))
        flags = [model, "--load-format", "dummy", "--tokenizer", str(tokenizer)]
        passed = asyncio.run(measure(questions, flags, THROUGHPUT_LOAD, IDLE_PROBE_LOAD))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
