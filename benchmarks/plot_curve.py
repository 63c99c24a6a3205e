"""Draws the benchmark's curve: minidsv4 bench --cases curve | python benchmarks/plot_curve.py docs/throughput.png"""

import re
import sys

import matplotlib.pyplot as plt

text = sys.stdin.read()
points = [
    tuple(map(int, found))
    for found in re.findall(r"batch (\d+) .* (\d+) tokens/s each, (\d+) in all", text)
]
figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
axes.plot([each for _, each, _ in points], [total for _, _, total in points], "o-")
for batch, each, total in points:
    axes.annotate(f"batch {batch}", (each, total), xytext=(6, 4), textcoords="offset points")
axes.set(
    xlabel="tokens/s for each request",
    ylabel="tokens/s in all",
    title=re.findall(r"(.*): .* TB/s", text)[0],
)
axes.margins(0.15)
axes.set(xlim=0, ylim=0)
axes.grid(alpha=0.3)
figure.savefig(sys.argv[1], dpi=110)
