"""Two replicas behind a router: do conversations keep their hits, and what does losing one cost?

Install the router into a virtual environment of its own, and give its command:

    python benchmarks/router.py VENV/bin/python -m sglang_router.launch_router

Everything listens on loopback.
"""

import argparse
import asyncio
import contextlib
import os
import random
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass

import httpx
from local_server import read_metrics

MODEL = "minidsv4-stories"
WORDS = "cat dog bird fox bear tree river hill moon star boat cake ball hat garden door".split()  # noqa: SIM905
NUM_CONVERSATIONS = 16
NUM_TURNS = 4
NUM_STREAMS = 8
NUM_LATER_REQUESTS = 32
HIT_SLACK = 32  # A hit ends at a page boundary, and before the prompt's last window.


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen[bytes]
    client: httpx.AsyncClient


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.asynccontextmanager
async def running(command: list[str], ready_path: str) -> AsyncIterator[Service]:
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            async with httpx.AsyncClient(
                base_url=f"http://127.0.0.1:{port}", timeout=600
            ) as client:
                while not await answers(client, ready_path):
                    if process.poll() is not None:
                        sys.exit(f"{' '.join(command)} did not start")
                    await asyncio.sleep(0.2)
                yield Service(process, client)
        finally:
            process.kill()


async def answers(client: httpx.AsyncClient, path: str) -> bool:
    try:
        return (await client.get(path)).is_success
    except httpx.TransportError:
        return False


def running_router(
    command: list[str], policy: str, replicas: list[Service]
) -> contextlib.AbstractAsyncContextManager[Service]:
    urls = [str(replica.client.base_url) for replica in replicas]
    metrics_flags = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    flags = ["--policy", policy, "--worker-urls", *urls, *metrics_flags]
    return running([*command, *flags], "/readiness")


def question(rng: random.Random) -> dict[str, str]:
    return {"role": "user", "content": " ".join(rng.choices(WORDS, k=60)) + ". Tell me a story."}


def chat_body(messages: list[dict[str, str]], max_tokens: int) -> dict[str, object]:
    sampling = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
    return {"model": MODEL, "messages": messages, **sampling}


async def total(replicas: list[Service], name: str) -> list[int]:
    """One metric of each replica, under vLLM's name for it."""
    key = f'vllm:{name}{{model_name="{MODEL}"}}'
    return [int((await read_metrics(replica.client))[key]) for replica in replicas]


async def measure_hits(router: Service, replicas: list[Service], policy: str) -> None:
    """The conversations take their turns together, in an order that is shuffled each time."""
    rng = random.Random(policy)  # Each policy gets new prompts, and so starts without hits.
    conversations: list[list[dict[str, str]]] = [[] for _ in range(NUM_CONVERSATIONS)]
    last_lengths = [0] * NUM_CONVERSATIONS
    usages = []
    num_kept = 0

    async def take_turn(index: int) -> None:
        nonlocal num_kept
        messages = conversations[index]
        messages.append(question(rng))
        response = await router.client.post("/v1/chat/completions", json=chat_body(messages, 8))
        answer = response.raise_for_status().json()
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        )
        usage = answer["usage"]
        if last_lengths[index]:
            usages.append(usage)
            cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            num_kept += cached_tokens > last_lengths[index] - HIT_SLACK
        last_lengths[index] = usage["prompt_tokens"]

    before = await total(replicas, "e2e_request_latency_seconds_count")
    for _ in range(NUM_TURNS):
        order = rng.sample(range(NUM_CONVERSATIONS), NUM_CONVERSATIONS)
        await asyncio.gather(*map(take_turn, order))
    after = await total(replicas, "e2e_request_latency_seconds_count")
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    print(
        f"{policy}: {num_kept} of {len(usages)} later turns found the turn before; "
        f"{cached / prompt_tokens:.0%} of their {prompt_tokens} prompt tokens were cached; "
        f"requests by replica: {[new - old for new, old in zip(after, before, strict=True)]}"
    )


async def stream_finishes(router: Service, body: dict[str, object], begun: asyncio.Event) -> bool:
    lines = []
    request = router.client.stream("POST", "/v1/chat/completions", json=body | {"stream": True})
    with contextlib.suppress(httpx.TransportError):
        async with request as response:
            async for line in response.aiter_lines():
                begun.set()
                lines.append(line)
    begun.set()
    return "data: [DONE]" in lines


async def lose_a_replica(router: Service, replicas: list[Service]) -> None:
    rng = random.Random(0)
    prompts = [[question(rng)] for _ in range(NUM_STREAMS)]
    begun = [asyncio.Event() for _ in prompts]
    streams = [
        asyncio.create_task(stream_finishes(router, chat_body(messages, 300), event))
        for messages, event in zip(prompts, begun, strict=True)
    ]
    await asyncio.gather(*(event.wait() for event in begun))
    on_killed, on_survivor = await total(replicas, "num_requests_running")
    replicas[0].process.kill()

    # These repeat the streams' prompts, so the router first sends some to the dead replica.
    bodies = [chat_body(prompts[index % NUM_STREAMS], 4) for index in range(NUM_LATER_REQUESTS)]
    responses = await asyncio.gather(
        *(router.client.post("/v1/chat/completions", json=body) for body in bodies)
    )
    num_served = sum(response.is_success for response in responses)
    num_finished = sum(await asyncio.gather(*streams))
    print(
        f"killed a replica that ran {on_killed} streams, while the other ran {on_survivor}: "
        f"{num_finished} finished; {num_served} of {len(bodies)} new requests were served"
    )
    if not (on_killed and on_survivor):
        sys.exit("the router gave all streams to one replica")
    if num_finished != on_survivor or num_served != len(bodies):
        sys.exit("more was lost than the killed replica's requests")


async def main(router_command: list[str]) -> None:
    serve = [sys.executable, "-m", "minidsv4", "serve", "--no-access-log"]
    async with running(serve, "/health") as first, running(serve, "/health") as second:
        replicas = [first, second]
        async with running_router(router_command, "round_robin", replicas) as router:
            await measure_hits(router, replicas, "round_robin")
        async with running_router(router_command, "cache_aware", replicas) as router:
            await measure_hits(router, replicas, "cache_aware")
            await lose_a_replica(router, replicas)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("router_command", nargs=argparse.REMAINDER)
    router_command = parser.parse_args().router_command
    if not router_command:
        parser.error("the router's command is missing")
    asyncio.run(main(router_command))
