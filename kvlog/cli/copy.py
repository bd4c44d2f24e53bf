"""`kvlog copy`."""

import os
from typing import Annotated

import typer

import kvlog
from kvlog.cli import stopping
from kvlog.cli.arguments import AnyLog, check_new_name, existing, location_argument
from kvlog.cli.progress import Show, progress_bar
from kvlog.cli.terminal import STDERR, complain, counted, say
from kvlog_store.clock import Deadline

_LINE_SECONDS = 10.0


def copy(
    source: Annotated[str, location_argument("SOURCE", "A location; it may be in use.")],
    destination: Annotated[str, location_argument("DESTINATION", "Another location.")],
    log: AnyLog = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep the copy current, until it is stopped.")
    ] = False,
    rename: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="The log's name in the destination.")
    ] = None,
) -> None:
    """Copy logs with their markers. A second run copies only what is missing.

    The exit status is 1 if a log could not be copied, or if messages left the source before they
    were copied.
    """
    if rename is not None and log is None:
        raise typer.BadParameter("--as needs the name of the log to copy")
    if rename is not None:
        check_new_name(rename)
    report = (_follow if follow else _once)(source, destination, log, rename)
    for copied in report.logs:
        if copied.error and not copied.messages:
            say(f"{copied.name}: NOT COPIED")  # the warning has said why
            continue
        done = f"{counted(copied.messages, 'message')} and {counted(len(copied.markers), 'marker')}"
        say(f"{copied.name}: copied {done}{', but is NOT UP TO DATE' * bool(copied.error)}")
        for note in copied.notes:
            say(f"  {note}")
        if not copied.keeps_cursors:
            say("  the source's cursors will hold there once you close the log and copy again")
    raise typer.Exit(0 if report.ok else 1)


def _once(source: str, destination: str, log: str | None, rename: str | None) -> kvlog.CopyReport:
    try:
        with stopping.deferred(), progress_bar() as show:

            def on_progress(now: kvlog.CopyProgress) -> None:
                stopping.check()
                show(f"{now.log}: {now.done:,} of {now.total:,}", now.done, now.total)

            return kvlog.copy(
                existing(source), destination, log, progress=on_progress, rename=rename
            )
    except stopping.Stopped as stop:
        complain(f"{stop}; run it again to finish the copy")
        raise


def _follow(source: str, destination: str, log: str | None, rename: str | None) -> kvlog.CopyReport:
    stopping.instead((stop := _Stop()).set)
    with progress_bar() as show:
        lag = _Lag(show if os.isatty(STDERR) else None)
        return kvlog.copy(source, destination, log, progress=lag.tell, rename=rename, stop=stop)


class _Stop:
    """A `threading.Event` has a lock, which a signal's handler must not take."""

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set


class _Lag:
    """Shows all the logs as one: on a terminal at once, and otherwise in a line now and then."""

    def __init__(self, show: Show | None) -> None:
        self._show = show
        self._logs: dict[str, kvlog.CopyProgress] = {}
        self._due, self._line = Deadline(0), ""

    def tell(self, now: kvlog.CopyProgress) -> None:
        self._logs[now.log] = now
        if not self._due.passed():
            return
        logs = self._logs.values()
        done, total = sum(each.done for each in logs), sum(each.total for each in logs)
        lag = max(each.lag for each in logs)
        line = f"copied {counted(done, 'message')}; {total - done:,} behind, lag {lag:.1f}s"
        if self._show:
            self._show(line, done, total)
            self._due = Deadline(0.1)
        elif line != self._line:
            say(line)
            self._due, self._line = Deadline(_LINE_SECONDS if self._line else 1), line
