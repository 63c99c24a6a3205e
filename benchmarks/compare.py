"""Two result files side by side, as a Markdown table: what an option or a change costs.

minidsv4 bench --no-floors --output default.json
minidsv4 bench --no-floors --batch-invariant --output invariant.json
python benchmarks/compare.py default.json invariant.json
"""

import argparse
import json
from pathlib import Path


def read_seconds(path: Path) -> dict[tuple[str, str], float]:
    """By case and name."""
    measurements = json.loads(path.read_text())["measurements"]
    return {(point["case"], point["name"]): point["seconds"] for point in measurements}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("baseline", type=Path, help="from `minidsv4 bench --output`")
    parser.add_argument("other", type=Path)
    args = parser.parse_args()
    baseline = read_seconds(args.baseline)
    other = read_seconds(args.other)
    print(f"| case | | {args.baseline.stem}, ms | {args.other.stem}, ms | change |")
    print("|---|---|---|---|---|")
    for (case, name), before in baseline.items():
        after = other.get((case, name))
        if after is not None:
            times = f"{before * 1e3:.2f} | {after * 1e3:.2f}"
            print(f"| {case} | {name} | {times} | {after / before - 1:+.1%} |")


if __name__ == "__main__":
    main()
