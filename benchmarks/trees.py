"""Runs the same contenders on this tree's kvlog and on another's, in paired rounds.

Each tree has a process of its own, which runs this benchmark's code on that tree's packages.
This module must not import kvlog, since that process loads it before it has chosen a tree.
"""

import contextlib
import importlib
import importlib.machinery
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import attrs

from benchmarks.data import ReadBackError
from benchmarks.harness import Case, Figures, Run, Unavailable, child
from benchmarks.results import OTHER_TREE, is_kvlog

THIS = Path(__file__).resolve().parents[1]
_PLACES = {"kvlog": ".", "kvlog_store": "store", "kvlog_readers": "readers"}


def packages_in(tree: Path) -> list[Path]:
    """`tree` is a checkout, or a folder that pip has installed kvlog into."""
    found = []
    for name, parent in _PLACES.items():
        places = [p for p in (tree / name, tree / parent / name) if (p / "__init__.py").exists()]
        if not places:
            raise ValueError(f"{tree} has no package {name}")
        found.append(places[0].resolve())
    return found


@attrs.frozen
class Tree:
    pipe: Connection
    folder: Path
    description: str
    is_other: bool

    def measure(self, case: str, contender: str, run: Run) -> Figures:
        self.pipe.send((case, contender, attrs.evolve(run, shared=self.folder)))
        figures, failure = self.pipe.recv()
        if failure is None:
            return figures
        is_wrong_data, last_line, details = failure
        if self.is_other and not is_wrong_data:  # an older tree lacks some of the API
            raise Unavailable(f"the other tree fails with {last_line}")
        raise RuntimeError(f"{self.description} has failed:\n{details}")


@contextlib.contextmanager
def started(tree: Path, folder: Path, *, is_other: bool) -> Iterator[Tree]:
    # Links to the packages alone, so that the tree's own benchmarks and tests stay off the path.
    (links := folder / "packages").mkdir(parents=True)
    for package in packages_in(tree):
        (links / package.name).symlink_to(package)
    # Only a checkout's own interpreter finds its compiled modules.
    own = tree.resolve() / ".venv" / "bin" / "python"
    with child(_serve, links, python=own if is_other and own.exists() else sys.executable) as pipe:
        yield Tree(pipe, folder, f"{tree} ({pipe.recv()})", is_other)
        pipe.send(None)


def paired(case: Case, this: Tree, other: Tree) -> Case:
    """The case with kvlog's contenders only, each beside itself on the other tree."""
    contenders = {}
    for name in filter(is_kvlog, case.contenders):
        contenders[name] = partial(this.measure, case.name, name)
        contenders[name + OTHER_TREE] = partial(other.measure, case.name, name)
    return attrs.evolve(case, contenders=contenders, targets=[])


def _serve(pipe: Connection, links: Path) -> None:
    sys.path.insert(0, str(links))  # the processes that a contender starts inherit this
    cases = {case.name: case for case in importlib.import_module("benchmarks.cases").CASES}
    modules = [module for name, module in sys.modules.items() if name.startswith("kvlog")]
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    compiled = any((module.__file__ or "").endswith(suffixes) for module in modules)
    pipe.send("compiled" if compiled else "not compiled")
    for case, contender, run in iter(pipe.recv, None):
        try:
            pipe.send((cases[case].contenders[contender](run), None))
        except Exception as error:
            is_wrong_data = isinstance(error, ReadBackError)
            pipe.send((None, (is_wrong_data, repr(error), traceback.format_exc())))
