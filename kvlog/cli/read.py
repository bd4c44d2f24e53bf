"""`kvlog read`."""

import contextlib
import datetime
import itertools
from typing import Annotated

import typer

from kvlog import Batch, ConfigError, Cursor, LaneLostError, ReadMarker
from kvlog.cli import stopping, terminal
from kvlog.cli.arguments import (
    KeyBase64,
    Location,
    LogName,
    chosen_key,
    existing_log,
    parse_count,
    parse_time,
    stored_options,
)
from kvlog.cli.printer import Printer
from kvlog.cli.selection import Selection
from kvlog.log import handle_of
from kvlog.options import MAX_LANES
from kvlog_readers.callbacks import Callback
from kvlog_store.errors import StoreBusyError, marker_not_found
from kvlog_store.records import Provisional

_OUTPUT_CHECK_SECONDS = 0.2
_POLL_MESSAGES = 10_000


def _parse_cursor(typed: str) -> Cursor:
    try:
        return Cursor.parse(typed)
    except ConfigError as error:
        raise typer.BadParameter(f"{error}; --show-cursor prints cursors") from None


def _parse_partition(typed: str) -> int:
    if (number := parse_count(typed)) >= MAX_LANES:
        raise typer.BadParameter(
            f"a log's partitions are numbered from 0 to {MAX_LANES - 1} at most"
        )
    return number


def read(
    location: Location,
    log: LogName,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Only this key's messages.")
    ] = None,
    key_base64: KeyBase64 = None,
    partition: Annotated[
        list[int] | None,
        typer.Option(
            metavar="N", parser=_parse_partition, help="Only this partition. It may be repeated."
        ),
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
    after: Annotated[
        Cursor | None,
        typer.Option(
            metavar="CURSOR",
            parser=_parse_cursor,
            help="Start at this cursor, unless the marker exists.",
        ),
    ] = None,
    last: Annotated[
        int | None, typer.Option(metavar="N", parser=parse_count, help="Only the last N messages.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", parser=parse_count, help="Stop after N messages.")
    ] = None,
    marker: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Save the place under this name, and resume from it."),
    ] = None,
    peek: Annotated[
        bool, typer.Option("--peek", help="Read from the marker without moving it.")
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing messages as they come.")
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print each message as JSON, with all its fields.")
    ] = False,
    json_values: Annotated[
        bool,
        typer.Option(
            "--json-values", help="Like --json, but give a JSON content as JSON, in 'value'."
        ),
    ] = False,
    show_cursor: Annotated[
        bool,
        typer.Option("--show-cursor", help="Print JSON, with the cursor after each message."),
    ] = False,
) -> None:
    """Print a log's messages, one a line."""
    chosen = chosen_key(key, key_base64)
    moved = None if peek else marker
    if follow and until:
        raise typer.BadParameter("give --follow or --until, not both")
    if since and until and since > until:
        raise typer.BadParameter("--since is later than --until")
    if peek and marker is None:
        raise typer.BadParameter("--peek reads from a marker, so it needs --marker NAME")
    if moved is not None and (chosen is not None or last is not None):
        raise typer.BadParameter(
            "with --key or --last, the marker would pass messages that are not printed; add --peek"
        )
    if moved is not None and show_cursor:
        raise typer.BadParameter("a marker keeps its own place; add --peek to see its cursors")
    printer = Printer(
        "json-values" if json_values else "json" if json or show_cursor else "contents",
        moves_marker=moved is not None,
    )
    with (
        contextlib.suppress(terminal.OutputClosed),
        existing_log(location, log, read_only=moved is None, partitions=partition) as opened,
    ):
        shape = stored_options(opened)
        waits = follow and isinstance(shape, Provisional)
        if partition and max(partition) >= (count := shape.partitions) and not waits:
            raise ConfigError(
                f"log {log!r} has the partitions 0 to {count - 1}, and no {max(partition)}"
            )
        wanted = Selection(log=opened, since=since, until=until, after=after, key=chosen, last=last)
        if moved is not None:
            _read_and_move(wanted, moved, limit, follow, printer)
            return
        if marker is not None:
            if not (unread := wanted.unread_by(marker)):
                missing = marker_not_found(marker, opened.marker_names())
                terminal.complain(f"warning: {missing}; this is what a new one would read")
            wanted = unread or wanted
        if show_cursor:
            printer.cursor = wanted.start()
        _read_only(wanted, limit, follow, printer)


def _read_only(wanted: Selection, limit: int | None, follow: bool, printer: Printer) -> None:
    log = wanted.log
    whole = (wanted.key, wanted.last, wanted.marker, limit) == (None,) * 4
    if follow:
        end = log.cursor("end")
        if handle_of(log).use().source.lanes:  # a provisional log may not have them yet
            ends = dict(enumerate(end.offsets))
            stored = (m for m in wanted.messages() if (m.offset or 0) < ends.get(m.lane, 0))
            printer.read_all(itertools.islice(stored, limit))
        _follow(wanted, ReadMarker.from_cursor(end), limit, printer)
    elif whole and len(handle_of(log).use().source.lanes) == 1:  # the same, but faster
        for batch in log.read_batches(wanted.since, wanted.until, after=wanted.after):
            printer.read_batch(batch)
    else:
        printer.read_all(itertools.islice(wanted.messages(), limit))


def _read_and_move(
    wanted: Selection, name: str, limit: int | None, follow: bool, printer: Printer
) -> None:
    def print_batch(messages: Batch[bytes]) -> None:
        stopping.check()  # between batches, so that the next run repeats nothing
        printer.read_batch(messages)

    marker = _named_marker(wanted, name)
    if follow:
        _follow(wanted, marker, limit, printer)
        return
    opened, ends = handle_of(wanted.log).use(), wanted.ends_for(name, limit)
    callback = Callback(printer, print_batch, batched=True, update_state=printer.sync)
    drain = opened.new_drain(marker, callback)
    with stopping.deferred():
        opened.readers.drain(drain, ends)


def _named_marker(wanted: Selection, name: str) -> ReadMarker:
    if wanted.after:
        return ReadMarker.from_identifier_or_cursor(name, wanted.start())
    if wanted.since:
        return ReadMarker.from_identifier_or_time(name, wanted.since)
    return ReadMarker.from_identifier_or_start(name)


def _follow(wanted: Selection, marker: ReadMarker, limit: int | None, printer: Printer) -> None:
    with wanted.log.consumer(marker) as consumer, stopping.deferred():
        while limit is None or printer.count < limit:
            stopping.check()  # after a commit, so that the next run repeats nothing
            terminal.check_output_open()  # or `| head` would wait for the next message
            room = _POLL_MESSAGES if limit is None else min(_POLL_MESSAGES, limit - printer.count)
            messages = consumer.poll(room, timeout=_OUTPUT_CHECK_SECONDS)
            printer.read_all(wanted.of_key(messages))
            if marker.identifier:
                if messages:
                    printer.sync()
                try:
                    consumer.commit()
                except (LaneLostError, StoreBusyError) as error:
                    terminal.complain(f"warning: {error}")  # the next commit makes up for it
