"""Measure kvlog beside its rivals, and say which targets are met."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import machine, page, report, trees
from benchmarks.cases import CASES
from benchmarks.harness import MOST_ROUNDS, QUICK_DIVISOR, Case, Unavailable, run_case
from benchmarks.results import Result
from benchmarks.saved import SavedRun

NO_SLOWER = (
    "More targets are judged by --against: logs that use no lookup, condition or compression are "
    "no slower than before those came, `tasks` and `append` are no slower than with a buffer by "
    "default, and uncompiled code is no slower than the first release."
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [case.name for case in CASES]
    add = parser.add_argument
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"of: {', '.join(names)}")
    add("--rounds", type=int, metavar="N", help=f"default: up to {MOST_ROUNDS}, as time allows")
    add("--quick", action="store_true", help=f"one round, 1/{QUICK_DIVISOR} of the messages")
    add("--folder", type=Path, default="/var/tmp", help="on the disk to measure (%(default)s)")
    add(
        "--samples",
        type=Path,
        metavar="FILE",
        help="save here after each case; without --only, run just the cases that it lacks",
    )
    add(
        "--write",
        nargs="?",
        type=Path,
        const=trees.THIS,
        metavar="TREE",
        help=f"update {', '.join(page.PAGES)} and the chart, here or in a copy of them",
    )
    add(
        "--against",
        type=Path,
        metavar="TREE",
        help="compare with the kvlog of another checkout, and not with rivals",
    )
    return parser


def plan(options: argparse.Namespace) -> tuple[SavedRun, list[Case]]:
    """The run so far, and the cases to add to it. Whatever would fail at the end is refused now."""
    if sys.platform != "linux":
        raise ValueError("it needs Linux, where a sync means the same to every contender")
    if options.rounds is not None and options.rounds < 1:
        raise ValueError("--rounds must be at least 1")
    if not options.folder.is_dir():
        raise ValueError(f"{options.folder} is not a folder")
    if machine.file_system(options.folder) in ("tmpfs", "ramfs", "devtmpfs"):
        raise ValueError(f"{options.folder} is in memory; give a --folder on a disk")
    if options.against:
        if options.samples or options.write:
            raise ValueError("--against goes with neither --samples nor --write")
        trees.packages_in(options.against)
    fresh = saved = SavedRun(machine.describe(options.folder), options.quick)
    if options.samples and options.samples.exists():
        saved = SavedRun.load(options.samples)
    lacking = [case.name for case in CASES if not (saved.has(case) or case.name in saved.left_out)]
    cases = [case for case in CASES if case.name in (options.only or lacking)]
    if cases and saved.quick != fresh.quick:
        raise ValueError(f"{options.samples} cannot mix the samples of quick and full runs")
    if cases and saved.machine != fresh.machine:
        raise ValueError(f"{options.samples} is of another set-up: {saved.machine}")
    if options.write:
        if rest := [name for name in lacking if name not in (options.only or lacking)]:
            raise ValueError(f"--write needs the samples of every case, and lacks {' '.join(rest)}")
        if saved.quick and options.write.resolve() == trees.THIS:
            raise ValueError("a quick run may only be written to a copy of the pages")
        for name in page.PAGES:
            page.replace_part((options.write / name).read_text("utf-8"), "")
    if options.samples and cases:
        saved.save(options.samples)
    return saved, cases


def measure(case: Case, folder: Path, options: argparse.Namespace) -> Result | Unavailable:
    start, rounds = time.monotonic(), options.rounds or (1 if options.quick else None)
    try:
        result = run_case(case, folder, rounds=rounds, quick=options.quick)
    except Unavailable as reason:
        print(f"`{case.name}` cannot run: {reason}.\n", flush=True)
        return reason
    print(report.figures(result))
    print(f"rounds: {result.rounds}, in {time.monotonic() - start:.1f} s\n", flush=True)
    return result


def beside_rivals(
    saved: SavedRun, cases: list[Case], folder: Path, options: argparse.Namespace
) -> None:
    for case in cases:
        saved.record(case, measure(case, folder, options))
        if options.samples:
            saved.save(options.samples)
    print(report.targets(saved.results(CASES)), *saved.notes(), NO_SLOWER, sep="\n\n")


def beside_other_tree(cases: list[Case], folder: Path, options: argparse.Namespace) -> None:
    with (
        trees.started(trees.THIS, folder / "this", is_other=False) as this,
        trees.started(options.against, folder / "other", is_other=True) as other,
    ):
        print(f"This tree is {this.description}, and the other is {other.description}.\n")
        outcomes = [measure(trees.paired(case, this, other), folder, options) for case in cases]
    print(report.against_other_tree([each for each in outcomes if isinstance(each, Result)]))
    for case, outcome in zip(cases, outcomes, strict=True):
        if isinstance(outcome, Unavailable):
            print(f"\n`{case.name}` was left out: {outcome}.")


def write_pages(saved: SavedRun, tree: Path) -> None:
    from benchmarks import chart  # matplotlib is slow to import, and only this needs it

    results = saved.results(CASES)
    parts = page.parts(results, saved.machine, saved.notes())
    chart.draw(results, (tree / page.PERFORMANCE).with_name(page.CHART))
    for name, part in parts.items():
        path = tree / name
        path.write_text(page.replace_part(path.read_text("utf-8"), part), "utf-8")


def main() -> None:
    parser, start = make_parser(), time.monotonic()
    options = parser.parse_args()
    try:
        saved, cases = plan(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(saved.machine, end="\n\n")
    if saved.quick:
        print(f"A quick run has 1/{QUICK_DIVISOR} of the messages, so its figures mean little.\n")
    with tempfile.TemporaryDirectory(prefix="kvlog-bench-", dir=options.folder) as folder:
        if options.against:
            beside_other_tree(cases, Path(folder), options)
        else:
            beside_rivals(saved, cases, Path(folder), options)
    if options.write:
        write_pages(saved, options.write)
    print(f"\nThis took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
