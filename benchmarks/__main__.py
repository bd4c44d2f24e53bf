"""Measure kvlog beside its rivals, and say which targets are met."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import chart, machine, report
from benchmarks.cases import CASES
from benchmarks.harness import QUICK_DIVISOR, Unavailable, run_case

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [case.name for case in CASES]
    add = parser.add_argument
    add("--only", nargs="+", choices=names, metavar="NAME", help=f"of: {', '.join(names)}")
    add("--rounds", type=int, metavar="N", help="default: 9, and fewer for the long cases")
    add("--quick", action="store_true", help=f"one round, 1/{QUICK_DIVISOR} of the messages")
    add("--folder", type=Path, default="/var/tmp", help="on the disk to measure (%(default)s)")
    add("--write", action="store_true", help=f"update {PAGE.name} and {CHART.name} in docs/")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it needs Linux, where a sync means the same to every contender")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.write and (options.only or options.quick):
        parser.error("--write needs a full run, without --only or --quick")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if machine.file_system(options.folder) in ("tmpfs", "ramfs", "devtmpfs"):
        parser.error(f"{options.folder} is in memory; give a --folder on a disk")
    return options


def main():
    options = parse()
    hardware = machine.describe(options.folder)
    print(hardware, end="\n\n")
    if options.quick:
        print(
            f"A quick run: counts are 1/{QUICK_DIVISOR} of the real ones, so figures mean little.\n"
        )
    results, left_out = [], []
    with tempfile.TemporaryDirectory(prefix="kvlog-bench-", dir=options.folder) as folder:
        for case in CASES:
            if options.only and case.name not in options.only:
                continue
            rounds = options.rounds or (1 if options.quick else None)
            start = time.monotonic()
            try:
                results.append(run_case(case, folder, rounds=rounds, quick=options.quick))
            except Unavailable as reason:
                left_out.append(f"`{case.name}` was left out: {reason}.")
                continue
            print(report.figures(results[-1]))
            print(f"rounds: {rounds}, in {time.monotonic() - start:.1f} s\n", flush=True)
    print(report.targets(results), *left_out, sep="\n\n")
    if options.write:
        part = report.page_part(results, hardware, left_out, CHART.name)
        PAGE.write_text(report.replace_part(PAGE.read_text("utf-8"), part), "utf-8")
        chart.draw(results, CHART)


if __name__ == "__main__":
    main()
