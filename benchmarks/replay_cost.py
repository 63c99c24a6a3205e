"""What bounded replay costs in likelihood: scores the same tokens as generation would see them, and with replay off.

    python benchmarks/replay_cost.py book.txt --context 8192

The server must run with `--decoder-replay bounded`. Plain `echo` makes every row run every layer;
`prompt_logprobs_from` replays as for a prompt that ends there.
"""

import argparse
import os
import statistics
from pathlib import Path

import httpx


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a long text, which is cut into samples")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--context", type=int, default=2048, help="tokens before the scored ones")
    parser.add_argument("--scored", type=int, default=64)
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args()
    http = httpx.Client(
        base_url=args.url,
        timeout=None,
        headers={"x-api-key": os.environ.get("MINIDSV4_API_KEY", "")},
    )

    def post(path: str, **body: object) -> dict:
        response = http.post(path, json=body)
        if response.is_error:
            raise SystemExit(response.json()["error"]["message"])
        return response.json()

    def loss(prompt: list[int], start: int) -> float:
        answer = post(
            "/v1/completions",
            prompt=prompt,
            echo=True,
            logprobs=0,
            max_tokens=0,
            prompt_logprobs_from=start,
        )
        return -statistics.fmean(answer["choices"][0]["logprobs"]["token_logprobs"][args.context :])

    tokens, size = (
        post("/tokenize", prompt=args.text.read_text("utf-8-sig"))["tokens"],
        args.context + args.scored,
    )
    prompts = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)][
        : args.samples
    ]
    if len(prompts) < 2:
        raise SystemExit(f"the text's {len(tokens)} tokens are too few for two samples of {size}")
    off = [loss(prompt, 1) for prompt in prompts]
    costs = [loss(prompt, args.context) - plain for prompt, plain in zip(prompts, off, strict=True)]
    error = statistics.stdev(costs) / len(costs) ** 0.5
    print(f"{len(prompts)} samples; nats per token with replay off {statistics.fmean(off):.4f}")
    print(f"replay adds {statistics.fmean(costs):+.4f} ± {error:.4f} (standard error)")


if __name__ == "__main__":
    main()
