"""The command line of `minidsv4 bench`."""

import argparse
import tempfile
from pathlib import Path

from minidsv4.bench.geometry import GEOMETRIES, write_config
from minidsv4.errors import StartupError

CASES = ["decode", "prefill", "long", "million", "curve", "off", "dspark", "eager"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default="flash",
        help=f"{', '.join(GEOMETRIES)}, or a folder with a config.json",
    )
    add("--cases", nargs="+", choices=[*CASES, "all"], default=["decode", "prefill", "off"])
    add(
        "--repeats",
        type=int,
        choices=range(1, 100),
        default=3,
        metavar="N",
        help="runs to take the median of",
    )
    add("--attention-backend", default="auto")
    add("--url", help="time the OpenAI-compatible server at this address instead")
    add(
        "--vocab-size",
        type=int,
        default=32000,
        help="with --url: prompts are random ids below this",
    )


def run(args: argparse.Namespace) -> None:
    import torch

    from minidsv4.bench.cases import Bench, served
    from minidsv4.bench.timing import remote

    if args.url:
        try:
            return served(remote(args.url, args.vocab_size, args.repeats))
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot benchmark {args.url}: {error}") from None
    if not torch.cuda.is_available():
        raise StartupError("the benchmark needs a GPU; without one, start a server and pass --url")
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(args.model, Path(folder)) if args.model in GEOMETRIES else args.model
        print(f"{args.model}, with random weights")
        bench = Bench(model, args.repeats, args.attention_backend)
        for case in CASES:
            if case in args.cases or "all" in args.cases:
                getattr(bench, case)()
