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
from typing import Any

from minidsv4.bench.client import Client, ServerError, connect
from minidsv4.bench.geometry import BENCH_OPTIONS, GEOMETRIES, write_config
from minidsv4.bench.results import CaseError, Results, describe_options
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
    *["decode", "prefill", "rows", "cached", "gap", "choices", "top_p", "context", "long"],
    *["million", "curve", "resume", "throughput", "off", "dspark", "eager"],
]
OFFLOAD_CASES = ["offload", "offload_batch", "offload_prefill", "offload_http"]
ENGRAM_CASES = ["engram_host", "engram_disk"]
CASES = [*ENGINE_CASES, *OFFLOAD_CASES, *ENGRAM_CASES, "serving"]
# `all` leaves out a part of `long`, and the cases that need a model or a memory of their own size.
NAMED_ONLY_CASES = ["context", *OFFLOAD_CASES, *ENGRAM_CASES]
SERVER_CASES = ["offload_http", "serving"]
CASES_WITH_CEILINGS = ["decode", "prefill", "dspark", "offload_prefill"]
DEFAULT_CASES = ["decode", "prefill", "off"]
# A trace is held in memory, and each of its conversations has a thread.
MAX_LOAD = 1000
MAX_TRACE_REQUESTS = 100_000


def _positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _share(text: str) -> float:
    if _positive_number(text) >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not below 1")
    return float(text)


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
    parser.add_argument("--batch-invariant", action="store_true", help="as in serve")
    parser.add_argument(
        "--no-floors", action="store_true", help="save the seconds that finding them takes"
    )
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

    offload = parser.add_argument_group("experts in host memory")
    offload.add_argument(
        "--expert-cache-share",
        type=_share,
        metavar="SHARE",
        help="of the experts to cache on the GPU, such as 0.22 (default: as many as fit)",
    )
    offload.add_argument(
        "--gpu-memory",
        type=_positive_number,
        metavar="GIB",
        help="use no more, as on a smaller GPU, and report the peak",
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
    wanted = set(args.cases)
    if "all" in wanted:
        wanted |= set(CASES) - set(NAMED_ONLY_CASES)
    cases = [case for case in CASES if case in wanted]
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
    if args.url and (args.batch_invariant or args.expert_cache_share or args.gpu_memory):
        raise StartupError(
            "--batch-invariant, --expert-cache-share and --gpu-memory do not work with --url"
        )
    if args.gpu_memory and set(cases) & set(SERVER_CASES):
        raise StartupError(
            "--gpu-memory limits only this process, and no server that a case starts"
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
    engine_cases = [case for case in cases if case != "serving"]
    if not has_gpu and (args.model in GEOMETRIES or (engine_cases and not args.small)):
        raise StartupError(
            f"the benchmark needs a GPU; without one, pass `{BUNDLED} --small`, "
            "or start a server and pass --url"
        )
    if args.gpu_memory and not has_gpu:
        raise StartupError("--gpu-memory needs a GPU")
    results.device = describe_gpu() if has_gpu else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(args.model, Path(folder)) if args.model in GEOMETRIES else args.model
        results.options = _engine_options(args, model)
        title = [f"{args.model}, with random weights", describe_options(results.options)]
        print("; ".join(filter(None, title)), flush=True)
        if engine_cases:
            _time_engine(args, model, engine_cases, results, Path(folder))
        if "serving" in cases:
            vocab_size = checked_config(EngineOptions(model=model, **BENCH_OPTIONS)).vocab_size
            start_time = time.perf_counter()
            with running_server(model, results.options) as client:
                results.add("startup", "start-up of the server", time.perf_counter() - start_time)
                _time_serving(args, client, vocab_size, results)


def _engine_options(args: argparse.Namespace, model: str) -> dict[str, Any]:
    """Those that differ from the defaults."""
    from minidsv4.bench.offload.memory import expert_cache_gib

    options: dict[str, Any] = {}
    if args.attention_backend != "auto":
        options["attention_backend"] = args.attention_backend
    if args.batch_invariant:
        options["batch_invariant"] = True
    if args.expert_cache_share:
        options["expert_cache_gib"] = expert_cache_gib(model, args.expert_cache_share)
    return options


def _time_engine(
    args: argparse.Namespace, model: str, cases: list[str], results: Results, folder: Path
) -> None:
    """`folder` is for temporary files."""
    from minidsv4.bench.cases import Bench
    from minidsv4.bench.offload.cases import OffloadBench
    from minidsv4.bench.offload.engram import EngramBench
    from minidsv4.bench.offload.memory import GpuMemoryLimit

    memory_limit = GpuMemoryLimit(args.gpu_memory) if args.gpu_memory else None
    if memory_limit:
        results.options["gpu_memory_utilization"] = memory_limit.gpu_memory_utilization
    sizes = SMALL_SIZES if args.small else FULL_SIZES
    with_floors = not args.no_floors and any(case in CASES_WITH_CEILINGS for case in cases)
    bench = Bench(model, sizes, results, args.repeats, results.options, with_floors)
    owners: dict[str, object] = dict.fromkeys(ENGINE_CASES, bench)
    owners |= dict.fromkeys(ENGRAM_CASES, EngramBench(bench))
    if set(cases) & set(OFFLOAD_CASES):
        owners |= dict.fromkeys(OFFLOAD_CASES, OffloadBench(bench, folder))

    with contextlib.closing(bench):
        for case in cases:
            _run_case(case, getattr(owners[case], case), results)
        if memory_limit:
            memory_limit.report_peak(results)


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
