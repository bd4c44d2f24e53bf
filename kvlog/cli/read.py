"""`kvlog read`."""

import contextlib
import datetime
import itertools
from collections.abc import Iterator
from typing import Annotated

import typer

from kvlog import Batch, ConfigError, Consumer, Cursor, LaneLostError, Log, Message, ReadMarker
from kvlog.cli import parquet, stopping, terminal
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
from kvlog.log import handle_of
from kvlog.options import MAX_LANES
from kvlog_readers.peek import Peek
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
    file: Annotated[
        str | None,
        typer.Option("--parquet", metavar="FILE", help="Write a Parquet file, and print nothing."),
    ] = None,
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
    if file is not None and (follow or json or json_values or show_cursor):
        raise typer.BadParameter(
            "--parquet writes one whole file with fixed columns, so it does not go with --follow, "
            "--json, --json-values or --show-cursor"
        )
    if file is not None and moved is not None and until:
        raise typer.BadParameter("with --parquet, a marker cannot stop at --until; add --peek")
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
        starts = since, after
        if moved is not None:
            named = _named(opened, moved, *starts)
            if file is None:
                _read_and_move(opened, named, until, limit, follow, printer)
            else:
                parquet.write_and_move(file, opened, named, limit)
            return
        if marker is not None and marker not in (names := opened.marker_names()):
            missing = marker_not_found(marker, names)
            terminal.complain(f"warning: {missing}; this is what a new one would read")

        def stored() -> Iterator[Message[bytes]]:
            if marker is None:
                return opened.read(since, until, after=after, key=chosen, last=last)
            return opened.peek(_named(opened, marker, *starts), until, key=chosen, last=last)

        source = handle_of(opened).use().source
        if show_cursor:
            places: list[datetime.datetime | Cursor | None] = [*starts]
            if marker is not None:
                places = [Peek(source, _named(opened, marker, *starts), lambda: source).start]
            if last is not None:
                firsts = dict(enumerate(opened.cursor(until or "end").offsets))
                firsts.update((m.lane, m.offset or 0) for m in reversed(list(stored())))
                places.append(opened.cursor(firsts))
            printer.cursor = _later_of(opened, *places)
        takes_all = (chosen, last, marker, limit) == (None,) * 4
        if file is not None and takes_all:
            parquet.write_batches(file, opened.read_batches(since, until, after=after))
        elif file is not None:
            parquet.write_messages(file, itertools.islice(stored(), limit))
        elif follow:
            end = opened.cursor("end")
            if source.lanes:  # a provisional log may not have them yet
                ends = dict(enumerate(end.offsets))
                before = (m for m in stored() if (m.offset or 0) < ends.get(m.lane, 0))
                printer.read_all(itertools.islice(before, limit))
            _follow(opened.consumer(ReadMarker.from_cursor(end), key=chosen), limit, printer, False)
        elif takes_all and len(source.lanes) == 1:
            for batch in opened.read_batches(since, until, after=after):  # the same, but faster
                printer.read_batch(batch)
        else:
            printer.read_all(itertools.islice(stored(), limit))


def _later_of(log: Log[bytes], *places: datetime.datetime | Cursor | None) -> Cursor:
    """In each lane."""
    cursors = [log.cursor(place) for place in ("start", *places) if place]
    return log.cursor(dict(enumerate(map(max, zip(*(c.offsets for c in cursors), strict=False)))))


def _named(
    log: Log[bytes], name: str, since: datetime.datetime | None, after: Cursor | None
) -> ReadMarker:
    if after:
        return ReadMarker.from_identifier_or_cursor(name, _later_of(log, since, after))
    if since:
        return ReadMarker.from_identifier_or_time(name, since)
    return ReadMarker.from_identifier_or_start(name)


class _Printing:
    def __init__(self, printer: Printer) -> None:
        self._printer, self.update_state = printer, printer.sync

    def read_batch(self, messages: Batch[bytes]) -> None:
        stopping.check()  # between batches, so that the next run repeats nothing
        self._printer.read_batch(messages)


def _read_and_move(
    log: Log[bytes],
    marker: ReadMarker,
    until: datetime.datetime | None,
    limit: int | None,
    follow: bool,
    printer: Printer,
) -> None:
    if follow:
        _follow(log.consumer(marker), limit, printer, True)
        return
    with stopping.deferred():
        log.drain(marker, _Printing(printer), until=until, limit=limit)


def _follow(consumer: Consumer[bytes], limit: int | None, printer: Printer, commits: bool) -> None:
    with consumer, stopping.deferred():
        while limit is None or printer.count < limit:
            stopping.check()  # after a commit, so that the next run repeats nothing
            terminal.check_output_open()  # or `| head` would wait for the next message
            room = _POLL_MESSAGES if limit is None else min(_POLL_MESSAGES, limit - printer.count)
            messages = consumer.poll(room, timeout=_OUTPUT_CHECK_SECONDS)
            printer.read_all(messages)
            if commits:
                if messages:
                    printer.sync()
                try:
                    consumer.commit()
                except (LaneLostError, StoreBusyError) as error:
                    terminal.complain(f"warning: {error}")  # the next commit makes up for it
