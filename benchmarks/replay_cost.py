"""What bounded replay costs in likelihood.

    python benchmarks/replay_cost.py book.txt --context 8192

It scores the same tokens as generation would see them, and with replay off. The server must run
with `--decoder-replay bounded`. Plain `echo` makes every row run every layer, and
`prompt_logprobs_from` replays as for a prompt that ends there.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

import httpx


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a long text, which is cut into samples")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--context", type=int, default=2048, help="tokens before the scored ones")
    parser.add_argument("--scored", type=int, default=64)
    parser.add_argument("--samples", type=int, default=100)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    headers = {"x-api-key": os.environ.get("MINIDSV4_API_KEY", "")}
    http = httpx.Client(base_url=args.url, timeout=None, headers=headers)

    def post(path: str, **body: object) -> Any:
        response = http.post(path, json=body)
        if response.is_error:
            raise SystemExit(response.json()["error"]["message"])
        return response.json()

    def loss(prompt: list[int], scored_from: int) -> float:
        answer = post(
            "/v1/completions",
            prompt=prompt,
            echo=True,
            logprobs=0,
            max_tokens=0,
            prompt_logprobs_from=scored_from,
        )
        logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
        return -statistics.fmean(logprobs[args.context :])

    tokens = post("/tokenize", prompt=args.text.read_text("utf-8-sig"))["tokens"]
    size = args.context + args.scored
    starts = range(0, len(tokens) - size + 1, size)[: args.samples]
    prompts = [tokens[start : start + size] for start in starts]
    if len(prompts) < 2:
        raise SystemExit(f"the text's {len(tokens)} tokens are too few for two samples of {size}")

    losses_off = [loss(prompt, 1) for prompt in prompts]
    losses_bounded = [loss(prompt, args.context) for prompt in prompts]
    costs = [bounded - off for bounded, off in zip(losses_bounded, losses_off, strict=True)]
    standard_error = statistics.stdev(costs) / len(costs) ** 0.5
    mean_off = statistics.fmean(losses_off)
    print(f"{len(prompts)} samples; nats per token with replay off {mean_off:.4f}")
    print(f"replay adds {statistics.fmean(costs):+.4f} ± {standard_error:.4f} (standard error)")


if __name__ == "__main__":
    main()
