"""Counts the distinct answers to many copies of one seeded request, sent amid other traffic.

python benchmarks/invariance.py --batch-invariant
python benchmarks/invariance.py

It starts a server, by default on the bundled model. Flags that it does not know go to `serve`.
"""

import argparse
import asyncio
import hashlib
import itertools
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx
from local_server import read_metrics, running_server

ROUTE = "/v1/chat/completions"
HEROES = ["fox", "dragon", "little robot", "whale", "princess", "snail", "baker", "cloud"]
CONNECTIONS = 24  # for the copies, and as many for the other traffic


@dataclass(frozen=True)
class Answer:
    token_ids: tuple[int, ...]
    logprobs: str  # as JSON, which keeps every bit


def chat_body(question: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}], "temperature": 1} | fields


async def ask(client: httpx.AsyncClient, body: dict[str, Any]) -> dict[str, Any]:
    response = await client.post(ROUTE, json=body)
    return response.raise_for_status().json()["choices"][0]


async def send_copies(client: httpx.AsyncClient, count: int, max_tokens: int) -> list[Answer]:
    body = chat_body(
        "Tell me a short story about a penguin who wants to see the top of a lighthouse.",
        seed=1,
        max_tokens=max_tokens,
        logprobs=True,
        return_token_ids=True,
    )
    answers = []
    for index in range(count):
        # A salt of its own keeps every other copy from a prefix hit.
        salt = {"cache_salt": random.randbytes(8).hex()} if index % 2 else {}
        choice = await ask(client, body | salt)
        answers.append(Answer(tuple(choice["token_ids"]), json.dumps(choice["logprobs"])))
    return answers


async def send_other_traffic(client: httpx.AsyncClient, is_over: asyncio.Event) -> int:
    """Prompts of a few tokens to about a thousand, with other settings. Returns how many."""
    num_sent = 0
    while not is_over.is_set():
        heroes = random.choices(HEROES, k=random.choice([1, 1, 3, 10, 100]))
        body = chat_body(
            " ".join(f"Tell me about a {hero}." for hero in heroes),
            max_tokens=random.randint(1, 200),
            top_p=random.choice([1, 1, 0.9]),
            frequency_penalty=random.choice([0, 0, 0, 0.3]),
        )
        await ask(client, body)
        num_sent += 1
        await asyncio.sleep(random.uniform(0, 0.2))
    return num_sent


async def measure(flags: list[str], num_copies: int, max_tokens: int) -> None:
    async with running_server(flags) as client:
        start_time = time.perf_counter()
        (alone,) = await send_copies(client, 1, max_tokens)
        is_over = asyncio.Event()
        others = asyncio.gather(*(send_other_traffic(client, is_over) for _ in range(CONNECTIONS)))
        counts = [len(range(first, num_copies, CONNECTIONS)) for first in range(CONNECTIONS)]
        batches = await asyncio.gather(*(send_copies(client, n, max_tokens) for n in counts))
        is_over.set()
        num_others = sum(await others)
        seconds = time.perf_counter() - start_time
        metrics = await read_metrics(client)

    answers = list(itertools.chain(*batches))
    num_texts = len({answer.token_ids for answer in answers})
    num_accepted = metrics["minidsv4_spec_accepted_tokens_total"]
    print(f"{len(answers)} copies amid {num_others} other requests, in {seconds:.0f} s")
    print(f"accepted proposals: {num_accepted:.0f}")
    print(f"distinct answers: {num_texts} by tokens, {len(set(answers))} by tokens and logprobs")
    print(f"equal to the request alone: {answers.count(alone)}")
    # For comparing one start of the server with another.
    digest = hashlib.sha256(repr(alone).encode()).hexdigest()
    print(f"the request alone: {len(alone.token_ids)} tokens, SHA-256 {digest[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--copies", type=int, default=1000)
    parser.add_argument("--output-len", type=int, default=100)
    args, flags = parser.parse_known_args()
    asyncio.run(measure(flags, args.copies, args.output_len))


if __name__ == "__main__":
    main()
