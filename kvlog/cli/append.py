"""`kvlog append`.

Each run of lines is one commit, confirmed before the next begins. So whatever ends the command,
the stored lines are the input's first, and it can say how many.
"""

import codecs
import contextlib
import os
import re
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from kvlog import ConfigError, KvlogError, Log, LogFullError, LogManager
from kvlog.cli import lines, stopping, terminal
from kvlog.cli.arguments import Location, LogName, check_location
from kvlog.cli.lines import STDIN, BadLineError
from kvlog.cli.progress import progress_bar
from kvlog.cli.terminal import counted
from kvlog.options import MAX_BATCH_SIZE, LogOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES
from kvlog.validation import MAX_KEY_BYTES, check_key

_FIELDS_SHOWN = 10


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
        typer.Option(metavar="NAME", help="Read JSON Lines, and take each key from this field."),
    ] = None,
    partitions: Annotated[
        int | None, typer.Option(metavar="N", help="A new log's partitions; by default 1.")
    ] = None,
    buckets: Annotated[
        int | None, typer.Option(metavar="N", help="A new log's buckets; by default 1.")
    ] = None,
) -> None:
    """Store each line as a message, creating the log if need be."""
    if key is not None and key_field is not None:
        raise typer.BadParameter("give --key or --key-field, not both")
    if log.startswith("nats://"):
        raise ConfigError("the location comes first, and then the log's name")
    key_bytes = None if key is None else check_key(os.fsencode(key))
    paths = files or [STDIN]
    sizes = [lines.size_of(path) for path in paths]
    total = None if None in sizes else sum(filter(None, sizes))
    options = LogOptions(send_delay=3600, send_batch_size=MAX_BATCH_SIZE)  # only `flush` sends
    if partitions is not None:
        options["partitions"] = partitions
    if buckets is not None:
        options["buckets"] = buckets

    with LogManager(check_location(location)) as manager:
        job = _Job(manager.open_log(log, **options), key_bytes, key_field)
        try:
            typing = STDIN in paths and os.isatty(0)
            with stopping.deferred(), progress_bar(wanted=not typing) as show:
                for path in paths:
                    job.store(path, lambda: show(counted(job.stored, "message"), job.bytes, total))
        except stopping.Stopped as stop:
            terminal.complain(f"{stop} before {job.place()}; {job.outcome()}")
            raise
        except (BadLineError, KvlogError, OSError) as error:
            terminal.complain(f"{job.place()}: {error}; {job.outcome()}")
            with contextlib.suppress(KvlogError):  # the same fault, a second time
                manager.close()
            raise typer.Exit(1) from None
    if os.isatty(terminal.STDERR):
        terminal.complain(f"stored {counted(job.stored, 'message')} in {log!r}")


class _Job:
    def __init__(self, log: Log[bytes], key: bytes | None, key_field: str | None) -> None:
        self.stored = self.bytes = 0
        self._log = log
        self._key = key
        self._key_field = key_field
        self._path = STDIN
        self._lines_done = 0
        self._in_doubt = 0

    def place(self) -> str:
        """The first line that is not known to be stored."""
        return f"line {self._lines_done + 1} of {lines.describe(self._path)}"

    def outcome(self) -> str:
        doubt = f", and up to {self._in_doubt:,} more may be" if self._in_doubt else ""
        return f"{counted(self.stored, 'message')} stored{doubt}"

    def store(self, path: str, on_progress: Callable[[], None]) -> None:
        self._path, self._lines_done = path, 0
        with contextlib.closing(lines.runs_of_lines(path)) as runs:
            for run, size in runs:
                self._store_run(run)
                self.bytes += size
                on_progress()

    def _store_run(self, run: list[bytes]) -> None:
        # What overfills the send buffer becomes several commits, and a later one could succeed
        # where an earlier one failed. A key is never longer than the line that it came from.
        cost = sum(map(len, run)) * (1 if self._key_field is None else 2)
        cost += len(run) * (MESSAGE_OVERHEAD_BYTES + len(self._key or b""))
        if len(run) > 1 and cost > self._log._writable().sender.room:
            self._store_run(run[: len(run) // 2])
            self._store_run(run[len(run) // 2 :])
        elif self._key_field is None:
            self._in_doubt = len(run)
            self._log.add_many(run, self._key)
            self._confirm(len(run))
        else:
            self._store_records(run, self._key_field)

    def _store_records(self, run: list[bytes], field: str) -> None:
        add = self._log.add
        for index, line in enumerate(run):
            line = line.removeprefix(codecs.BOM_UTF8)  # of a later file, after cat(1)
            if line and not line.isspace():
                try:
                    key = _key_of(line, field)
                except BadLineError:
                    self._confirm(index)
                    raise
                self._in_doubt += 1
                add(line, key)
        self._confirm(len(run))

    def _confirm(self, line_count: int) -> None:
        try:
            self._log.flush()
        except LogFullError:
            self._in_doubt = 0
            raise
        self.stored += self._in_doubt
        self._in_doubt = 0
        self._lines_done += line_count


def _key_of(line: bytes, field: str) -> bytes:
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        start = max(0, int(offset[1]) - 2) if offset else 0
        near = line[start : start + 20].decode(errors="replace")
        raise BadLineError(f"it is not one whole JSON object, near {near!r}: {error}") from None
    if type(record) is not dict:
        raise BadLineError("it is JSON, but not an object")
    if field not in record:
        names = ", ".join(repr(name[:40]) for name in list(record)[:_FIELDS_SHOWN]) or "none"
        raise BadLineError(f"it has no field {field!r} (it has {names})")
    value = record[field]
    if type(value) not in (str, int):
        shown = msgspec.json.encode(value).decode()[:40]
        raise BadLineError(f"{field!r} is {shown}, and a key is a string or an integer")
    key = str(value).encode()
    if len(key) > MAX_KEY_BYTES:
        raise BadLineError(f"its key has {len(key):,} bytes, and the limit is {MAX_KEY_BYTES:,}")
    return key
