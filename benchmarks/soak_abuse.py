"""Soaks a server in ordinary requests while other clients abuse it, under a memory cap.

    python benchmarks/soak_abuse.py minidsv4-stories --seconds 600

The abuses are costly grammars, floods of them, huge bodies, stalled connections, and pauses of the
front end. The script exits with 1 unless each gets the answer that it should, every ordinary answer
equals that of the idle server and takes at most ten seconds, memory stays flat, and no page or
process is left. Other flags go to `minidsv4 serve`. It needs Linux.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import abuses
import httpx
import psutil
from local_server import PAGES_IN_USE, generate, read_idle_metrics, running_server
from soak import FLOAT32_FLAGS, MAX_MEMORY_GROWTH, RESPONSE_FORMAT, Case, make_cases

MEMORY_CAP_BYTES = 5 << 30  # of each process's address space
MAX_WAIT_SECONDS = 10
MAX_ORDINARY_TOKENS = 30
NUM_FLOODING_GRAMMARS = 70


@dataclass
class Result:
    outcomes: Counter[str] = field(default_factory=Counter)  # those that fail the run in capitals
    waits: list[float] = field(default_factory=list)  # of ordinary requests, less any pause
    slowest_abuse: dict[str, float] = field(default_factory=dict)
    memory_mib: dict[str, list[float]] = field(default_factory=dict)  # sampled evenly, by process
    pages_left: float = 0
    workers_left: int = 0


class Soak:
    def __init__(self, client: httpx.AsyncClient, args: argparse.Namespace) -> None:
        self.client = client
        self.args = args
        self.rng = random.Random(args.seed)
        self.result = Result()
        (self.front_end,) = psutil.Process().children()
        (self.engine,) = self.front_end.children()
        self.paused_seconds = 0.0

    async def send_ordinary(self, cases: list[Case]) -> None:
        case = self.rng.choice(cases)
        start = time.monotonic() - self.paused_seconds
        tokens = await generate(self.client, case.request, stream=self.rng.random() < 0.5)
        self.result.waits.append(time.monotonic() - self.paused_seconds - start)
        is_right = tokens == case.reference_tokens
        self.result.outcomes["ordinary" if is_right else "DIFFERENT ANSWER"] += 1

    async def send_abuses(self, catalogue: dict[str, abuses.Abuse]) -> None:
        for name, abuse in catalogue.items():
            start = time.monotonic() - self.paused_seconds
            response = await self.client.post(abuse.path, content=abuse.body)
            seconds = time.monotonic() - self.paused_seconds - start
            slowest = self.result.slowest_abuse
            slowest[name] = max(seconds, slowest.get(name, 0))
            is_right = response.status_code == abuse.status and abuse.answer_part in response.text
            self.result.outcomes[name if is_right else f"WRONG ANSWER TO {name.upper()}"] += 1

    async def flood_with_grammars(self) -> None:
        """Clients send different slow grammars at once, and leave if they have to wait."""
        schemas = [
            abuses.pattern_properties(1000, prefix=f"k{self.rng.getrandbits(32)}x")
            for _ in range(NUM_FLOODING_GRAMMARS)
        ]
        tasks = [
            asyncio.create_task(self.client.post(abuses.COMPLETIONS, content=body))
            for body in map(abuses.with_schema, schemas)
        ]
        answered, waiting = await asyncio.wait(tasks, timeout=self.args.interval / 2)
        for task in waiting:
            task.cancel()
        is_right = all(task.result().status_code in (200, 400) for task in answered)
        self.result.outcomes["grammar flood" if is_right else "WRONG ANSWER TO A FLOOD"] += 1

    async def stall_connections(self) -> None:
        async def stall(data: bytes) -> None:
            url = self.client.base_url
            reader, writer = await asyncio.open_connection(url.host, url.port)
            writer.write(data)
            try:
                await asyncio.wait_for(reader.read(), timeout=60)
                self.result.outcomes["stalled connection"] += 1
            except TimeoutError:
                self.result.outcomes["CONNECTION LEFT OPEN"] += 1
            writer.close()

        await asyncio.gather(*map(stall, abuses.STALLED_REQUESTS * 50))

    async def pause_front_end(self) -> None:
        """For longer than the engine may be silent."""
        seconds = self.args.step_timeout + 1
        self.front_end.suspend()
        time.sleep(seconds)  # The clients pause too, so that none starts its clock meanwhile.
        self.front_end.resume()
        self.paused_seconds += seconds
        self.result.outcomes["pause"] += 1

    async def sample_memory(self) -> None:
        for name, process in [("front end", self.front_end), ("engine", self.engine)]:
            self.result.memory_mib.setdefault(name, []).append(process.memory_info().rss / 2**20)

    async def run(self, cases: list[Case]) -> Result:
        for case in cases:
            case.reference_tokens = await generate(self.client, case.request, stream=False)
        grammar_abuses = abuses.grammar_abuses()
        body_abuses = abuses.body_abuses(self.args.scale)
        deadline = time.monotonic() + self.args.seconds

        async def repeat(action: Callable[[], Awaitable[None]], rest_seconds: float) -> None:
            while time.monotonic() < deadline:
                await action()
                await asyncio.sleep(min(rest_seconds, deadline - time.monotonic()))

        interval = self.args.interval
        await asyncio.gather(
            *[repeat(lambda: self.send_ordinary(cases), 0) for _ in range(self.args.clients)],
            repeat(lambda: self.send_abuses(grammar_abuses), interval / 3),
            repeat(lambda: self.send_abuses(body_abuses), interval / 3),
            repeat(self.flood_with_grammars, interval),
            repeat(self.stall_connections, 0),
            repeat(self.sample_memory, self.args.seconds / 1200),
            repeat(self.pause_front_end, 4 * interval),
        )
        self.result.pages_left = (await read_idle_metrics(self.client))[PAGES_IN_USE]
        (await self.client.get("/health")).raise_for_status()
        await asyncio.sleep(1)  # for the last workers to end
        (fork_server,) = self.engine.children()
        self.result.workers_left = len(fork_server.children())
        return self.result


async def soak(args: argparse.Namespace, extra_flags: list[str]) -> Result:
    cases = make_cases(random.Random(args.seed), args.cases, text=True, grammars=True)
    for case in cases:
        body = case.request.body
        body["max_tokens"] = min(body["max_tokens"], MAX_ORDINARY_TOKENS)
    # Whatever the seed, some ordinary requests compete with the abusive grammars.
    for case in cases[::4]:
        case.request.body.update(response_format=RESPONSE_FORMAT, ignore_eos=False)
    flags = [args.model, *FLOAT32_FLAGS, "--kv-cache-tokens", "4096"]
    flags += ["--step-timeout", str(args.step_timeout), *extra_flags]
    async with running_server(flags, memory_cap=MEMORY_CAP_BYTES) as client:
        return await Soak(client, args).run(cases)


def report(result: Result) -> bool:
    """Print the result, and return whether the run passed."""
    print(dict(result.outcomes))
    print({name: round(seconds, 1) for name, seconds in result.slowest_abuse.items()})
    longest_wait = max(result.waits)
    median_wait = statistics.median(result.waits)
    print(f"ordinary requests: median {median_wait:.2f} s, longest {longest_wait:.2f} s")
    print(f"left at the end: {result.pages_left:.0f} pages, {result.workers_left} workers")
    passed = (
        not any(outcome.isupper() for outcome in result.outcomes)
        and longest_wait <= MAX_WAIT_SECONDS
        and result.pages_left == result.workers_left == 0
    )
    for process, samples in result.memory_mib.items():
        # Large bodies come and go, so a leak shows in the memory between them.
        quarter = len(samples) // 4
        early = min(samples[quarter : 2 * quarter])
        late = min(samples[-quarter:])
        print(
            f"{process}: floor of {early:.0f} MiB in the second quarter, {late:.0f} MiB in the "
            f"last, peak {max(samples):.0f} MiB"
        )
        if late > early * (1 + MAX_MEMORY_GROWTH):
            passed = False
    print(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    print("passed" if passed else "FAILED")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=4, help="ordinary ones")
    parser.add_argument("--cases", type=int, default=40, help="how many ordinary requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interval", type=float, default=30, help="seconds between floods")
    parser.add_argument("--scale", type=float, default=1, help="of the large bodies, from 0.3")
    parser.add_argument("--step-timeout", type=float, default=10, help="pauses last longer")
    args, extra_flags = parser.parse_known_args()
    passed = report(asyncio.run(soak(args, extra_flags)))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
