"""Runs a trace for each load, and prints a line for each."""

from dataclasses import asdict, dataclass

from minidsv4.bench.client import Client
from minidsv4.bench.results import Measurement, Results
from minidsv4.bench.serving.load import Summary, send_trace, summarize
from minidsv4.bench.serving.trace import fit_lengths, make_trace

HEADER = """\
   requests/s       requests    output     hit rate, %    first token, ms  between tokens, ms
offered  served   done failed  tokens/s actual  possible   median      p99    median      p99"""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    loads: list[float]  # requests a second
    duration: float  # of each load's arrivals, in seconds
    max_context: int
    vocab_size: int
    seed: int


def run_sweep(client: Client, sweep: Sweep, results: Results) -> list[Summary]:
    context = min(sweep.max_context, client.model.max_model_len or sweep.max_context)
    lengths = fit_lengths(context)
    print(
        f"serving, in a context of {context:,}: shared histories of {lengths.shared_history:,}, "
        f"messages of {lengths.message[0]:,} to {lengths.message[-1]:,}, "
        f"answers of {lengths.answer[0]:,} to {lengths.answer[-1]:,} tokens"
    )
    print(HEADER, flush=True)
    summaries = []
    for load in sweep.loads:
        trace = make_trace(load, sweep.duration, lengths, sweep.vocab_size, sweep.seed)
        outcome = send_trace(client, trace, sweep.duration)
        summary = summarize(load, outcome)
        summaries.append(summary)
        print(_format_line(summary), flush=True)
        name = f"serving at {load:g} requests/s"
        results.record(Measurement("serving", name, outcome.seconds, None, asdict(summary)))
        if outcome.failures:
            results.fail(name, outcome.describe_failures())
    return summaries


def _format_line(summary: Summary) -> str:
    def scaled(value: float | None, factor: float) -> str:
        return "-" if value is None else f"{value * factor:.1f}"

    return (
        f"{summary.load:7g}{summary.requests_per_second:8.1f}"
        f"{summary.completed:7}{summary.failed:7}{summary.output_tokens_per_second:10.0f}"
        f"{scaled(summary.hit_rate, 100):>7}{scaled(summary.possible_hit_rate, 100):>10}"
        f"{scaled(summary.first_token_median, 1e3):>9}{scaled(summary.first_token_p99, 1e3):>9}"
        f"{scaled(summary.gap_median, 1e3):>10}{scaled(summary.gap_p99, 1e3):>9}"
    )
