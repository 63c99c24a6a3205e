"""Draws a prefill's time against its rows, with a line for each file, named after the file.

minidsv4 bench --cases rows --output after.json
python benchmarks/plot_rows.py rows.png before.json after.json
"""

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from plot_inputs import read_plot_inputs


def main() -> None:
    inputs = read_plot_inputs(__doc__, case="rows")
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    # A cliff at a few hundred rows shows on the logarithmic axes, and the slope on the linear ones.
    log_axes, linear_axes = figure.subplots(1, 2)
    for name, points in inputs.points.items():
        rows = [point["figures"]["rows"] for point in points]
        milliseconds = [point["seconds"] * 1e3 for point in points]
        for axes in (log_axes, linear_axes):
            axes.plot(rows, milliseconds, "o-", markersize=3, label=name)

    log_axes.set(xscale="log", yscale="log")
    log_axes.xaxis.set_major_formatter("{x:,g}")
    log_axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    log_axes.yaxis.set_major_formatter("{x:,g}")
    log_axes.minorticks_off()
    linear_axes.set(xlim=0, ylim=0)
    for axes in (log_axes, linear_axes):
        axes.set(xlabel="rows in the step", ylabel="ms")
        axes.grid(alpha=0.3)
    log_axes.legend()
    figure.suptitle(inputs.title)
    figure.savefig(inputs.image, dpi=110)


if __name__ == "__main__":
    main()
