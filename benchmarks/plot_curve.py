"""Draws throughput against the speed of each request.

minidsv4 bench --cases curve | python benchmarks/plot_curve.py curve.png
"""

import re
import sys

import matplotlib.pyplot as plt

text = sys.stdin.read()
gpu_name = re.findall(r"(.*): .* TB/s", text)[0]
lines = re.findall(r"batch (\d+) .* (\d+) tokens/s each, (\d+) in all", text)
batch_sizes, speeds, throughputs = zip(*(map(int, line) for line in lines), strict=True)

figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
axes.plot(speeds, throughputs, "o-")
for batch_size, *point in zip(batch_sizes, speeds, throughputs, strict=True):
    axes.annotate(f"batch {batch_size}", point, xytext=(6, 4), textcoords="offset points")
axes.set(xlabel="tokens/s for each request", ylabel="tokens/s in all", title=gpu_name)
axes.margins(0.15)
axes.set(xlim=0, ylim=0)
axes.grid(alpha=0.3)
figure.savefig(sys.argv[1], dpi=110)
