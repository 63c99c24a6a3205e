"""Starts a server with a tight pool, and keeps many clients at it: mixed lengths, disconnects and bad requests.

    python benchmarks/soak.py tests/data/v41/checkpoint --seconds 600

Other flags go to `minidsv4 serve`. Exits with 1 unless every status is the expected one, every finished answer
equals that of a lone run without speculation or prefix cache, all pages come back, and memory stays flat.
"""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import httpx

EXACT = ["--dtype", "float32", "--kv-cache-dtype", "float32"]
PLAIN = ["--speculative", "off", "--no-enable-prefix-caching"]
MEMORY = {
    "front end": "process_resident_memory_bytes",
    "engine": "minidsv4_engine_process_resident_memory_bytes",
}
MOST_GROWTH = 0.1  # of the peak memory, from the run's second quarter to its last
BAD = [
    b"{",
    b"[" * 10_000,
    b'{"prompt": [-1]}',
    b'{"prompt": [1], "n": 100000}',
    b'{"prompt": [1], "top_p": NaN}',
]
BAD += [b'{"prompt": "\\ud800"}', b'{"prompt": [1], "max_tokens": 100000000}']
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "array", "items": {"type": "integer"}}},
}


class Case(NamedTuple):
    path: str
    body: dict[str, Any]


def make_cases(rng: random.Random, count: int, text: bool, grammars: bool) -> list[Case]:
    """Greedy requests, many with a shared prefix. Token ids stay below 500, which any vocabulary has."""
    stems, cases = [rng.choices(range(20, 500), k=400) for _ in range(4)], []
    for _ in range(count):
        prompt = rng.choice(stems)[: rng.choice([0, 20, 90, 400])] + rng.choices(
            range(20, 500), k=rng.randint(1, 60)
        )
        body = {
            "temperature": 0,
            "return_token_ids": True,
            "max_tokens": rng.choice([1, 8, 8, 30, 30, 100, 300]),
        }
        extras: list[dict[str, Any]] = [{}, {"ignore_eos": True}, {"frequency_penalty": 0.5}]
        body |= rng.choice(
            extras
            + [{"stop": ["e", "\n"]}] * text
            + [{"response_format": SCHEMA}] * (text and grammars)
        )
        if text and rng.random() < 0.2:
            messages = [{"role": "user", "content": " ".join(map(str, prompt[-30:]))}]
            cases.append(Case("/v1/chat/completions", body | {"messages": messages}))
        else:
            scored = {"echo": True, "logprobs": 2} if rng.random() < 0.1 else {}
            cases.append(Case("/v1/completions", body | scored | {"prompt": prompt}))
    return cases


@contextlib.asynccontextmanager
async def serving(flags: list[str]) -> AsyncIterator[httpx.AsyncClient]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [sys.executable, "-m", "minidsv4", "serve", *flags, "--port", str(port)]
    ) as server:
        try:
            limits = httpx.Limits(max_connections=None)
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", timeout=600, limits=limits
            ) as http:
                while server.poll() is None:
                    with contextlib.suppress(httpx.TransportError):
                        await http.get("/health")
                        break
                    await asyncio.sleep(0.2)
                else:
                    sys.exit("the server did not start")
                yield http
        finally:
            server.terminate()


async def tokens_of(http: httpx.AsyncClient, case: Case, stream: bool) -> list[int]:
    async with http.stream("POST", case.path, json=case.body | {"stream": stream}) as response:
        response.raise_for_status()
        lines = [line.removeprefix("data: ") async for line in response.aiter_lines()]
    chunks = [json.loads(line) for line in lines if line.startswith("{")]
    if not chunks[-1].get("choices", [{}])[0].get("finish_reason"):
        raise httpx.ReadError(f"the answer broke off: {chunks[-1]}")
    return [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])]


