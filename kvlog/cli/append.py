"""`kvlog append`.

Each run of lines is one commit, confirmed before the next begins. So whatever ends the command,
the stored lines are the input's first, and it can say how many. A log is created only once
there is a message for it, so that a failed attempt does not fix its shape.
"""

import contextlib
import datetime
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated

import typer

from kvlog import ConfigError, KvlogError, Log, LogFullError, LogManager, LogNotFoundError, Message
from kvlog.cli import entries, json_form, lines, stopping, terminal
from kvlog.cli.arguments import Location, LogName, as_parser, check_new_name, chosen_key
from kvlog.cli.compression import UnpackError
from kvlog.cli.entries import Entry, Parser
from kvlog.cli.lines import STDIN, BadLineError
from kvlog.cli.progress import progress_bar
from kvlog.cli.terminal import counted
from kvlog.log import handle_of
from kvlog.options import MAX_BATCH_SIZE, LogOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES
from kvlog.producer.sender import Sender
from kvlog.validation import MAX_CONTENT_BYTES, check_details
from kvlog_store.times import parse_coming_time

_Outcome = Future[Message[bytes]] | None
"""None for a line that is no message."""


def append(
    location: Location,
    log: LogName,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="By default, or for '-', standard input."),
    ] = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="The key of every message.")
    ] = None,
    key_field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Read JSON Lines, and take each key from this field, such as id or user.id.",
        ),
    ] = None,
    json: Annotated[
        bool,
        typer.Option(
            "--json", help="Take what 'read --json' prints: keys, headers, times and tombstones."
        ),
    ] = False,
    deliver_at: Annotated[
        datetime.datetime | None,
        typer.Option(
            metavar="TIME",
            parser=as_parser(parse_coming_time),
            help="Readers get the messages at a time such as 14:30, or after a delay such as 10m.",
        ),
    ] = None,
    ack: Annotated[
        bool,
        typer.Option("--ack", help="Print each line's lane and offset once it is confirmed."),
    ] = False,
    partitions: Annotated[
        int | None, typer.Option(metavar="N", help="A new log's partitions; by default 1.")
    ] = None,
    buckets: Annotated[
        int | None, typer.Option(metavar="N", help="A new log's buckets; by default 1.")
    ] = None,
) -> None:
    """Store each line as a message, creating the log if need be.

    A FILE whose name ends in .gz, .bz2, .xz or .zst is unpacked. In a .csv or .tsv, a row is one
    message, even if it has a line break between quotes.
    """
    if key is not None and key_field is not None:
        raise typer.BadParameter("give --key or --key-field, not both")
    if json and (key is not None or key_field is not None):
        raise typer.BadParameter(
            "with --json each line names its own key; to store lines as they are, leave out --json"
        )
    check_new_name(log)
    key_bytes = chosen_key(key, None)
    paths = files or [STDIN]
    sizes = [lines.size_of(path) for path in paths]
    total = None if None in sizes else sum(filter(None, sizes))
    options = LogOptions(send_delay=3600, send_batch_size=MAX_BATCH_SIZE)  # only `flush` sends
    if partitions is not None:
        options["partitions"] = partitions
    if buckets is not None:
        options["buckets"] = buckets

    with LogManager(location) as manager:
        with contextlib.suppress(LogNotFoundError):  # reports bad options before any input comes
            manager.open_log(log, create=False, **options)
        open_log = functools.partial(manager.open_log, log, **options)
        job = _Job(open_log, key_bytes, key_field, json, ack, deliver_at)
        try:
            in_use = (STDIN in paths and os.isatty(0)) or (ack and os.isatty(terminal.STDOUT))
            with stopping.deferred(), progress_bar(wanted=not in_use) as show:
                for path in paths:
                    job.store(path, lambda: show(counted(job.stored, "message"), job.bytes, total))
        except (stopping.Stopped, terminal.OutputClosed) as stop:
            terminal.complain(f"{stop} before {job.place()}; {job.outcome()}")
            raise
        except (BadLineError, UnpackError, KvlogError, OSError, terminal.OutputFailed) as error:
            terminal.complain(f"{job.place()}: {error}; {job.outcome()}")
            with contextlib.suppress(KvlogError):  # the same fault, a second time
                manager.close()
            raise typer.Exit(1) from None
        if not job.stored and (partitions or buckets) and log not in manager.log_names():
            terminal.complain(f"warning: there were no messages, so {log!r} was not created")
    if os.isatty(terminal.STDERR):
        terminal.complain(f"stored {counted(job.stored, 'message')} in {log!r}")


