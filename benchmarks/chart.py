"""One bar for each rate that a rival has too: right of the line kvlog wins, left of it it loses."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import TIMES, number
from benchmarks.results import RATE, READS, WRITES

WIN, LOSS, INK, FAINT = "#2a78c2", "#d9730d", "#1f2328", "#d8dee4"
SUFFIX = {RATE: "", WRITES: " (write)", READS: " (read)"}


def draw(results, path):
    rows = [
        (result.title.replace("`", "") + SUFFIX[measure], verdict)
        for result in results
        for measure, verdict in result.against_best_rival().items()
    ]
    ratios = [1, *(ratio for _, verdict in rows for ratio in verdict.rounds)]
    # Its own white ground keeps it readable on a dark page.
    figure = Figure(figsize=(9, 1.1 + 0.3 * len(rows)), layout="constrained", facecolor="white")
    figure.suptitle("kvlog's rate over that of the fastest rival", color=INK, weight="bold")
    axes = figure.subplots()
    axes.set_xscale("log")
    for row, (_, verdict) in enumerate(rows):
        axes.barh(row, verdict.value - 1, left=1, height=0.62, color=WIN if verdict.met else LOSS)
        axes.hlines(row, min(verdict.rounds), max(verdict.rounds), color=INK, linewidth=0.9)
    ticks = [0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100]
    axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    axes.set_xlim(min(ratios) / 1.3, max(ratios) * 1.3)
    axes.set_xlabel(
        "Left of the line, kvlog is slower.\nBars are medians; whiskers span the rounds."
    )
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color=INK, linewidth=1)
    axes.grid(axis="x", color=FAINT)
    axes.set_axisbelow(True)
    right = axes.secondary_yaxis("right")
    right.set_yticks(range(len(rows)), [f"{number(v.value)}{TIMES} {v.peer}" for _, v in rows])
    for side in (axes, right):
        side.spines[:].set_visible(False)
        side.tick_params(which="both", length=0, labelcolor=INK)
    axes.minorticks_off()
    with matplotlib.rc_context({"svg.hashsalt": "kvlog"}):  # equal figures give an equal file
        figure.savefig(path, dpi=110, metadata={"Date": None})
