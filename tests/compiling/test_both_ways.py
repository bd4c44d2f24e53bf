"""Compiled and uncompiled kvlog, side by side."""

import os
import subprocess
import sys

import pytest

from kvlog_store.build import COMPILED


@pytest.fixture(autouse=True)
def compiled_checkout():
    pytest.importorskip("kvlog_build", reason="only a checkout can run both ways")
    if not COMPILED:
        assert os.environ.get("KVLOG_COMPILE") != "1"
        pytest.skip("kvlog is not compiled here")


def python(*arguments, compiled):
    variables = {**os.environ, "KVLOG_COMPILE": str(int(compiled))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True)


def stored(folder, compiled):
    written = python("-m", "tests.compiling.writer", folder, compiled=compiled)
    assert written.stdout == f"{compiled}\n"
    paths = [*folder.rglob("*.dq"), folder / "queue"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_both_write_the_same_bytes(tmp_path):
    compiled, plain = stored(tmp_path / "compiled", True), stored(tmp_path / "plain", False)
    assert len(compiled) > 8
    assert compiled.keys() == plain.keys()
    assert [name for name in compiled if compiled[name] != plain[name]] == []


def test_the_version_says_which_beside_its_usual_output():
    compiled, plain = (python("-m", "kvlog", "--version", compiled=way) for way in (True, False))
    assert compiled.stdout == plain.stdout
    assert len(compiled.stdout.split()) == 2
    assert compiled.stderr == "kvlog: compiled\n"
    assert plain.stderr.startswith("kvlog: not compiled")
