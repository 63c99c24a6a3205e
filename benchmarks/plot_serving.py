"""Draws several runs of the serving benchmark together, each named after its file.

minidsv4 bench --cases serving --output after.json
python benchmarks/plot_serving.py serving.png before.json after.json
"""

import argparse
import json
from pathlib import Path

from minidsv4.bench.serving.load import Summary
from minidsv4.bench.serving.plot import plot_sweeps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("files", nargs="+", type=Path, help="from `minidsv4 bench --output`")
    args = parser.parse_args()

    sweeps = {}
    titles = []
    for path in args.files:
        results = json.loads(path.read_text())
        points = [point for point in results["measurements"] if point["case"] == "serving"]
        if not points:
            parser.error(f"{path} has no results of `--cases serving`")
        sweeps[path.stem] = [Summary(**point["figures"]) for point in points]
        titles.append(" on ".join(filter(None, [results["model"], results["device"]])))
    plot_sweeps(sweeps, "\n".join(dict.fromkeys(titles)), args.image)


if __name__ == "__main__":
    main()
