"""The command line of the scripts that draw result files of `minidsv4 bench`."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class PlotInputs:
    image: Path  # to write
    title: str
    points: dict[str, list[dict[str, Any]]]  # the case's measurements, by the name of their file


def read_plot_inputs(description: str, case: str) -> PlotInputs:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("image", type=Path)
    parser.add_argument("files", nargs="+", type=Path, help="from `minidsv4 bench --output`")
    args = parser.parse_args()

    points = {}
    titles = []
    for path in args.files:
        results = json.loads(path.read_text())
        points[path.stem] = [point for point in results["measurements"] if point["case"] == case]
        if not points[path.stem]:
            parser.error(f"{path} has no results of `--cases {case}`")
        titles.append(" on ".join(filter(None, [results["model"], results["device"]])))
    return PlotInputs(args.image, "\n".join(dict.fromkeys(titles)), points)
