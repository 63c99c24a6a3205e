"""The command line of `minidsv4 bench`.

The cases are imported only when they run, since every other command also builds this one's flags.
"""

import argparse
import contextlib
import importlib.util
import logging
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from minidsv4.bench.client import Client, ServerError, connect
from minidsv4.bench.geometry import GEOMETRIES, write_config
from minidsv4.bench.results import CaseError, Results
from minidsv4.bench.serving.server import running_server
from minidsv4.bench.serving.trace import MIN_CONTEXT
from minidsv4.bench.sizes import FULL_SIZES, SMALL_SIZES
from minidsv4.configs.files import checked_config
from minidsv4.configs.hub import BUNDLED
from minidsv4.configs.options import EngineOptions
from minidsv4.errors import RequestError, StartupError

log = logging.getLogger(__name__)

# In the order in which they run: first those that share an engine, then those that start another.
ENGINE_CASES = [
    *["decode", "prefill", "rows", "cached", "gap", "choices", "top_p", "long", "million", "curve"],
    *["resume", "throughput", "off", "dspark", "eager"],
]
CASES = [*ENGINE_CASES, "serving"]
DEFAULT_CASES = ["decode", "prefill", "off"]
# A trace is held in memory, and each of its conversations has a thread.
MAX_LOAD = 1000
MAX_TRACE_REQUESTS = 100_000


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default="flash",
        help=f"{', '.join(GEOMETRIES)}, or a folder with a config.json",
    )
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "all"], default=DEFAULT_CASES)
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

    serving = parser.add_argument_group("the serving case")
    serving.add_argument(
        "--loads",
        nargs="+",
        type=_positive_number,
        default=[3, 8, 16, 26],
        metavar="RATE",
        help="requests a second (default: %(default)s)",
    )
    serving.add_argument(
        "--duration",
        type=_positive_number,
        default=8,
        metavar="SECONDS",
        help="of each load's arrivals (default: %(default)s)",
    )
    serving.add_argument(
        "--max-context",
        type=int,
        default=32 * 1024,
        metavar="TOKENS",
        help="all lengths are fitted to this, or to the server's if less (default: %(default)s)",
    )
    serving.add_argument("--seed", type=int, default=0, help="of the trace")
    serving.add_argument("--plot", type=Path, metavar="FILE", help="draw the results against load")


def run(args: argparse.Namespace) -> None:
    cases = [case for case in CASES if case in args.cases or "all" in args.cases]
    _check_arguments(args, cases)
    results = Results(args.url or args.model, args.output)
    results.save()  # A path that cannot be written is reported before any engine starts.
    try:
        if args.url:
            _time_server(args, cases, results)
        else:
            _time_model(args, cases, results)
    except ServerError as error:
        raise StartupError(f"cannot benchmark {results.model}: {error}") from None
    if results.failures:
        raise StartupError(f"these cases failed: {', '.join(results.failures)}")


def _check_arguments(args: argparse.Namespace, cases: list[str]) -> None:
    if args.vocab_size < 1:
        raise StartupError("--vocab-size must be positive")
    if args.max_context < MIN_CONTEXT:
        raise StartupError(f"--max-context must be at least {MIN_CONTEXT}")
    if max(args.loads) > MAX_LOAD or max(args.loads) * args.duration > MAX_TRACE_REQUESTS:
        raise StartupError(
            f"--loads and --duration may ask for {MAX_LOAD:,} requests a second at most, "
            f"and for {MAX_TRACE_REQUESTS:,} at one load"
        )
    if not args.plot:
        return
    if "serving" not in cases:
        raise StartupError("--plot draws the serving case: add --cases serving")
    if importlib.util.find_spec("matplotlib") is None:
        raise StartupError("--plot needs matplotlib: install it, or this package's `plot` extra")
    from minidsv4.bench.serving.plot import check_path

    check_path(args.plot)


def _time_server(args: argparse.Namespace, cases: list[str], results: Results) -> None:
    if cases != ["serving"]:
        from minidsv4.bench.cases import report_main_cases
        from minidsv4.bench.timing import remote_timer

        if args.cases != DEFAULT_CASES:
            log.info("with --url, every case but serving stands for decode and prefill")
        timer = remote_timer(args.url, args.vocab_size, args.repeats)
        report_main_cases(timer, SMALL_SIZES if args.small else FULL_SIZES, results)
    if "serving" in cases:
        _time_serving(args, connect(args.url), args.vocab_size, results)


def _time_model(args: argparse.Namespace, cases: list[str], results: Results) -> None:
    import torch

    from minidsv4.kernels.gpu import describe_gpu

    has_gpu = torch.cuda.is_available()
    engine_cases = [case for case in cases if case in ENGINE_CASES]
    if not has_gpu and (args.model in GEOMETRIES or (engine_cases and not args.small)):
        raise StartupError(
            f"the benchmark needs a GPU; without one, pass `{BUNDLED} --small`, "
            "or start a server and pass --url"
        )
    results.device = describe_gpu() if has_gpu else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(args.model, Path(folder)) if args.model in GEOMETRIES else args.model
        print(f"{args.model}, with random weights", flush=True)
        if engine_cases:
            _time_engine(args, model, engine_cases, results)
        if "serving" in cases:
            vocab_size = checked_config(EngineOptions(model=model, load_format="dummy")).vocab_size
            start_time = time.perf_counter()
            with running_server(model, args.attention_backend) as client:
                results.add("startup", "start-up of the server", time.perf_counter() - start_time)
                _time_serving(args, client, vocab_size, results)


def _time_engine(args: argparse.Namespace, model: str, cases: list[str], results: Results) -> None:
    from minidsv4.bench.cases import Bench

    sizes = SMALL_SIZES if args.small else FULL_SIZES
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


def _time_serving(
    args: argparse.Namespace, client: Client, vocab_size: int, results: Results
) -> None:
    from minidsv4.bench.serving.sweep import Sweep, run_sweep

    sweep = Sweep(
        loads=args.loads,
        duration=args.duration,
        max_context=args.max_context,
        vocab_size=vocab_size,
        seed=args.seed,
    )
    summaries = run_sweep(client, sweep, results)
    if args.plot:
        from minidsv4.bench.serving.plot import plot_sweeps

        name = client.model.id if args.url else args.model
        plot_sweeps({name: summaries}, title=results.device or args.url, path=args.plot)
