"""One bar for each figure that a rival has too. Right of the line, kvlog wins."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import TIMES, number
from benchmarks.results import Result

WIN, LOSS, INK, FAINT = "#2a78c2", "#d9730d", "#1f2328", "#d8dee4"


def draw(results: list[Result], path: Path) -> None:
    rows = [each for result in results for each in result.comparisons()]
    ratios = [1, *(ratio for each in rows for ratio in each.rounds)]
    # Its own white ground keeps it readable on a dark page.
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained", facecolor="white")
    figure.suptitle("kvlog's speed over that of the fastest rival", color=INK, weight="bold")
    axes = figure.subplots()
    axes.set_xscale("log")
    for row, each in enumerate(rows):
        color = LOSS if each.speedup < 1 else WIN
        axes.barh(row, each.speedup - 1, left=1, height=0.62, color=color)
        axes.hlines(row, min(each.rounds), max(each.rounds), color=INK, linewidth=0.9)
    ticks = [0.001, 0.01, 0.1, 1, 10, 100, 1000]
    axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    axes.set_xlim(min(ratios) / 1.3, max(ratios) * 1.3)
    axes.set_xlabel(
        "Left of the line, kvlog is slower.\nBars are medians; whiskers span the rounds."
    )
    axes.set_yticks(range(len(rows)), [each.label.replace("`", "") for each in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color=INK, linewidth=1)
    axes.grid(axis="x", color=FAINT)
    axes.set_axisbelow(True)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(rows)), [f"{number(r.speedup)}{TIMES} {r.best}" for r in rows])
    for side in (axes, right):
        side.spines[:].set_visible(False)
        side.tick_params(which="both", length=0, labelcolor=INK)
    axes.minorticks_off()
    with matplotlib.rc_context({"svg.hashsalt": "kvlog"}):  # equal figures give an equal file
        figure.savefig(path, dpi=110, metadata={"Date": None})
