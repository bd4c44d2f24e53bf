import contextlib
import subprocess
import sys
import textwrap

PRELUDE = "import os, signal, sys, time\nfrom kvlog import *\n"


def _command(code, args):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]


def run(code, *args, status=0):
    """Run `code` in a new interpreter that has kvlog's names, and return how that went."""
    done = subprocess.run(_command(code, args), capture_output=True, text=True, timeout=100)
    assert done.returncode == status, done.stderr
    return done


@contextlib.contextmanager
def running(code, *args):
    """The same in the background, with pipes for its input and output. It is killed at the end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(_command(code, args), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
