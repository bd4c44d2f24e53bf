import contextlib
import os
import subprocess

import pytest

from kvlog.cli.app import run
from tests.cli.verbs import COMMAND, Outcome, Terminal


@pytest.fixture
def cli(capfdbinary):
    """Runs a command in this process. Not with CliRunner: the commands write to descriptors."""

    def cli(*arguments, status=0):
        capfdbinary.readouterr()
        actual = run(list(map(str, arguments)))
        out, err = capfdbinary.readouterr()
        assert actual == status, err
        return Outcome(out, err.decode())

    return cli


@pytest.fixture
def spawn():
    """Starts a command as a process with three pipes. It is killed when the test ends."""
    with contextlib.ExitStack() as running:

        def spawn(*arguments, **streams):
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
            environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
            command = [*COMMAND, *map(str, arguments)]
            process = subprocess.Popen(command, bufsize=0, env=environment, **streams)
            running.enter_context(process)
            running.callback(process.kill)
            return process

        yield spawn


@pytest.fixture
def terminal():
    with contextlib.closing(Terminal()) as terminal:
        yield terminal


@pytest.fixture(params=["folder", "nats"])
def shared_location(request, folder):
    """The locations that processes can share."""
    return folder if request.param == "folder" else request.getfixturevalue("nats_location")


@pytest.fixture
def file_of(tmp_path):
    def file_of(data, name="input"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return file_of