async def one_request(
    http: httpx.AsyncClient, rng: random.Random, case: Case, lone: list[int] | None
) -> str:
    """What became of it. Failures are in capitals."""
    luck = rng.random()
    try:
        if luck < 0.1:
            (await http.post("/v1/completions", content=rng.choice(BAD))).raise_for_status()
            return "BAD REQUEST SERVED"
        async with asyncio.timeout(rng.expovariate(0.5) if luck < 0.3 else None):
            tokens = await tokens_of(http, case, stream=rng.random() < 0.5)
        return "finished" if lone in (None, tokens) else "DIFFERENT ANSWER"
    except TimeoutError:
        return "disconnected"
    except httpx.TransportError as error:
        return f"BROKEN: {error!r}"
    except httpx.HTTPStatusError as error:
        if (status := error.response.status_code) == 429:
            await asyncio.sleep(float(error.response.headers["Retry-After"]))
            return "queue full"
        return "bad request refused" if status == 400 and luck < 0.1 else f"STATUS {status}"


async def metrics(http: httpx.AsyncClient) -> dict[str, float]:
    lines = (await http.get("/metrics")).text.splitlines()
    return {
        name: float(value)
        for name, value in (line.split() for line in lines if not line.startswith("#"))
    }


async def soak(args: argparse.Namespace, flags: list[str]) -> bool:
    flags = [args.model, *(EXACT if args.compare else []), "--kv-cache-tokens", "1024", *flags]
    cases = make_cases(random.Random(args.seed), args.cases, args.text, args.grammars)
    lone: list[list[int] | None] = [None] * len(cases)
    if args.compare:
        async with serving(flags + PLAIN) as http:
            lone = [await tokens_of(http, case, stream=False) for case in cases]
    flags += (
        ["--num-speculative-tokens", args.num_speculative_tokens]
        if args.num_speculative_tokens
        else []
    )
    async with serving([*flags, "--max-open-requests", str(max(args.clients * 7 // 8, 1))]) as http:
        outcomes, samples, end = Counter[str](), [], time.monotonic() + args.seconds

        async def client(rng: random.Random) -> None:
            while time.monotonic() < end:
                index = rng.randrange(len(cases))
                outcome = await one_request(http, rng, cases[index], lone[index])
                outcomes[outcome] += 1

        clients = asyncio.gather(
            *(client(random.Random(f"{args.seed} {i}")) for i in range(args.clients))
        )
        for _ in range(40):
            await asyncio.sleep(args.seconds / 40)
            samples.append(await metrics(http))
        await clients
        for _ in range(100):  # the last aborts are still on their way
            if not (last := await metrics(http))["minidsv4_kv_pages_in_use"]:
                break
            await asyncio.sleep(0.1)

    print(dict(outcomes))
    for name in (
        "generation_tokens",
        "cached_tokens",
        "preemptions",
        "spec_drafts",
        "spec_accepted_tokens",
    ):
        print(f"{name}: {last[f'minidsv4_{name}_total']:.0f}")
    print(f"pages in use at the end: {last['minidsv4_kv_pages_in_use']:.0f}")
    good = (
        outcomes["finished"] > 0
        and all(map(str.islower, outcomes))
        and not last["minidsv4_kv_pages_in_use"]
    )
    for name, metric in MEMORY.items():
        early, late = (
            max(sample[metric] for sample in part) / 2**20
            for part in (samples[10:20], samples[30:])
        )
        print(f"{name}: peak of {early:.0f} MiB in the second quarter, {late:.0f} MiB in the last")
        good &= late <= early * (1 + MOST_GROWTH)
    print("passed" if good else "FAILED")
    return good


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=100, help="how many different requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-speculative-tokens", help="for the loaded server only")
    for flag, text in [
        ("compare", "run in the model's own precision, where answers may differ, and compare none"),
        ("text", "send token ids only, for a model without a tokenizer"),
        ("grammars", "send no response formats"),
    ]:
        parser.add_argument(f"--no-{flag}", dest=flag, action="store_false", help=text)
    sys.exit(not asyncio.run(soak(*parser.parse_known_args())))
