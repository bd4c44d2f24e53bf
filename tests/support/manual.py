"""Follows the tutorial or a recipe as a reader would, from the text of its page.

- A block after the words "as `NAME`:" is saved as that file, and a linked file of
  examples/recipes is copied.
- A `sh` block starts a server on port 8000, or a follower. One with `pip install` is left out.
- A `console` block has commands after "$ ", each with all that it prints. There, "…" stands for a
  word or part of one. A last line "^C" interrupts the command, and "Killed" expects a SIGKILL.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from kvlog import LogManager
from tests.support.nats_cluster import free_ports
from tests.support.processes import process_group
from tests.support.servers import wait_until_listening
from tests.support.waiting import wait_for

DOCS = Path(__file__).parents[2] / "docs"
_STATUSES = {None: [0], "^C": [0, -signal.SIGINT], "Killed": [-signal.SIGKILL]}
_BLOCK = re.compile(r"(?:\bas\s`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.M | re.S)


def recipes():
    """The text of each recipe, by its heading."""
    sections = re.split(r"^## (.*)\n", (DOCS / "recipes.md").read_text(), flags=re.M)
    return dict(zip(sections[1::2], sections[2::2], strict=True))


def save_files(text, folder):
    for path in re.findall(r"\]\((examples/recipes/[^)]+)\)", text):
        shutil.copy(DOCS / path, folder)
    for name, _, code in _BLOCK.findall(text):
        if name:
            (folder / name).write_text(code)


def follow(text, folder, *, any_order=False):
    """Checks what each command prints, and returns that by command."""
    [port] = free_ports(1)

    def with_port(text):
        return re.sub(r"\b8000\b", str(port), text)

    save_files(text, folder)
    for program in folder.glob("*.py"):
        program.write_text(with_port(program.read_text()))
    printed = {}
    with contextlib.ExitStack() as servers:
        for name, kind, code in _BLOCK.findall(with_port(text)):
            if kind == "console":
                for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.M):
                    printed[command] = _run(command, _lines(shown), folder, any_order)
            elif not name:
                assert kind == "sh", f"the page does not say what to do with:\n{code}"
                if found := re.fullmatch(r"kvlog copy (\S+) (\S+) --follow\n", code):
                    servers.enter_context(_started(code, folder, subprocess.DEVNULL))
                    _wait_for_follower(*(folder / place for place in found.groups()))
                elif "pip install" not in code:
                    wait_until_listening(servers.enter_context(_started(code, folder)), port)
    return printed


def _wait_for_follower(source, destination):
    def state(location):
        with LogManager(location, read_only=True) as manager:
            logs = [manager.open_log(name).status() for name in manager.log_names()]
        return {
            (log.name, marker): (log.appended, log.markers[marker].lag if marker else 0)
            for log in logs
            for marker in ("", *log.markers)
        }

    def has_caught_up():
        theirs, ours = state(source), state(destination)
        holds = [key for key in theirs if key[1].endswith("(kvlog copy)")]
        return ours and not any(theirs.pop(key)[1] for key in holds) and theirs == ours

    wait_for(has_caught_up)


def _started(command, folder, output=None):
    variables = {
        **{name: value for name, value in os.environ.items() if not name.startswith("SHOP_")},
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "PYTHONUNBUFFERED": "1",  # as on a terminal
        "COLUMNS": "100",
        "no_proxy": "*",
        "UVICORN_TIMEOUT_WORKER_HEALTHCHECK": "60",  # a busy machine starts workers slowly
    }
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    arguments = ["bash", "-o", "pipefail", "-c", command.strip()]
    return process_group(arguments, cwd=folder, env=variables, **streams)


def _run(command, shown, folder, any_order):
    ending = shown.pop() if shown[-1:] in (["^C"], ["Killed"]) else None
    with tempfile.NamedTemporaryFile() as output, _started(command, folder, output) as process:
        path = Path(output.name)
        if ending == "^C":
            wait_for(lambda: _count_lines(path) >= len(shown) or process.poll() is not None)
            assert process.poll() is None, f"`{command}` has ended:\n{path.read_text()}"
            os.killpg(process.pid, signal.SIGINT)
        status, printed = process.wait(60), _lines(path.read_text())
    report = "\n".join([f"`{command}` ended with {status}, and printed:", *printed])
    if " | " in command and status == 128 + signal.SIGINT:  # how bash reports a member's death
        status = -signal.SIGINT
    assert status in _STATUSES[ending], report
    arrange = sorted if any_order else list
    pattern = re.escape("\n".join(arrange(shown))).replace("…", r"\S+")
    assert re.fullmatch(pattern, "\n".join(arrange(printed))), report
    return printed


def _count_lines(path):
    """Only those that are finished."""
    return len(_lines(path.read_text().rpartition("\n")[0]))


def _lines(text):
    """Without blank lines, or the padding of a table's columns."""
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]
