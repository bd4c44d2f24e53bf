import re
import shlex
import sqlite3
from pathlib import Path

import pytest
import typer

from kvlog import LogManager, Outbox, ReadMarker
from kvlog.cli.app import app

NEEDING_MORE = "serve", "passwd", "work", "markers skip"
"""Their examples would wait, or need a failing message."""


def paths_of(command, path=()):
    yield " ".join(path)
    for name, inner in getattr(command, "commands", {}).items():
        yield from paths_of(inner, (*path, name))


@pytest.fixture
def _what_the_examples_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LogManager("data") as manager:
        manager.open_log("prices", compact=True)
        manager.open_log("orders").drain(ReadMarker.from_identifier_or_start("billing"), print)
    Path("march.jsonl").write_text('{"user": {"id": 7}}\n')
    database = sqlite3.connect("shop.db")
    Outbox(database)
    database.close()


@pytest.mark.usefixtures("_what_the_examples_name")
@pytest.mark.parametrize("path", list(paths_of(typer.main.get_command(app))))
def test_help_has_no_python_type_and_its_examples_run(cli, path):
    text = cli(*path.split(), "--help").text
    assert not re.search(r"[<{]|\b(str|int|float|bool|None|True|False)\b", text)
    examples = re.split(r"\nExamples?:\n", text)[1].splitlines()
    assert examples
    for example in examples:
        assert f"kvlog {path}" in example
        for program, *arguments in map(shlex.split, example.split("|")):
            if program == "kvlog":
                cli(*arguments, *["--help"] * (path in NEEDING_MORE))
