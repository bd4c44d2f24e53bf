"""Runs code under this kvlog and under its first release, each in a fresh interpreter."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.processes import PRELUDE

FIRST_RELEASE = Path(__file__).parents[2] / ".tools" / "first-release"
MISSING = "the first release is not built; run scripts/get-first-release.sh"


class Release:
    def __init__(self, processes, path=None):
        self._processes = processes
        self._environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
        # Each process checks which one it is, or both sides of a test could be the same code.
        self._prelude = f"{PRELUDE}assert hasattr(LogManager, 'upgrade_log') is {not path}\n"

    def start(self, code, *arguments):
        """A process with three pipes. It is killed when the test ends."""
        command = [sys.executable, "-uP", "-c", self._prelude + textwrap.dedent(code)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*command, *map(str, arguments)], env=self._environment, text=True, **pipes
        )
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        return process

    def run(self, code, *arguments):
        return finish(self.start(code, *arguments))


def finish(process):
    """Close its input, and return the rest of its lines once it has ended well."""
    process.stdin.close()
    out = process.stdout.read()
    assert process.wait(60) == 0, process.stderr.read()
    return out.splitlines()


def next_line(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.rstrip("\n")


@pytest.fixture
def processes():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def old(processes):
    if not FIRST_RELEASE.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)
    return Release(processes, FIRST_RELEASE)


@pytest.fixture
def new(processes):
    return Release(processes)


@pytest.fixture(params=["old to new", "new to old"])
def both(request, old, new):
    return (old, new) if request.param == "old to new" else (new, old)


@pytest.fixture(params=["folder", "nats"])
def location(request, folder):
    return folder if request.param == "folder" else request.getfixturevalue("nats_location")
