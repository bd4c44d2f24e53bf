"""`kvlog append`.

Each run of lines is one commit, confirmed before the next begins. So whatever ends the command,
the stored lines are the input's first, and it can say how many. A log is created only once
there is a message for it, so that a failed attempt does not fix its shape.
"""

import codecs
import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from kvlog import ConfigError, KvlogError, Log, LogFullError, LogManager, LogNotFoundError
from kvlog.cli import lines, stopping, terminal
from kvlog.cli.arguments import Location, LogName, check_location
from kvlog.cli.compression import UnpackError
from kvlog.cli.lines import STDIN, BadLineError
from kvlog.cli.progress import progress_bar
from kvlog.cli.terminal import counted
from kvlog.log import handle_of
from kvlog.options import MAX_BATCH_SIZE, LogOptions
from kvlog.producer.batch import MESSAGE_OVERHEAD_BYTES
from kvlog.validation import MAX_KEY_BYTES, check_key

_FIELDS_SHOWN = 10
_ARRAY_HINT = "; jq -c '.[]' turns an array into JSON Lines"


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
    """Store each line as a message, creating the log if need be.

    A FILE whose name ends in .gz, .bz2, .xz or .zst is unpacked.
    """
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
        with contextlib.suppress(LogNotFoundError):  # reports bad options before any input comes
            manager.open_log(log, create=False, **options)
        job = _Job(lambda: manager.open_log(log, **options), key_bytes, key_field)
        try:
            typing = STDIN in paths and os.isatty(0)
            with stopping.deferred(), progress_bar(wanted=not typing) as show:
                for path in paths:
                    job.store(path, lambda: show(counted(job.stored, "message"), job.bytes, total))
        except stopping.Stopped as stop:
            terminal.complain(f"{stop} before {job.place()}; {job.outcome()}")
            raise
        except (BadLineError, UnpackError, KvlogError, OSError) as error:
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
        self, open_log: Callable[[], Log[bytes]], key: bytes | None, key_field: str | None
    ) -> None:
        self.stored = self.bytes = 0
        self._open_log = open_log
        self._key = key
        self._key_field = key_field
        self._path = STDIN
        self._lines_done = 0
        self._in_doubt = 0

    @functools.cached_property
    def _log(self) -> Log[bytes]:
        return self._open_log()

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
                if run := run if self.stored else self._from_first_message(run):
                    self._store_run(run)
                self.bytes += size
                on_progress()

    def _from_first_message(self, run: list[bytes]) -> list[bytes]:
        """Skip lines that give no message, and raise for a bad one, without touching the log."""
        if self._key_field is None:
            return run
        for index, line in enumerate(run):
            if record := _record_in(line):
                _key_of(record, self._key_field)
                return run[index:]
            self._lines_done += 1
        return []

    def _store_run(self, run: list[bytes]) -> None:
        # What overfills the send buffer becomes several commits, and a later one could succeed
        # where an earlier one failed. A key is never longer than the line that it came from.
        cost = sum(map(len, run)) * (1 if self._key_field is None else 2)
        cost += len(run) * (MESSAGE_OVERHEAD_BYTES + len(self._key or b""))
        if len(run) > 1 and cost > handle_of(self._log).writing().room:
            self._store_run(run[: len(run) // 2])
            self._store_run(run[len(run) // 2 :])
        elif self._key_field is None:
            self._store_lines(run)
        else:
            self._store_records(run, self._key_field)

    def _store_lines(self, run: list[bytes]) -> None:
        if self._key is None:
            sender = handle_of(self._log).writing()
            try:
                sender.check_keyless()
            except ConfigError as error:
                raise ConfigError(f"{error}; give --key or --key-field") from None
        try:
            self._log.add_many(run, self._key)
        except KvlogError as error:
            self._in_doubt = getattr(error, "accepted", 0)
            raise
        self._in_doubt = len(run)
        self._confirm(len(run))

    def _store_records(self, run: list[bytes], field: str) -> None:
        add = self._log.add
        for index, line in enumerate(run):
            if record := _record_in(line):
                try:
                    key = _key_of(record, field)
                except BadLineError:
                    self._confirm(index)
                    raise
                add(record, key)
                self._in_doubt += 1
        self._confirm(len(run))

    def _confirm(self, line_count: int) -> None:
        try:
            self._log.flush()
        except LogFullError:  # the only error that rules out a write to every lane
            self._in_doubt = 0
            raise
        self.stored += self._in_doubt
        self._in_doubt = 0
        self._lines_done += line_count


def _record_in(line: bytes) -> bytes:
    """Empty for a blank line."""
    line = line.removeprefix(codecs.BOM_UTF8)  # of a later file, after cat(1)
    return b"" if line.isspace() else line


def _parse_like_python(line: bytes) -> object:
    """Slower than msgspec, but takes all that Python's json writes, such as NaN."""
    try:
        return json.loads(line.decode())
    except json.JSONDecodeError as error:
        if error.doc.strip() == "[":
            raise BadLineError(f"it starts an array{_ARRAY_HINT}") from None
        near = error.doc[max(0, error.pos - 1) :][:20]
        raise BadLineError(f"it is not one whole JSON object, near {near!r}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise BadLineError(
            f"it is not one whole JSON object: byte {error.start + 1} is not UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadLineError(f"it is not one whole JSON object: {error}") from None


def _key_of(line: bytes, field: str) -> bytes:
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        record = _parse_like_python(line)
    if type(record) is not dict:
        hint = _ARRAY_HINT if type(record) is list else ""
        raise BadLineError(f"it is JSON, but not an object{hint}")
    if field not in record:
        names = ", ".join(repr(name[:40]) for name in list(record)[:_FIELDS_SHOWN]) or "none"
        raise BadLineError(f"it has no field {field!r} (it has {names})")
    value = record[field]
    if type(value) not in (str, int):
        shown = json.dumps(value, ensure_ascii=False)[:40]
        raise BadLineError(f"{field!r} is {shown}, and a key is a string or an integer")
    try:
        key = str(value).encode()
    except UnicodeEncodeError:
        raise BadLineError(f"{field!r} has half of a surrogate pair, which is not text") from None
    if len(key) > MAX_KEY_BYTES:
        raise BadLineError(f"its key has {len(key):,} bytes, and the limit is {MAX_KEY_BYTES:,}")
    return key
