"""What engine options cost: the decode and prefill cases with and without them, in one process.

python benchmarks/compare.py batch_invariant=true
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from pydantic import ValidationError

from minidsv4.bench.cases import Bench
from minidsv4.bench.geometry import GEOMETRIES, write_config
from minidsv4.bench.results import Results, describe_options
from minidsv4.bench.sizes import FULL_SIZES, SMALL_SIZES
from minidsv4.configs.options import EngineOptions
from minidsv4.engine.graphs import CudaGraphRecorder
from minidsv4.engine.startup import build

# Runs to take the median of. A decode's run already averages many steps.
REPEATS = {"decode": 1, "context": 1, "prefill": 3, "rows": 3, "cached": 3}
LARGEST_GRAPHS = 3  # whole, front and back: they come first, and make the buffers for the others


class LazyRecorder:
    """Captures a graph at its first launch, which a warm-up or the median leaves out.

    Capturing them all is most of a start-up, and these cases launch few.
    """

    def __init__(self) -> None:
        self.record = CudaGraphRecorder()
        self.indices = itertools.count()

    def __call__(self, function: Callable[[], Any]) -> Callable[[], Any]:
        if next(self.indices) < LARGEST_GRAPHS:
            return self.record(function)
        captured = functools.cache(lambda: self.record(function))
        return lambda: captured()()


def measure(model: str, options: dict[str, Any], args: argparse.Namespace) -> dict[str, float]:
    """Seconds, by case and name."""
    results = Results(model)
    sizes = SMALL_SIZES if args.small else FULL_SIZES
    with (
        mock.patch.object(build, "CudaGraphRecorder", LazyRecorder),
        contextlib.closing(Bench(model, sizes, results, 1, options, with_floors=False)) as bench,
    ):
        for case in args.cases:
            bench.repeats = REPEATS[case]
            getattr(bench, case)()
    points = [point for point in results.measurements if point.case != "startup"]
    return {f"{point.case}: {point.name}": point.seconds for point in points}


def print_table(name: str, default: dict[str, float], changed: dict[str, float]) -> None:
    print(f"\n| {name} | default, ms | with the options | change |\n|---|---|---|---|")
    changes = {case: changed[case] / seconds - 1 for case, seconds in default.items()}
    for case, change in changes.items():
        print(f"| {case} | {default[case] * 1e3:.2f} | {changed[case] * 1e3:.2f} | {change:+.1%} |")
    print(f"\nthe largest change is {max(changes.values()):+.1%}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("options", nargs="+", metavar="NAME=VALUE", help="keywords of LLM")
    parser.add_argument(
        "--models", nargs="+", default=["flash", "gpt-oss-20b"], help="as in minidsv4 bench"
    )
    parser.add_argument("--cases", nargs="+", choices=REPEATS, default=list(REPEATS))
    parser.add_argument("--small", action="store_true", help="as in minidsv4 bench")
    args = parser.parse_args()
    options = {name: value for name, _, value in (text.partition("=") for text in args.options)}
    try:
        EngineOptions.model_validate(options)
    except ValidationError as error:
        parser.error(str(error))

    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            model = write_config(name, Path(folder)) if name in GEOMETRIES else name
            print(f"{name}, with random weights", flush=True)
            default = measure(model, {}, args)
            print(f"{name}, with random weights; {describe_options(options)}", flush=True)
            print_table(name, default, measure(model, options, args))


if __name__ == "__main__":
    main()
