"""Draw the results that have a target: `python -m benchmarks.chart chart.png results.json...`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def draw(rows, path):
    rows = [row for row in rows if row["target"] and row["ratio"]][::-1]
    figure, axes = plt.subplots(figsize=(10, 0.3 * len(rows) + 1.2), layout="constrained")
    names = [f"{row['work']}  |  {row['side']}" for row in rows]
    colours = ["#2a7ab0" if row["ratio"] >= row["target"] else "#d98324" for row in rows]
    bars = axes.barh(names, [row["ratio"] - 1 for row in rows], left=1, color=colours)
    for bar, row in zip(bars, rows, strict=True):
        right = max(row["ratio"], row["target"], 1) * 1.04
        axes.text(right, bar.get_center()[1], f"{row['ratio']:.2f}x", va="center", size=8)
    axes.scatter([row["target"] for row in rows], names, marker="|", color="black", zorder=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.set_xlabel("the peer's time over fleettrain's; ticks are targets, orange is a miss")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    chart, *results = sys.argv[1:]
    draw([row for path in results for row in json.loads(Path(path).read_text())], chart)
