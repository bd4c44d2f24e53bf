import contextlib
import os
import signal
import subprocess
import sys
import textwrap

PRELUDE = "import os, signal, sys, time\nfrom kvlog import *\n"


# As under uWSGI, kvlog then hears nothing of a fork. A real fork in C would do too, but it hangs
# the child whenever another thread is waiting for the interpreter's lock at that moment.
NO_FORK_HOOKS = """\
import concurrent.futures.thread, logging, os, random, threading
os.register_at_fork = lambda **hooks: None
"""


def _command(code, args, fork_hooks, prelude=""):
    prelude += PRELUDE if fork_hooks else NO_FORK_HOOKS + PRELUDE
    return [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]


def run(code, *args, status=0, fork_hooks=True, prelude=""):
    """Run `code` in a new interpreter that has kvlog's names, and return how that went.

    `prelude` runs before kvlog is imported.
    """
    done = subprocess.run(
        _command(code, args, fork_hooks, prelude), capture_output=True, text=True, timeout=100
    )
    assert done.returncode == status, done.stderr
    return done


@contextlib.contextmanager
def running(code, *args, fork_hooks=True):
    """The same in the background, with pipes for its input and output. It is killed at the end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(_command(code, args, fork_hooks), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def process_group(command, **options):
    """Start a program in a group of its own, which is killed at the end if the program still runs.

    Once the program has been waited for, its number may be a stranger's.
    """
    with subprocess.Popen(command, process_group=0, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def start_together(processes):
    """Wait until each has printed a line, and then give each the line that it waits for."""
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