class _Job:
    def __init__(
        self,
        open_log: Callable[[], Log[bytes]],
        key: bytes | None,
        key_field: str | None,
        json: bool,
        ack: bool,
        deliver_at: datetime.datetime | None,
    ) -> None:
        self._deliver_at = deliver_at
        self._scheduled = check_details(None, None, None, deliver_at)
        self.stored = self.bytes = 0
        self._open_log = open_log
        self._key = key
        self._json = json
        self._ack = ack
        self._parse: Parser | None = None
        if json:
            self._parse = entries.json_lines(json_form.entry_of)
        elif key_field is not None:
            self._parse = entries.json_lines(functools.partial(entries.keyed_by, key_field))
        self._path = STDIN
        self._table = False
        self._lines_done = 0
        self._in_doubt = 0

    @functools.cached_property
    def _log(self) -> Log[bytes]:
        return self._open_log()

    @functools.cached_property
    def _sender(self) -> Sender:
        return handle_of(self._log).writing()

    def place(self) -> str:
        """The first line that is not known to be stored."""
        return f"line {self._lines_done + 1} of {lines.describe(self._path)}"

    def outcome(self) -> str:
        doubt = f", and up to {self._in_doubt:,} more may be" if self._in_doubt else ""
        return f"{counted(self.stored, 'message')} stored{doubt}"

    def store(self, path: str, on_progress: Callable[[], None]) -> None:
        self._path, self._lines_done = path, 0
        longest = json_form.LONGEST_LINE_BYTES if self._json else MAX_CONTENT_BYTES
        self._table = self._parse is None and lines.is_table(path)
        # A producer that waits for each acknowledgement sends nothing more in the meantime.
        runs = lines.runs_of_lines(path, longest, linger=not self._ack, table=self._table)
        with contextlib.closing(runs):
            for run, size in runs:
                if run := run if self.stored else self._from_first_message(run):
                    self._store_run(run)
                self.bytes += size
                on_progress()

    def _from_first_message(self, run: list[bytes]) -> list[bytes]:
        """Skip lines that give no message, and raise for a bad one, without touching the log."""
        for index, line in enumerate(run):
            if self._parse is None or self._parse(line):
                return run[index:]
            self._lines_done += 1
            self._acknowledge([None])
        return []

    def _store_run(self, run: list[bytes]) -> None:
        # What overfills the send buffer becomes several commits, and a later one could succeed
        # where an earlier one failed. A message never takes more than twice its line.
        cost = sum(map(len, run)) * (1 if self._parse is None else 2)
        extra = len(self._key or b"") + (self._scheduled.size if self._scheduled else 0)
        cost += len(run) * (MESSAGE_OVERHEAD_BYTES + extra)
        if len(run) > 1 and cost > self._sender.room:
            self._store_run(run[: len(run) // 2])
            self._store_run(run[len(run) // 2 :])
            return
        if self._parse is None and self._key is None:
            try:
                self._sender.check_keyless()
            except ConfigError as error:
                raise ConfigError(f"{error}; give --key or --key-field") from None
        if self._parse or self._ack:
            self._store_each(run, self._parse or self._as_it_is)
        else:
            self._store_together(run)

    def _as_it_is(self, line: bytes) -> Entry:
        return line, self._key, None

    def _store_together(self, run: list[bytes]) -> None:
        try:
            self._log.add_many(run, self._key, deliver_at=self._deliver_at)
        except KvlogError as error:
            self._in_doubt = getattr(error, "accepted", 0)
            raise
        self._in_doubt = len(run)
        self._confirm(run)

    def _store_each(self, run: list[bytes], parse: Parser) -> None:
        sender, thread = self._sender, self._sender.caller()
        outcomes: list[_Outcome] = []
        refusal = None
        try:
            for line in run:
                if (entry := parse(line)) is None:
                    outcomes.append(None)
                    continue
                content, key, details = entry
                if self._scheduled:
                    details = details or self._scheduled
                    details.deliver_at_us = self._scheduled.deliver_at_us
                size = len(content) + len(key or b"")
                if details is not None:
                    sender.checked(details)
                    size += details.size
                outcomes.append(sender.accept(content, key, details, size, thread))
                self._in_doubt += 1
        except (BadLineError, ConfigError) as error:
            refusal = error
        self._confirm(run[: len(outcomes)])
        self._acknowledge(outcomes)
        if refusal:
            raise refusal

    def _confirm(self, run: list[bytes]) -> None:
        try:
            self._log.flush()
        except LogFullError:  # the only error that rules out a write to every lane
            self._in_doubt = 0
            raise
        self.stored += self._in_doubt
        self._in_doubt = 0
        self._lines_done += lines.lines_in(run) if self._table else len(run)

    def _acknowledge(self, outcomes: list[_Outcome]) -> None:
        if self._ack:
            terminal.write(b"".join(map(_acknowledgement, outcomes)))


def _acknowledgement(outcome: _Outcome) -> bytes:
    if outcome is None:
        return b'{"lane":null,"offset":null}\n'
    message = outcome.result()
    return b'{"lane":%d,"offset":%d}\n' % (message.lane, message.offset or 0)
