"""`kvlog read --parquet`. The file gets its name only when it is whole and on disk."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, cast

from kvlog import Batch, ConfigError, Consumer, Log, Message, ReadMarker
from kvlog.log import handle_of
from kvlog_readers.messages import Origin, origin_of
from kvlog_readers.poller import Poller
from kvlog_store.errors import StoreBusyError
from kvlog_store.fs import disk

_POLL_MESSAGES = 10_000
_CHUNK_BYTES, _MESSAGE_BYTES = 4 * 1024 * 1024, 256
_ENCODING = {"compression": "zstd", "use_dictionary": False}
"""Most columns have distinct values, so dictionaries would double the file."""
_WHY = "a Parquet file"


def write_batches(path: str, batches: Iterable[Batch[bytes]]) -> None:
    from kvlog_readers import columns  # first, since its error names the extra

    import pyarrow.parquet  # isort: skip

    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise ConfigError(f"--parquet needs the name of a regular file, and {path!r} is not one")
    target = os.path.realpath(path)
    try:
        with (
            disk.building(target, _WHY) as temporary,
            open(temporary, "xb") as file,
        ):
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), os.stat(target).st_mode)
            with pyarrow.parquet.ParquetWriter(file, columns.SCHEMA, **_ENCODING) as writer:
                for batch in columns.reader_of(batches):
                    writer.write_batch(batch)
            file.flush()
            disk.sync(file.fileno(), _WHY)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def write_messages(path: str, messages: Iterator[Message[bytes]]) -> None:
    write_batches(path, _batches_of(messages))


def write_and_move(path: str, log: Log[bytes], marker: ReadMarker, limit: int | None) -> None:
    """A drain would save the marker on its way. A consumer saves it once, after the file."""
    if os.path.isfile(path):
        raise ConfigError(
            f"{path} exists, and the marker may have passed its rows; name a new file"
        )
    poller = cast(Poller, handle_of(log).use().poller(marker))
    with Consumer[bytes](poller) as consumer:
        write_messages(path, _polled(consumer, poller, log.cursor("end").offsets, limit))
        consumer.commit()


def _polled(
    consumer: Consumer[bytes], poller: Poller, ends: tuple[int, ...], limit: int | None
) -> Iterator[Message[bytes]]:
    """What is due before `ends`. In a log that grows meanwhile, it may give some more."""
    count = 0
    while limit is None or count < limit:
        room = _POLL_MESSAGES if limit is None else min(_POLL_MESSAGES, limit - count)
        messages = consumer.poll(room, timeout=0)
        count += len(messages)
        yield from messages
        if all((message.offset or 0) >= ends[message.lane] for message in messages):
            offsets = poller.offsets()
            if all(offsets[lane] >= ends[lane] for lane in poller.source.lanes):
                return
            if not messages:
                raise StoreBusyError(
                    f"marker {poller.name!r} has other readers, or the log is busy; "
                    "no file was written"
                )


def _batches_of(messages: Iterator[Message[bytes]]) -> Iterator[Batch[bytes]]:
    """Undoes the merging of lanes, a chunk at a time, since each batch has a cost."""
    while True:
        runs, room = collections.defaultdict[Origin, list[Any]](list), _CHUNK_BYTES
        for message in messages:
            runs[origin_of(message)].append(message)
            if (room := room - len(message.content) - _MESSAGE_BYTES) <= 0:
                break
        if not runs:
            return
        for origin, run in runs.items():
            yield Batch([m.content for m in run], [origin] * len(run), [m.offset for m in run])
