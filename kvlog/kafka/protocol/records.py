"""The records inside a batch, to and from the columns of a frame. This is done for each message."""

import bisect
from typing import Any

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.validation import TIMES_US
from kvlog_readers.messages import Origin
from kvlog_store.format import binary
from kvlog_store.format.frames import ExtendedBody, MergedBody, RawHeaders, event_times_of

ITEM_BYTES = 64
"""What each record and each header counts towards the unpacked size, beside its own bytes."""

_EARLIEST_MS = -(-TIMES_US.start // 1000)
_LATEST_MS = TIMES_US[-1] // 1000


def _invalid(problem: str) -> KafkaError:
    return KafkaError(Code.INVALID_RECORD, problem)


class RecordReader:
    def __init__(self, data: bytes, start: int, most_items: int) -> None:
        self.items_left = most_items
        self._data = data
        self._at = start
        self._end = len(data)

    def read(self, count: int, base_ms: int) -> ExtendedBody:
        """Exactly `count` records. The body has no sender and no ids yet."""
        self._take_items(count)
        contents: list[bytes] = []
        times: list[int | None] = []
        keys: list[bytes | None] | None = None
        tombstones: list[bool] | None = None
        headers: list[RawHeaders | None] | None = None
        time_us, last_delta = None, 0
        for index in range(count):
            size = self._varint()
            start = self._at
            self._at += 1  # the attributes, which are unused
            delta = self._varint()
            if time_us is None or delta != last_delta:
                time_us, last_delta = _checked_time(base_ms, delta, index), delta
            times.append(time_us)
            if self._varint() != index:
                raise _invalid("the records' offsets do not count up from 0")
            if (key := self._blob()) is not None:
                keys = keys or [None] * count
                keys[index] = key
            if (value := self._blob()) is None:
                tombstones = tombstones or [False] * count
                tombstones[index], value = True, b""
            contents.append(value)
            if pairs := self._varint():
                headers = headers or [None] * count
                headers[index] = self._headers(pairs, index)
            if self._at - start != size:
                raise _invalid("a record is not of the size that it states")
        if self._at != self._end:
            raise _invalid("the batch has more records than it states")
        return ExtendedBody("", 0, contents, keys, 1, None, None, headers, times, tombstones)

    def _headers(self, count: int, index: int) -> RawHeaders:
        self._take_items(count)
        pairs: RawHeaders = []
        for _ in range(count):
            name, value = self._blob(), self._blob()
            if name is None:
                raise _invalid("a header has no name")
            try:
                pairs.append((name.decode(), value))
            except UnicodeDecodeError:
                raise KafkaError(
                    Code.INVALID_RECORD, "a header's name is not UTF-8", [index]
                ) from None
        return pairs

    def _take_items(self, count: int) -> None:
        if not 0 < count <= self._end - self._at:
            raise _invalid("a count of records or headers is out of range")
        if count > self.items_left:
            raise KafkaError(Code.MESSAGE_TOO_LARGE, "the request is too large when unpacked")
        self.items_left -= count

    def _blob(self) -> bytes | None:
        size = self._varint()
        if size == -1:
            return None
        if not 0 <= size <= self._end - self._at:
            raise _invalid("a length in a record is out of range")
        self._at += size
        return binary.cut(self._data, self._at - size, self._at)

    def _varint(self) -> int:
        """Zigzag, of up to nine bytes. No valid length or time needs the tenth."""
        at, number, shift = self._at, 0, 0
        while at < self._end and shift < 63:
            byte = self._data[at]
            at += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                self._at = at
                return ~(number >> 1) if number & 1 else number >> 1
            shift += 7
        raise _invalid("a number in a record is cut short or too long")


def _checked_time(base_ms: int, delta_ms: int, index: int) -> int:
    if not _EARLIEST_MS <= base_ms + delta_ms <= _LATEST_MS:
        raise KafkaError(
            Code.INVALID_TIMESTAMP, "a timestamp is outside the years 1 to 9999", [index]
        )
    return (base_ms + delta_ms) * 1000


class RecordWriter:
    """Encodes the records of one batch."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.base_ms = self.latest_ms = 0
        self._origin: Origin | None = None

    def write(self, contents: list[bytes], origins: list[Origin], offsets: Any, room: int) -> int:
        """Returns how many fit into `room` bytes. The first always does."""
        count, base_offset = 0, offsets[0]
        given, time_ms = None, 0
        for offset in offsets:
            if (origin := origins[count]) is not self._origin:
                self._turn_to(origin)
                given, time_ms = None, origin.timestamp_us // 1000
            index = offset - origin.position
            if self._distances is not None:
                index = bisect.bisect_left(self._distances, index)
            if self._times is not None and self._times[index] is not given:
                given = self._times[index]
                time_us = origin.timestamp_us if given is None else given
                time_ms = time_us // 1000
            if not count:
                self.base_ms = self.latest_ms = time_ms
            key = self._key if self._keys is None else self._keys[index]
            deleted = self._tombstones is not None and self._tombstones[index]
            value = None if deleted else contents[count]
            headers = self._headers_at(index) if self._has_headers else None
            size = 1 + _varint_size(time_ms - self.base_ms) + _varint_size(offset - base_offset)
            size += _blob_size(key) + _blob_size(value) + (1 if headers is None else len(headers))
            if count and len(self.data) + _varint_size(size) + size > room:
                break
            _put_varint(self.data, size)
            self.data.append(0)
            _put_varint(self.data, time_ms - self.base_ms)
            _put_varint(self.data, offset - base_offset)
            _put_blob(self.data, key)
            _put_blob(self.data, value)
            if headers is None:
                self.data.append(0)
            else:
                self.data += headers
            self.latest_ms = max(self.latest_ms, time_ms)
            count += 1
        return count

    def _turn_to(self, origin: Origin) -> None:
        body = origin.body
        self._origin, self._text_headers = origin, body.headers
        self._keys = body.keys if isinstance(body.keys, list) else None
        self._key = None if isinstance(body.keys, list) else body.keys
        extended = body if isinstance(body, ExtendedBody) else _NO_COLUMNS
        self._raw_headers, self._times = extended.raw_headers, extended.event_times
        if isinstance(body, MergedBody) and body.ages:
            self._times = event_times_of(origin.timestamp_us, body)  # type: ignore[assignment]
        self._tombstones, self._distances = extended.tombstones, extended.offsets
        self._has_headers = self._text_headers is not None or self._raw_headers is not None

    def _headers_at(self, index: int) -> bytearray:
        pairs = self._raw_headers[index] if self._raw_headers else None
        if pairs is None:
            mapping = self._text_headers[index] if self._text_headers else None
            pairs = [(name, text.encode()) for name, text in mapping.items()] if mapping else []
        data = bytearray()
        _put_varint(data, len(pairs))
        for name, value in pairs:
            _put_blob(data, name.encode())
            _put_blob(data, value)
        return data


_NO_COLUMNS = ExtendedBody("", 0, [])


def _varint_size(number: int) -> int:
    rest, size = (~number if number < 0 else number) >> 6, 1
    while rest:
        rest, size = rest >> 7, size + 1
    return size


def _blob_size(blob: bytes | None) -> int:
    return 1 if blob is None else _varint_size(len(blob)) + len(blob)


def _put_varint(data: bytearray, number: int) -> None:
    rest = ~number + ~number + 1 if number < 0 else number + number
    while rest > 0x7F:
        data.append(rest & 0x7F | 0x80)
        rest >>= 7
    data.append(rest)


def _put_blob(data: bytearray, blob: bytes | None) -> None:
    if blob is None:
        data.append(1)
    else:
        _put_varint(data, len(blob))
        data += blob
