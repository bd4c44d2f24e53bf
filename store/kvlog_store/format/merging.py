"""Merges a lane's small frames into large ones. Pure functions, no I/O.

Rules:

- A message reads the same before and after, and keeps its position.
- No frame is split, and one that cannot be merged keeps its boundaries.
- `_Run.add_single` is only a short cut. It accepts no body that `decode_body` would refuse, and
  leads to the same bytes as `_Run.add`.
"""

from typing import Any

import msgspec

from kvlog_store.build import COMPILED
from kvlog_store.errors import KvlogError
from kvlog_store.format import binary
from kvlog_store.format import frames as framing
from kvlog_store.format.frames import Body, ExtendedBody, Frame

_RUN_BYTES = 32 * 1024
"""A lookup by key reads a whole frame, and a scan gains little from larger ones."""
_SMALL_BYTES = 8 * 1024
_ROW_BYTES = 24
"""The most that a message takes in the columns that its frame did not need."""
MOST_BYTES = 2 * _RUN_BYTES
"""No merged frame's body is larger."""

_IN_C = COMPILED
_NIL = 0xC0
_FILLERS = {
    "headers": None,
    "raw_headers": None,
    "event_times": None,
    "tombstones": False,
    "idempotency_keys": None,
    "delivery_times": None,
}
"""The columns that a body may lack, and what stands for that in a message's row."""
_Raw = msgspec.Raw


def merged(frames: list[Frame], compress: bool) -> list[Frame]:
    """The same messages in fewer frames. `frames` follow each other, and have their positions.

    `compress` also applies to the frames that are not merged, unless they cannot be decoded.
    """
    made: list[Frame] = []
    run = _Run()
    for frame in frames:
        if run.size >= _RUN_BYTES:
            run = run.finish(made)
        if _IN_C and run.add_single(frame):
            continue
        is_small = len(frame.body) + (frame.span - 1) * _ROW_BYTES < _SMALL_BYTES
        body = _decoded(frame) if is_small else None
        if body is None or not run.add(frame, body):
            run = run.finish(made)
            made.append(frame)
    run.finish(made)
    return list(map(_compressed, made)) if compress else made


def _decoded(frame: Frame) -> Body | None:
    try:
        return framing.decode_body(frame)
    except KvlogError:
        return None


def _compressed(frame: Frame) -> Frame:
    if frame.is_compressed or _decoded(frame) is None:
        return frame
    return framing.compressed(frame)


