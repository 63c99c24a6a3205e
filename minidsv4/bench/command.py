"""The command line of `minidsv4 bench`.

The cases are imported only when they run, since every other command also builds this one's flags.
"""

import argparse
import contextlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from minidsv4.bench.geometry import GEOMETRIES, write_config
from minidsv4.bench.results import CaseError, Results
from minidsv4.bench.sizes import FULL_SIZES, SMALL_SIZES, Sizes
from minidsv4.errors import RequestError, StartupError

log = logging.getLogger(__name__)

# In the order in which they run: first those that share an engine, then those that start another.
ENGINE_CASES = [
    *["decode", "prefill", "rows", "cached", "gap", "choices", "top_p", "long", "million", "curve"],
    *["resume", "throughput", "off", "dspark", "eager"],
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default="flash",
        help=f"{', '.join(GEOMETRIES)}, or a folder with a config.json",
    )
    parser.add_argument(
        "--cases", nargs="+", choices=[*ENGINE_CASES, "all"], default=["decode", "prefill", "off"]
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
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="also write the results as JSON"
    )
    parser.add_argument(
        "--small", action="store_true", help="sizes that the bundled model runs on a CPU"
    )


def run(args: argparse.Namespace) -> None:
    results = Results(args.url or args.model, args.output)
    results.save()  # A path that cannot be written is reported before any engine starts.
    sizes = SMALL_SIZES if args.small else FULL_SIZES
    if args.url:
        _time_server(args, sizes, results)
    else:
        _time_model(args, sizes, results)
    if results.failures:
        raise StartupError(f"these cases failed: {', '.join(results.failures)}")


def _time_server(args: argparse.Namespace, sizes: Sizes, results: Results) -> None:
    from minidsv4.bench.cases import report_main_cases
    from minidsv4.bench.timing import remote_timer

    try:
        report_main_cases(remote_timer(args.url, args.vocab_size, args.repeats), sizes, results)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot benchmark {args.url}: {error}") from None


def _time_model(args: argparse.Namespace, sizes: Sizes, results: Results) -> None:
    import torch

    from minidsv4.bench.cases import Bench

    if not torch.cuda.is_available() and not args.small:
        raise StartupError(
            "the benchmark needs a GPU; without one, pass --small, or start a server and pass --url"
        )
    cases = [case for case in ENGINE_CASES if case in args.cases or "all" in args.cases]
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(args.model, Path(folder)) if args.model in GEOMETRIES else args.model
        print(f"{args.model}, with random weights")
        bench = Bench(model, sizes, results, args.repeats, args.attention_backend)
        with contextlib.closing(bench):
            for case in cases:
                _run_case(case, getattr(bench, case), results)


def _run_case(case: str, measure: Callable[[], None], results: Results) -> None:
    """A case that fails is reported, and the others still run."""
    try:
        measure()
    except StartupError:
        raise  # Each further case would wait for the same engine in vain.
    except (CaseError, RequestError) as error:
        results.fail(case, str(error))
    except Exception as error:
        log.exception(f"the case {case} raised an exception")
        results.fail(case, repr(error))
