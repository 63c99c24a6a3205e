"""Serves the benchmark model over HTTP on a GPU, with DSpark and graphs on, and puts real questions to it.

    python benchmarks/serve_load.py questions.jsonl

Each line has a "question", as GSM8K's do, or a list of "turns". Prints the time from start to the first token, the
throughput of 200 questions at 32 at a time, and how long the GPU idles at 64. An error or a leaked page fails it.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from soak import Case, metrics, serving, tokens_of

from minidsv4.bench.geometry import write_config

HERE = Path(__file__).parent.resolve()


async def main(questions: list[str], flags: list[str]) -> bool:
    start = time.monotonic()
    async with serving(flags) as http:

        async def ask(prompts: list[str], at_once: int, length: int) -> int:
            gate, body = (
                asyncio.Semaphore(at_once),
                {"max_tokens": length, "ignore_eos": True, "return_token_ids": True},
            )

            async def one(prompt: str) -> int:
                async with gate:
                    return len(
                        await tokens_of(
                            http, Case("/v1/completions", body | {"prompt": prompt}), stream=True
                        )
                    )

            return sum(await asyncio.gather(*map(one, prompts)))

        await ask(questions[:1], 1, 1)
        print(f"start to first token: {time.monotonic() - start:.1f} s")
        start, tokens = time.monotonic(), await ask(questions[:200], 32, 64)
        seconds, after = time.monotonic() - start, await metrics(http)
        print(
            f"200 questions, {tokens} tokens in {seconds:.1f} s; {after['minidsv4_spec_drafts_total']:.0f} drafts"
        )
        await ask(questions[200:264], 64, 80)
        await asyncio.sleep(0.5)
        pages = (await metrics(http))["minidsv4_kv_pages_in_use"]
        print(f"pages in use at the end: {pages:.0f}")
        return tokens == 200 * 64 and not pages


if __name__ == "__main__":
    lines = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(HERE / "idle_probe"), str(HERE), os.getenv("PYTHONPATH", "")]
    )
    with tempfile.TemporaryDirectory() as folder:
        model = [write_config("flash", Path(folder)), "--load-format", "dummy"]
        tokenizer = ["--tokenizer", str(HERE.parent / "tests/data/v41/checkpoint")]
        sys.exit(
            not asyncio.run(
                main(
                    [line.get("question") or line["turns"][0] for line in lines], model + tokenizer
                )
            )
        )