class _Run:
    """The messages of some frames, with a row for each."""

    def __init__(self) -> None:
        self.size = 0
        self._frames: list[Frame] = []
        self._senders: list[str] = []
        self._ids: list[int] = []
        self._times: list[int] = []
        self._contents: list[bytes] = []
        self._keys: list[bytes | None] = []
        self._optional: dict[str, list[Any]] = {}
        """Each ends with the last message whose frame had it."""
        self._head, self._sender = b"", ""
        """How the last single message's body began, up to the end of its sender."""
        self._known: dict[bytes, str] = {}

    def add(self, frame: Frame, body: Body) -> bool:
        """False if the frame is to stay as it is."""
        count, keys = len(body.contents), body.keys
        if body.audience is not None or count != frame.span or not count:
            return False
        if count == 1 and not frame.has_flags and type(body.ids) is int:
            if body.headers is not None:
                self._column("headers").extend(body.headers)
            key = keys[0] if isinstance(keys, list) else keys
            self._add_row(frame, body.sender, body.ids, body.contents[0], key)
            return True
        shared = len(keys) if isinstance(keys, bytes) else 0
        if (size := frame.unpacked_bytes + (count - 1) * (shared + _ROW_BYTES)) >= _SMALL_BYTES:
            return False
        for name in _FILLERS:
            if (column := getattr(body, name, None)) is not None:
                self._column(name).extend(column)
        self._senders += framing.senders_of(body)
        self._ids += framing.ids_of(body)
        self._times += framing.times_of(frame.timestamp_us, body)
        self._keys += framing.keys_of(body)
        self._contents += body.contents
        self._frames.append(frame)
        self.size += size
        return True

    def add_single(self, frame: Frame) -> bool:
        """Add the usual frame of one message without building its body. False for any other."""
        if frame.span != 1 or type(frame.body) is not bytes:
            return False
        data = frame.body
        end = len(data) - 1
        if not 8 <= end < _SMALL_BYTES - 1 or data[end] != _NIL:  # no audience
            return False
        if not ((self._head and data.startswith(self._head)) or self._learn_sender(data)):
            return False
        at = len(self._head)
        if at + 7 > end:
            return False
        number = data[at]
        if 0xCC <= number <= 0xCF:
            start, at = at + 1, at + (1 << number - 0xCC)
            if at + 7 > end:
                return False
            number = 0
            for index in range(start, at + 1):
                number = number << 8 | data[index]
        elif number >= 0x80:
            return False
        if data[at + 1] != 0x91 or not (key_at := _after_blob(data, at + 2)):
            return False
        stop = key_at + 1 if data[key_at] == _NIL else _after_blob(data, key_at)
        if not 0 < stop < end - 1 or data[stop] != 1:  # the step between ids
            return False
        if data[stop + 1] != _NIL or stop + 2 != end:
            if not _is_one_mapping(data, stop + 1, end):
                return False
            self._column("headers").append(_Raw(binary.cut(data, stop + 2, end)))
        key = None if data[key_at] == _NIL else _blob(data, key_at, stop)
        self._add_row(frame, self._sender, number, _blob(data, at + 2, key_at), key)
        return True

    def _learn_sender(self, data: bytes) -> bool:
        if data[0] != 0x97 or not (stop := _after_text(data, 1)):
            return False
        self._head = head = binary.cut(data, 0, stop)
        if (sender := self._known.get(head)) is None:
            sender = self._known[head] = msgspec.msgpack.decode(head[1:])
        self._sender = sender
        return True

    def _add_row(
        self, frame: Frame, sender: str, number: int, content: bytes, key: bytes | None
    ) -> None:
        self._frames.append(frame)
        self._senders.append(sender)
        self._ids.append(number)
        self._times.append(frame.timestamp_us)
        self._contents.append(content)
        self._keys.append(key)
        self.size += len(frame.body)

    def _column(self, name: str) -> list[Any]:
        """With a row for each message so far."""
        if (column := self._optional.get(name)) is None:
            column = self._optional[name] = []
        if len(column) < len(self._contents):
            column += [_FILLERS[name]] * (len(self._contents) - len(column))
        return column

    def finish(self, made: list[Frame]) -> "_Run":
        """Add its frame to `made`, and return an empty run."""
        if not self._frames:
            return self
        if len(self._frames) == 1:
            made += self._frames
            return _Run()
        keys, ids = self._keys, self._ids
        body = ExtendedBody("", ids, self._contents, keys)
        for name in self._optional:
            setattr(body, name, self._column(name))
        if keys[0] == keys[-1] and keys.count(keys[0]) == len(keys):
            body.keys = keys[0]
        step = ids[1] - ids[0]
        if 0 < step < 2**32 and ids == list(range(ids[0], ids[-1] + 1, step)[: len(ids)]):
            body.ids, body.id_step = ids[0], step
        data, newest_us = framing.encode_merged(body, self._senders, self._times)
        made.append(Frame(len(ids), newest_us, data, self._frames[0].position))
        return _Run()


# Each `_after` function gives where a MessagePack value ends, or 0 unless it is of that kind and
# something follows it.


def _after_blob(data: bytes, at: int) -> int:
    if at + 2 >= len(data):
        return 0
    if data[at] == 0xC4:
        stop = at + 2 + data[at + 1]
    elif data[at] == 0xC5:
        stop = at + 3 + (data[at + 1] << 8 | data[at + 2])
    else:
        return 0
    return stop if stop < len(data) else 0


def _after_text(data: bytes, at: int) -> int:
    """Only for ASCII of up to 255 characters."""
    if at + 1 >= len(data):
        return 0
    if 0xA0 <= data[at] <= 0xBF:
        start, stop = at + 1, at + 1 + data[at] - 0xA0
    elif data[at] == 0xD9:
        start, stop = at + 2, at + 2 + data[at + 1]
    else:
        return 0
    return stop if stop < len(data) and binary.is_ascii(data, start, stop) else 0


def _blob(data: bytes, at: int, stop: int) -> bytes:
    return binary.cut(data, at + (2 if data[at] == 0xC4 else 3), stop)


def _is_one_mapping(data: bytes, at: int, end: int) -> bool:
    """Whether that part is a list of one small mapping from text to text."""
    if data[at] != 0x91 or not 0x80 <= data[at + 1] <= 0x8F:
        return False
    texts, at = 2 * (data[at + 1] - 0x80), at + 2
    while texts and at:
        texts, at = texts - 1, _after_text(data, at)
    return at == end
