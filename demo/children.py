"""Processes that report to the demo, and do not outlive it."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import attrs

from kvlog import KvlogError


class DemoError(Exception):
    pass


@attrs.frozen
class Child:
    process: BaseProcess
    pipe: Connection

    def report(self) -> Any:
        try:
            report = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            report = DemoError(f"process {self.process.pid} ended unexpectedly")
        if isinstance(report, DemoError):
            raise report
        return report


@contextlib.contextmanager
def child(role: Callable[..., None], *arguments: object, fork: bool = False) -> Iterator[Child]:
    """Run `role(pipe, *arguments)`. If the block raises, the process is killed."""
    context = multiprocessing.get_context("fork") if fork else multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(role, theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield Child(process, ours)
        process.join()
    finally:
        process.kill()
        process.join()
        ours.close()


def _run(role: Callable[..., None], parent: Connection, *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    try:
        role(parent, *arguments)
    except (KvlogError, OSError) as error:
        parent.send(DemoError(str(error)))
