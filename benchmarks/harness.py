"""Cases, the clock, and running contenders in turn."""

import contextlib
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import attrs

from benchmarks.results import RATE, Result, Target

MIB = 1 << 20
QUICK_DIVISOR = 20
CASE_SECONDS = 10
"""A case that has had its least rounds begins no other after this long."""
MOST_ROUNDS = 9

Figures = float | dict[str, float]
"""Messages a second, or several figures by measure."""
Contender = Callable[["Run"], Figures]


class Unavailable(Exception):
    """A case cannot run on this machine, and why."""


@attrs.define
class Run:
    """What one contender gets for one round."""

    folder: Path
    quick: bool
    shared: Path
    """A folder for prepared data, which outlasts the case."""
    server: str | None = None
    seconds: float = 0.0
    """How long the last `timed` block took."""

    @property
    def path(self):
        return str(self.folder / "data")

    def scaled(self, count):
        return max(1, count // QUICK_DIVISOR) if self.quick else count

    def shortened(self, seconds):
        return seconds / 5 if self.quick else seconds

    def settle(self):
        """Leave no garbage and no dirty page for the next timing to pay for."""
        gc.collect()
        os.sync()

    @contextlib.contextmanager
    def timed(self):
        self.settle()
        gc.freeze()  # the collector stays on, but does not walk the benchmark's own data
        try:
            start = time.perf_counter()
            yield
            self.seconds = time.perf_counter() - start
        finally:
            gc.unfreeze()


@attrs.frozen
class Case:
    name: str
    title: str
    contenders: dict[str, Contender]
    targets: list[Target] = attrs.Factory(list)
    least_rounds: int = 3
    most_rounds: int = MOST_ROUNDS
    server: Callable = lambda folder: contextlib.nullcontext()
    """Gives a context manager that lasts for all rounds, and whose value is `Run.server`."""


def run_case(case: Case, folder: Path, *, rounds: int | None = None, quick: bool) -> Result:
    """Every contender runs once in each round, and each round starts with the next of them."""
    end = time.monotonic() + CASE_SECONDS
    names = list(case.contenders)
    samples = defaultdict(lambda: {name: [] for name in names})
    with tempfile.TemporaryDirectory(dir=folder) as home, case.server(Path(home)) as server:
        for round_ in range(rounds or case.most_rounds):
            if not rounds and round_ >= case.least_rounds and time.monotonic() >= end:
                break
            first = round_ % len(names)
            for name in names[first:] + names[:first]:
                with tempfile.TemporaryDirectory(dir=home) as own:
                    try:
                        figures = case.contenders[name](Run(Path(own), quick, folder, server))
                    except Exception as error:
                        error.add_note(f"in case {case.name}, contender {name}")
                        raise
                if not isinstance(figures, dict):
                    figures = {RATE: figures}
                for measure, value in figures.items():
                    samples[measure][name].append(value)
    return Result(case.name, case.title, case.targets, dict(samples))


def start_together(run, pipes):
    """Wait until each child is ready, and send all the time at which they start."""
    for pipe in pipes:
        pipe.recv()
    run.settle()
    start = time.monotonic()  # one clock for all processes
    for pipe in pipes:
        pipe.send(start)
    return start


def peak_megabytes():
    """The most memory that this process has had."""
    return (
        int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    )


@contextlib.contextmanager
def child(function, *arguments, python=sys.executable, forked=False):
    """Run `function(pipe, *arguments)` in a new interpreter, and give the pipe's other end.

    Those that are `forked` all descend from one interpreter, which has imported the function.
    """
    context = multiprocessing.get_context("forkserver" if forked else "spawn")
    context.set_forkserver_preload([function.__module__])
    context.set_executable(python)
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()
        ours.close()
    if process.exitcode:
        raise RuntimeError(f"{function.__name__} ended with status {process.exitcode}")
