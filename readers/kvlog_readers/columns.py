"""Turns batches into Arrow's record batches, with no `Message` for each row.

The arrays are made of plain buffers. `pyarrow.array` would import pandas if that is installed,
which takes as long as a million rows do.
"""

import atexit
import bisect
import itertools
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvlog_readers import counting
from kvlog_readers.messages import Batch, Origin, index_at, origins_of, text_headers
from kvlog_store import process
from kvlog_store.clock import Deadline, steady
from kvlog_store.errors import ConfigError, LogClosedError
from kvlog_store.format import frames as framing
from kvlog_store.format.frames import ExtendedBody, MergedBody

try:
    import pyarrow
except ImportError as error:
    raise ConfigError(f"columns need kvlog's extra 'arrow' installed: {error}") from error

_ENOUGH_ROWS = 64 * 1024
_ENOUGH_BYTES = 8 * 1024 * 1024
_RUN_ROWS = 1024
"""So many rows are added at once. It bounds the copies of a key that a frame stores only once."""
_QUIET_SECONDS, _EXIT_SECONDS = 0.1, 5.0

_TIME = pyarrow.timestamp("us", "UTC")
_TEXT, _BYTES = pyarrow.string(), pyarrow.large_binary()
"""Bytes have 64-bit offsets, so that a user can sort or join more than 2 GiB of them."""
SCHEMA = pyarrow.schema(
    [
        pyarrow.field("lane", pyarrow.int32(), nullable=False),
        pyarrow.field("offset", pyarrow.int64(), nullable=False),
        pyarrow.field("timestamp", _TIME, nullable=False),
        pyarrow.field("event_time", _TIME, nullable=False),
        pyarrow.field("key", _BYTES),
        pyarrow.field("content", _BYTES, nullable=False),
        pyarrow.field("headers", pyarrow.map_(_TEXT, _TEXT), nullable=False),
        pyarrow.field("deleted", pyarrow.bool_(), nullable=False),
    ]
)
_DIGITS = bytes.maketrans(b"\0\1", b"01")


def reader_of(batches: Iterable[Batch[Any]]) -> pyarrow.RecordBatchReader:
    """It has at least one record batch, so that whoever only iterates learns the schema."""
    return pyarrow.RecordBatchReader.from_batches(SCHEMA, _Stream(_record_batches(batches)))


class _Stream(Iterator[pyarrow.RecordBatch]):
    """Repeats an error. After one, a generator would end as if the log had no more messages."""

    quiet_at = 0.0
    """When the threads that have pulled from any stream should be done with the interpreter."""

    def __init__(self, source: Iterator[pyarrow.RecordBatch]) -> None:
        self.error: BaseException | None = None
        self._source = source

    def __next__(self) -> pyarrow.RecordBatch:
        if is_aside := threading.get_ident() != threading.main_thread().ident:
            _pulled_aside[self] = True
        try:
            if self.error is not None:
                raise self.error
            return next(self._source)
        except BaseException as error:
            self.error = error
            raise
        finally:
            if is_aside:
                _Stream.quiet_at, _pulled_aside[self] = steady() + _QUIET_SECONDS, False


_pulled_aside = weakref.WeakKeyDictionary[_Stream, bool]()
"""The streams that another thread than the main one has pulled from, and whether it does now."""


@atexit.register
def _stop_streams() -> None:
    """Arrow's threads read on after a query has ended, as after a LIMIT in DuckDB 1. One that calls
    Python while the interpreter is ending aborts the process."""
    deadline = Deadline(_EXIT_SECONDS)
    for stream in list(_pulled_aside):
        stream.error = stream.error or LogClosedError("the interpreter is ending")
    while (any(_pulled_aside.values()) or steady() < _Stream.quiet_at) and not deadline.passed():
        time.sleep(0.01)


process.on_fork(_pulled_aside.clear)


def _record_batches(batches: Iterable[Batch[Any]]) -> Iterator[pyarrow.RecordBatch]:
    rows = _Rows()
    for run in itertools.chain.from_iterable(map(_runs, batches)):
        if rows.is_full():
            yield rows.finish()
            rows = _Rows()
        rows.add(*run)
    yield rows.finish()


def _runs(batch: Batch[Any]) -> Iterator[tuple[Origin, Sequence[int], list[bytes]]]:
    """Messages of one frame: what they share, their offsets and their contents."""
    origins, start = origins_of(batch), 0
    while start < len(origins):
        origin, stop = origins[start], min(start + _RUN_ROWS, len(origins))
        if origins[stop - 1] is not origin:
            stop = bisect.bisect(origins, False, start, stop, key=lambda each: each is not origin)
        yield origin, batch.offsets[start:stop], batch.contents[start:stop]
        start = stop


