"""Results as text: Markdown, which also reads well in a terminal."""

from statistics import median

BEGIN, END = "<!-- results: begin -->", "<!-- results: end -->"
TIMES = "\N{MULTIPLICATION SIGN}"


def number(value):
    """Three significant digits."""
    value = float(f"{value:.3g}")
    for unit, suffix in ((1e6, " M"), (1e3, " k")):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def _spread(values):
    return f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""


def _table(header, rows):
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figures(result):
    """Contenders down the side, unless there are more measures than those."""
    cells = [
        [number(median(values)) + _spread(values) for values in samples.values()]
        for samples in result.samples.values()
    ]
    down, across = list(result.samples), list(next(iter(result.samples.values())))
    if len(down) <= len(across):
        down, across, cells = across, down, zip(*cells, strict=True)
    rows = [[name, *row] for name, row in zip(down, cells, strict=True)]
    return f"**{result.title}** (`{result.name}`)\n\n{_table(['', *across], rows)}"


def targets(results):
    rows = []
    for result in results:
        several = len({target.subject for target in result.targets}) > 1
        for target in result.targets:
            verdict = result.judge(target)
            times = TIMES if verdict.peer else ""
            goal = f"{'under ' if target.under else ''}{target.bound:g}{times} {verdict.peer or ''}"
            rows.append(
                [
                    f"`{result.name}`",
                    target.measure + target.subject.removeprefix("kvlog") * several,
                    goal.strip(),
                    number(verdict.value) + times + _spread(verdict.rounds),
                    "met" if verdict.met else "**missed**",
                ]
            )
    return _table(["Case", "Measure", "Target", "kvlog", ""], rows)


def page_part(results, machine, left_out, chart):
    picture = f"![kvlog's rate over that of the fastest rival, in each case]({chart})"
    parts = [machine, picture, "### Targets", targets(results), *left_out, "### Figures"]
    return "\n\n".join([*parts, *map(figures, results)])


def replace_part(page, part):
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"the page needs {BEGIN} and then {END}")
    return f"{before}{BEGIN}\n\n{part}\n\n{END}{after}"
