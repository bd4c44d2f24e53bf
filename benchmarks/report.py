"""Results as text: Markdown, which also reads well in a terminal."""

from statistics import median

from benchmarks.results import OTHER_TREE, Result, Target, speedups

TIMES = "\N{MULTIPLICATION SIGN}"


def number(value: float) -> str:
    """Three significant digits."""
    value = float(f"{value:.3g}")
    for unit, suffix in ((1e6, " M"), (1e3, " k")):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def spread(values: list[float]) -> str:
    return f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figures(result: Result) -> str:
    """Contenders down the side, unless there are more measures than those."""
    cells = [
        [number(median(values)) + spread(values) for values in samples.values()]
        for samples in result.samples.values()
    ]
    down, across = list(result.samples), list(next(iter(result.samples.values())))
    if len(down) <= len(across):
        down, across, cells = across, down, zip(*cells, strict=True)
    rows = [[name, *row] for name, row in zip(down, cells, strict=True)]
    return f"**{result.title}** (`{result.name}`)\n\n{table(['', *across], rows)}"


def targets(results: list[Result]) -> str:
    rows = []
    for result in results:
        several = len({target.subject for target in result.targets}) > 1
        for target in result.targets:
            ways = [_judged(result, way) for way in (target, target.otherwise) if way]
            goals, values, met = zip(*ways, strict=True)
            rows.append(
                [
                    f"`{result.name}`",
                    target.measure + target.subject.removeprefix("kvlog") * several,
                    ", or ".join(goals),
                    "; ".join(values),
                    "met" if any(met) else "**missed**",
                ]
            )
    return table(["Case", "Measure", "Target", "kvlog", ""], rows)


def _judged(result: Result, target: Target) -> tuple[str, str, bool]:
    verdict = result.judge(target)
    times = TIMES if verdict.peer else ""
    goal = f"{'under ' if target.under else ''}{number(target.bound)}{times} {verdict.peer or ''}"
    return goal.strip(), number(verdict.value) + times + spread(verdict.rounds), verdict.met


def against_other_tree(results: list[Result]) -> str:
    """The target of each figure is to be no worse than on the other tree."""
    rows = []
    for result in results:
        for measure, samples in result.samples.items():
            for name in (name for name in samples if not name.endswith(OTHER_TREE)):
                ours, theirs = samples[name], samples[name + OTHER_TREE]
                rounds = speedups(measure, ours, theirs)
                missed = "**missed**" if max(rounds) < 1 else "missed, but not in every round"
                rows.append(
                    [
                        f"`{result.name}`",
                        measure + name.removeprefix("kvlog"),
                        number(median(ours)),
                        number(median(theirs)),
                        number(median(rounds)) + TIMES + spread(rounds),
                        "met" if median(rounds) >= 1 else missed,
                    ]
                )
    header = ["Case", "Measure", "This tree", "Other tree", "Gain", f"Target: 1{TIMES}"]
    return table(header, rows)
