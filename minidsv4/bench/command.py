"""The command line of `minidsv4 bench`."""

import argparse
import tempfile
from pathlib import Path

from minidsv4.bench.geometry import GEOMETRIES, write_config
from minidsv4.errors import StartupError

CASES = ["decode", "prefill", "long", "million", "curve", "off", "dspark", "eager"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default="flash",
        help=f"{', '.join(GEOMETRIES)}, or a folder with a config.json",
    )
    parser.add_argument(
        "--cases", nargs="+", choices=[*CASES, "all"], default=["decode", "prefill", "off"]
    )
    parser.add_argument(
        "--repeats",
        type=int,
        choices=range(1, 100),
        default=3,
        metavar="N",
        help="runs to take the median of",
    )
    parser.add_argument("--attention-backend", default="auto")
    parser.add_argument("--url", help="time the OpenAI-compatible server at this address instead")
    parser.add_argument(
        "--vocab-size",
        type=int,
        default=32000,
        help="with --url: prompts are random ids below this",
    )


def run(args: argparse.Namespace) -> None:
    # Imported only now, since every other command also builds this one's flags.
    import torch

    from minidsv4.bench.cases import Bench, report_main_cases
    from minidsv4.bench.timing import remote_timer

    if args.url:
        try:
            report_main_cases(remote_timer(args.url, args.vocab_size, args.repeats))
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot benchmark {args.url}: {error}") from None
        return
    if not torch.cuda.is_available():
        raise StartupError("the benchmark needs a GPU; without one, start a server and pass --url")
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(args.model, Path(folder)) if args.model in GEOMETRIES else args.model
        print(f"{args.model}, with random weights")
        bench = Bench(model, args.repeats, args.attention_backend)
        for case in CASES:
            if case in args.cases or "all" in args.cases:
                getattr(bench, case)()
