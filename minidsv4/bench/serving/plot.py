"""Draws sweeps against their load. This module needs matplotlib, which is an extra."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from minidsv4.bench.serving.load import Summary
from minidsv4.errors import StartupError


def check_path(path: Path) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise StartupError(f"cannot plot to {path}: its ending must be one of {', '.join(formats)}")
    if not path.parent.is_dir():
        raise StartupError(f"cannot plot to {path}: {path.parent} is not a folder")


def plot_sweeps(sweeps: dict[str, list[Summary]], title: str, path: Path) -> None:
    """Each sweep has a colour, under its name."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    (throughput, hits), (first_token, gaps) = figure.subplots(2, 2, sharex=True)
    for index, (name, unsorted) in enumerate(sweeps.items()):
        summaries = sorted(unsorted, key=lambda summary: summary.load)
        color = f"C{index}"
        _draw(throughput, summaries, "output_tokens_per_second", 1, f"{color}o-", name)
        _draw(hits, summaries, "hit_rate", 100, f"{color}o-", "actual")
        _draw(hits, summaries, "possible_hit_rate", 100, f"{color}x--", "possible")
        _draw(first_token, summaries, "first_token_median", 1e3, f"{color}o-", "median")
        _draw(first_token, summaries, "first_token_p99", 1e3, f"{color}x--", "99th percentile")
        _draw(gaps, summaries, "gap_median", 1e3, f"{color}o-", "median")
        _draw(gaps, summaries, "gap_p99", 1e3, f"{color}x--", "99th percentile")
        for summary in summaries:
            if summary.failed:
                point = (summary.load, summary.output_tokens_per_second)
                throughput.annotate(f"{summary.failed} failed", point, color="red", ha="right")

    throughput.set(ylabel="output tokens/s", xlim=0, ylim=0)
    # Shared histories keep the rate high, and a narrower axis would magnify its noise.
    hits.set(ylabel="hit rate, %", ylim=(min(90, hits.get_ylim()[0]), 100))
    load_label = "offered load, requests/s"
    first_token.set(ylabel="time to first token, ms", xlabel=load_label, ylim=0)
    gaps.set(ylabel="time between tokens, ms", xlabel=load_label, ylim=0)
    throughput.legend()
    for axes in (hits, first_token, gaps):
        axes.legend(handles=axes.lines[:2])  # The first sweep's lines explain the two styles.
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def _draw(
    axes: Axes, summaries: list[Summary], field: str, factor: float, style: str, label: str
) -> None:
    values = [getattr(summary, field) for summary in summaries]
    scaled = [math.nan if value is None else value * factor for value in values]
    axes.plot([summary.load for summary in summaries], scaled, style, label=label)
