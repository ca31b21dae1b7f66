"""Draws docs/speed.svg from the table in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[2] / "docs"
COLOURS = {"bfloat16": "#4477aa", "int8_full": "#228833", "int4_mixed": "#ccbb44"}
ROW = re.compile(
    r"^\| `(\w+)` \| (\w+) \| [\d.]+ \| ([^|]+) \| [\d.]+ \| \*\*([\d.]+)\*\* \|", re.M
)

table = (DOCS / "performance.md").read_text().partition("## Against other engines")[2]
workloads, weights, peers, ratios = zip(*ROW.findall(table.partition("\n### ")[0]), strict=True)
peers = [each.partition(",")[0] for each in peers]
labels = map("{}, {}, against {}".format, workloads, weights, peers)

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(8, 0.9 + 0.3 * len(ratios)), layout="constrained")
bars = axes.barh([*labels], [*map(float, ratios)], color=[COLOURS[each] for each in weights])
axes.bar_label(bars, ratios, padding=3)
axes.axvline(1, color="black", linewidth=1, linestyle="--")
axes.invert_yaxis()
axes.margins(x=0.1)
axes.spines[["top", "right"]].set_visible(False)
axes.set_xlabel("Speed over the peer's")
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