class _Rows:
    """One record batch, while it grows."""

    def __init__(self) -> None:
        self._lanes, self._offsets = bytearray(), bytearray()
        self._times, self._event_times = bytearray(), bytearray()
        self._keys, self._contents = _Strings(), _Strings()
        self._names, self._values = _Strings(), _Strings()
        self._maps = _Bounds()
        self._has_key, self._deleted = bytearray(), bytearray()

    def is_full(self) -> bool:
        strings = self._keys, self._contents, self._names, self._values
        size = sum([each.bounds.end for each in strings]) + 16 * self._maps.end
        return self._maps.count >= _ENOUGH_ROWS or size >= _ENOUGH_BYTES

    def add(self, origin: Origin, offsets: Sequence[int], contents: list[bytes]) -> None:
        body, count = origin.body, len(offsets)
        indexes = _indexes(origin, offsets)
        self._lanes += _numbers("i", [origin.context.lane]) * count
        is_whole = offsets[-1] - offsets[0] == count - 1
        self._offsets += counting.rising(offsets[0], count) if is_whole else _numbers("q", offsets)
        self._contents.add(contents)
        self._add_times(origin, indexes)
        keys = body.keys
        self._add_keys(_pick(keys, indexes) if type(keys) is list else [keys] * count)
        headers = body.headers and _pick(body.headers, indexes)
        tombstones = None
        if isinstance(body, ExtendedBody):
            tombstones = body.tombstones and _pick(body.tombstones, indexes)
            if body.raw_headers:
                both = zip(_pick(body.raw_headers, indexes), headers or [None] * count, strict=True)
                headers = [text if raw is None else text_headers(raw) for raw, text in both]
        self._add_headers(headers, count)
        self._deleted += bytes(tombstones or count)

    def _add_times(self, origin: Origin, indexes: Sequence[int]) -> None:
        body, frame_us = origin.body, origin.timestamp_us
        if type(body) is MergedBody and body.ages and len(indexes) > 1:
            times = _pick(framing.times_of(frame_us, body), indexes)
            column = _numbers("q", times)
        else:
            times = [framing.time_of(frame_us, body, indexes[0])] * len(indexes)
            column = _numbers("q", times[:1]) * len(indexes)
        self._times += column
        if isinstance(body, ExtendedBody) and body.event_times:
            both = zip(_pick(body.event_times, indexes), times, strict=True)
            column = _numbers("q", [stored if given is None else given for given, stored in both])
        self._event_times += column

    def _add_keys(self, keys: list[Any]) -> None:
        if all(keys):
            self._has_key += b"\1" * len(keys)
        else:
            self._has_key += bytes([key is not None for key in keys])
            keys = [key or b"" for key in keys]
        self._keys.add(keys)

    def _add_headers(self, headers: list[Any] | None, count: int) -> None:
        if not headers:
            self._maps.add_empty(count)
            return
        maps = headers if all(headers) else [each or {} for each in headers]
        self._maps.add(maps)
        self._names.add_text(list(itertools.chain.from_iterable(maps)))
        self._values.add_text(list(itertools.chain.from_iterable(map(dict.values, maps))))

    def finish(self) -> pyarrow.RecordBatch:
        count, kind = self._maps.count, SCHEMA.field("headers").type
        texts = self._names.finish(_TEXT), self._values.finish(_TEXT)
        pairs = pyarrow.StructArray.from_arrays(texts, fields=[kind.key_field, kind.item_field])
        arrays = [
            _array(pyarrow.int32(), count, None, self._lanes),
            _array(pyarrow.int64(), count, None, self._offsets),
            _array(_TIME, count, None, self._times),
            _array(_TIME, count, None, self._event_times),
            self._keys.finish(_BYTES, _bits(self._has_key)),
            self._contents.finish(_BYTES),
            _array(kind, count, None, self._maps.narrow(), children=[pairs]),
            _array(pyarrow.bool_(), count, None, _bits(self._deleted)),
        ]
        return pyarrow.RecordBatch.from_arrays(arrays, schema=SCHEMA)


class _Bounds:
    """Arrow's offsets: 0, and then where each value ends."""

    def __init__(self) -> None:
        self.wide = bytearray(8)
        self.count = self.end = 0

    def add(self, values: list[Any]) -> None:
        self.wide += counting.ends_of(values, self.end)
        self.count += len(values)
        self.end = int.from_bytes(self.wide[-8:], sys.byteorder)

    def add_empty(self, count: int) -> None:
        self.wide += self.wide[-8:] * count
        self.count += count

    def narrow(self) -> bytes:
        """In 32 bits, which suffice for one record batch."""
        return memoryview(self.wide).cast("i")[sys.byteorder == "big" :: 2].tobytes()


class _Strings:
    """A column of bytes or of text, while it grows."""

    def __init__(self) -> None:
        self.bounds = _Bounds()
        self._parts: list[bytes] = []

    def add(self, values: list[bytes]) -> None:
        self._parts.append(b"".join(values))
        self.bounds.add(values)

    def add_text(self, values: list[str]) -> None:
        text = "".join(values)
        self._parts.append(text.encode())
        self.bounds.add(values if text.isascii() else list(map(str.encode, values)))

    def finish(self, kind: pyarrow.DataType, valid: bytes | None = None) -> pyarrow.Array:
        bounds = self.bounds.wide if kind == _BYTES else self.bounds.narrow()
        return _array(kind, self.bounds.count, valid, bounds, b"".join(self._parts))


def _indexes(origin: Origin, offsets: Sequence[int]) -> Sequence[int]:
    """Where the messages at these offsets are in their frame's columns."""
    first, last = index_at(origin, offsets[0]), index_at(origin, offsets[-1])
    if last - first == len(offsets) - 1:
        return range(first, last + 1)
    return [index_at(origin, offset) for offset in offsets]


def _pick(column: list[Any], indexes: Sequence[int]) -> list[Any]:
    if isinstance(indexes, range):
        return column[indexes.start : indexes.stop]
    return [column[index] for index in indexes]


def _numbers(code: str, numbers: Sequence[int]) -> bytes:
    return struct.Struct(f"{len(numbers)}{code}").pack(*numbers)


def _bits(flags: bytearray) -> bytes:
    """A bit for each byte, the lowest first."""
    return int(flags.translate(_DIGITS)[::-1] or b"0", 2).to_bytes(-(-len(flags) // 8), "little")


def _array(
    kind: pyarrow.DataType, count: int, *parts: bytes | bytearray | None, children: Any = None
) -> pyarrow.Array:
    """The first part says which values are not null."""
    buffers = [None if part is None else pyarrow.py_buffer(part) for part in parts]
    return pyarrow.Array.from_buffers(kind, count, buffers, children=children)
