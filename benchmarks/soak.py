"""Soaks a server that has a tight KV pool in mixed lengths, disconnects and bad requests.

    python benchmarks/soak.py tests/data/v41/checkpoint --seconds 600

Other flags go to `minidsv4 serve`. The script exits with 1 unless every status is the expected one,
all pages come back, memory stays flat, and every finished answer equals its reference: the same
request run alone, without speculation or prefix cache. Answers are compared in float32, the only
precision in which they do not depend on the load.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import httpx
from local_server import (
    PAGES_IN_USE,
    GenerationRequest,
    generate,
    read_idle_metrics,
    read_metrics,
    running_server,
)

FLOAT32_FLAGS = ["--dtype", "float32", "--kv-cache-dtype", "float32"]
REFERENCE_FLAGS = ["--speculative", "off", "--no-enable-prefix-caching"]

TOKEN_IDS = range(20, 500)  # ordinary tokens in any vocabulary
RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "array", "items": {"type": "integer"}}},
}
BAD_BODIES = [
    b"{",
    b"[" * 10_000,
    b'{"prompt": [-1]}',
    b'{"prompt": [1], "n": 100000}',
    b'{"prompt": [1], "top_p": NaN}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [1], "max_tokens": 100000000}',
]
BAD_REQUEST_SHARE = 0.1
IMPATIENT_SHARE = 0.2  # These clients disconnect after two seconds on average.
# Any other outcome fails the run, and is printed in capitals.
EXPECTED_OUTCOMES = {"finished", "disconnected", "queue full", "bad request refused"}

PRINTED_COUNTERS = (
    "generation_tokens",
    "cached_tokens",
    "preemptions",
    "spec_drafts",
    "spec_accepted_tokens",
)
MEMORY_METRICS = {
    "front end": "process_resident_memory_bytes",
    "engine": "minidsv4_engine_process_resident_memory_bytes",
}
SAMPLES_PER_QUARTER = 10
MAX_MEMORY_GROWTH = 0.1  # of the peak, from the run's second quarter to its last


@dataclass
class Case:
    request: GenerationRequest
    reference_tokens: list[int] | None = None  # None if answers are not compared


@dataclass(frozen=True)
class SoakResult:
    outcomes: Counter[str]
    samples: list[dict[str, float]]  # the metrics, at even intervals
    final_metrics: dict[str, float]


def make_cases(rng: random.Random, count: int, text: bool, grammars: bool) -> list[Case]:
    """Greedy requests, many of which share a prefix."""
    prefixes = [rng.choices(TOKEN_IDS, k=400) for _ in range(4)]
    variants: list[dict[str, Any]] = [{}, {"ignore_eos": True}, {"frequency_penalty": 0.5}]
    if text:
        variants.append({"stop": ["e", "\n"]})
    if text and grammars:
        variants.append({"response_format": RESPONSE_FORMAT})

    cases = []
    for _ in range(count):
        prefix = rng.choice(prefixes)[: rng.choice([0, 20, 90, 400])]
        prompt = prefix + rng.choices(TOKEN_IDS, k=rng.randint(1, 60))
        body: dict[str, Any] = {
            "temperature": 0,
            "return_token_ids": True,
            "max_tokens": rng.choice([1, 8, 8, 30, 30, 100, 300]),
        }
        body |= rng.choice(variants)
        if text and rng.random() < 0.2:
            path = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": " ".join(map(str, prompt[-30:]))}]
        else:
            path = "/v1/completions"
            body["prompt"] = prompt
            if rng.random() < 0.1:
                body |= {"echo": True, "logprobs": 2}
        cases.append(Case(GenerationRequest(path, body)))
    return cases


async def send_one(client: httpx.AsyncClient, rng: random.Random, case: Case) -> str:
    """Send the case, or now and then a bad request, and return the outcome."""
    draw = rng.random()
    is_bad = draw < BAD_REQUEST_SHARE
    is_impatient = draw < BAD_REQUEST_SHARE + IMPATIENT_SHARE
    try:
        if is_bad:
            response = await client.post("/v1/completions", content=rng.choice(BAD_BODIES))
            response.raise_for_status()
            return "BAD REQUEST SERVED"
        async with asyncio.timeout(rng.expovariate(0.5) if is_impatient else None):
            tokens = await generate(client, case.request, stream=rng.random() < 0.5)
        return "finished" if case.reference_tokens in (None, tokens) else "DIFFERENT ANSWER"
    except TimeoutError:
        return "disconnected"
    except httpx.TransportError as error:
        return f"BROKEN: {error!r}"
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        if status == 429:
            await asyncio.sleep(float(error.response.headers["Retry-After"]))
            return "queue full"
        return "bad request refused" if is_bad and status == 400 else f"STATUS {status}"


async def run_clients(
    client: httpx.AsyncClient, cases: list[Case], args: argparse.Namespace
) -> SoakResult:
    outcomes = Counter[str]()
    deadline = time.monotonic() + args.seconds

    async def run_client(index: int) -> None:
        rng = random.Random(f"{args.seed} {index}")
        while time.monotonic() < deadline:
            outcome = await send_one(client, rng, rng.choice(cases))
            outcomes[outcome] += 1

    all_clients = asyncio.gather(*map(run_client, range(args.clients)))
    num_samples = 4 * SAMPLES_PER_QUARTER
    samples = []
    for _ in range(num_samples):
        await asyncio.sleep(args.seconds / num_samples)
        samples.append(await read_metrics(client))
    await all_clients
    return SoakResult(outcomes, samples, await read_idle_metrics(client))


async def soak(args: argparse.Namespace, extra_flags: list[str]) -> SoakResult:
    precision_flags = FLOAT32_FLAGS if args.compare else []
    flags = [args.model, *precision_flags, "--kv-cache-tokens", "1024", *extra_flags]
    cases = make_cases(random.Random(args.seed), args.cases, args.text, args.grammars)
    if args.compare:
        async with running_server(flags + REFERENCE_FLAGS) as client:
            for case in cases:
                case.reference_tokens = await generate(client, case.request, stream=False)

    if args.num_speculative_tokens:
        flags += ["--num-speculative-tokens", args.num_speculative_tokens]
    # The queue is shorter than the number of clients, so that some find it full.
    flags += ["--max-open-requests", str(max(args.clients * 7 // 8, 1))]
    async with running_server(flags) as client:
        return await run_clients(client, cases, args)


def peak_mib(samples: list[dict[str, float]], metric: str, quarter: int) -> float:
    """The peak of a memory metric in one quarter of the run, counted from 1."""
    stop = quarter * SAMPLES_PER_QUARTER
    return max(sample[metric] for sample in samples[stop - SAMPLES_PER_QUARTER : stop]) / 2**20


def report(result: SoakResult) -> bool:
    """Print the result, and return whether the run passed."""
    print(dict(result.outcomes))
    for name in PRINTED_COUNTERS:
        total = result.final_metrics[f"minidsv4_{name}_total"]
        print(f"{name}: {total:.0f}")
    pages_in_use = result.final_metrics[PAGES_IN_USE]
    print(f"pages in use at the end: {pages_in_use:.0f}")
    passed = (
        result.outcomes["finished"] > 0
        and result.outcomes.keys() <= EXPECTED_OUTCOMES
        and pages_in_use == 0
    )
    for process, metric in MEMORY_METRICS.items():
        early = peak_mib(result.samples, metric, quarter=2)
        late = peak_mib(result.samples, metric, quarter=4)
        print(
            f"{process}: peak of {early:.0f} MiB in the second quarter, {late:.0f} MiB in the last"
        )
        if late > early * (1 + MAX_MEMORY_GROWTH):
            passed = False
    print("passed" if passed else "FAILED")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=100, help="how many different requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-speculative-tokens", help="for the loaded server only")
    for name, help_text in [
        ("compare", "run in the model's own precision, where answers may differ, and compare none"),
        ("text", "send token ids only, for a model without a tokenizer"),
        ("grammars", "send no response formats"),
    ]:
        parser.add_argument(f"--no-{name}", dest=name, action="store_false", help=help_text)
    args, extra_flags = parser.parse_known_args()
    passed = report(asyncio.run(soak(args, extra_flags)))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
