"""Draws several runs of the serving benchmark together, each named after its file.

minidsv4 bench --cases serving --output after.json
python benchmarks/plot_serving.py serving.png before.json after.json
"""

from plot_inputs import read_plot_inputs

from minidsv4.bench.serving.load import Summary
from minidsv4.bench.serving.plot import plot_sweeps


def main() -> None:
    inputs = read_plot_inputs(__doc__, case="serving")
    sweeps = {
        name: [Summary(**point["figures"]) for point in points]
        for name, points in inputs.points.items()
    }
    plot_sweeps(sweeps, inputs.title, inputs.image)


if __name__ == "__main__":
    main()
