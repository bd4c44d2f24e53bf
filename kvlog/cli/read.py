"""`kvlog read`."""

import contextlib
import datetime
from typing import Annotated

import typer

from kvlog import Batch, Log, ReadMarker
from kvlog.cli import stopping, terminal
from kvlog.cli.arguments import Location, LogName, existing_log
from kvlog.cli.printer import Printer
from kvlog.cli.times import parse_time
from kvlog.log import handle_of
from kvlog_readers.callbacks import Callback

_OUTPUT_CHECK_SECONDS = 0.2


def read(
    location: Location,
    log: LogName,
    marker: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Save the place under this name, and resume from it."),
    ] = None,
    since: Annotated[
        datetime.datetime | None,
        typer.Option(
            metavar="TIME",
            parser=parse_time,
            help="Start at a time such as 2026-03-01, 14:30 or 15m, unless the marker exists.",
        ),
    ] = None,
    until: Annotated[
        datetime.datetime | None,
        typer.Option(metavar="TIME", parser=parse_time, help="Stop before this time."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing messages as they come.")
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print each message as JSON, with all its fields.")
    ] = False,
) -> None:
    """Print a log's messages, one a line."""
    if follow and until:
        raise typer.BadParameter("give --follow or --until, not both")
    if since and until and since > until:
        raise typer.BadParameter("--since is later than --until")
    start = _start(marker, since)
    printer = Printer(json=json)
    with (
        contextlib.suppress(terminal.OutputClosed),
        existing_log(location, log, read_only=marker is None) as opened,
    ):
        if follow:
            _follow(opened, start, printer)
        elif marker is not None:
            _drain(opened, start, until, printer)
        elif len(handle_of(opened).use().source.lanes) > 1:
            printer.read_all(opened.read(since, until))
        else:
            for batch in opened.read_batches(since, until):
                printer.read_batch(batch)


def _start(marker: str | None, since: datetime.datetime | None) -> ReadMarker:
    if marker is None:
        return ReadMarker.from_time(since) if since else ReadMarker.from_start()
    if since:
        return ReadMarker.from_identifier_or_time(marker, since)
    return ReadMarker.from_identifier_or_start(marker)


def _drain(
    log: Log[bytes], marker: ReadMarker, until: datetime.datetime | None, printer: Printer
) -> None:
    def print_batch(messages: Batch[bytes]) -> None:
        stopping.check()  # between batches, so that the next run repeats nothing
        printer.read_batch(messages)

    opened = handle_of(log).use()
    callback = Callback(printer, print_batch, batched=True, update_state=printer.sync)
    drain = opened.new_drain(marker, callback)
    ends = None if until is None else dict(enumerate(log.cursor(until).offsets))
    with stopping.deferred():
        opened.readers.drain(drain, ends)


def _follow(log: Log[bytes], marker: ReadMarker, printer: Printer) -> None:
    sync = printer.sync if marker.identifier else None
    callback = Callback(printer, printer.read_batch, batched=True, update_state=sync)
    subscription = handle_of(log).use().subscribe(marker, [callback], 1, None).subscription
    try:
        while True:
            with contextlib.suppress(TimeoutError):
                return subscription.wait(_OUTPUT_CHECK_SECONDS)
            terminal.check_output_open()  # or `| head` would wait for the next message
    finally:
        # A write to a pipe that nobody empties never returns. Its batch comes again.
        with contextlib.suppress(TimeoutError):
            subscription.close(stopping.GRACE_SECONDS)
