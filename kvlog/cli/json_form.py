"""A message as a JSON object: what `read --json` prints, and `append --json` takes."""

import base64
import datetime
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from kvlog import Message
from kvlog.cli.entries import Entry
from kvlog.cli.json_objects import LONG_BYTES, check_utf8, is_json, is_pythons_json, parse_object
from kvlog.cli.lines import BadLineError
from kvlog.validation import MAX_CONTENT_BYTES, Details, check_details, check_key, encode_content
from kvlog_store.errors import KvlogError
from kvlog_store.times import parse_date_and_time

_DETAILS_BYTES = 8 * 1024 * 1024
"""Ample for the JSON of the longest key and headers."""
LONGEST_LINE_BYTES = 6 * MAX_CONTENT_BYTES + _DETAILS_BYTES
"""A byte can take six as an escape."""

_ABSENT = msgspec.Raw()
_NULL = msgspec.Raw(b"null")
_CONTENT_FIELDS = ("content", "content_base64", "value")


class NoJsonValueError(Exception):
    """A content is JSON to Python, and yet no JSON reader would get the same value."""


class Printed(msgspec.Struct, kw_only=True, gc=False):
    """What is unset is left out."""

    value: msgspec.Raw | UnsetType | None = UNSET
    content: str | UnsetType = UNSET
    content_base64: bytes | UnsetType = UNSET
    key: str | UnsetType | None = None
    key_base64: bytes | UnsetType = UNSET
    headers: Mapping[str, str] | None
    timestamp: datetime.datetime
    sender_id: str
    id: int
    partition: int
    bucket: int
    lane: int
    offset: int | None
    event_time: datetime.datetime
    deleted: bool
    deliver_at: datetime.datetime | UnsetType = UNSET
    raw_headers: list[dict[str, str | None]] | UnsetType = UNSET
    cursor: str | UnsetType = UNSET


def record_of(message: Message[bytes], as_value: bool) -> Printed:
    """With `as_value`, a content that is JSON comes as `value`. Any other comes beside a null."""
    pairs = message.raw_headers
    headers = message.headers if pairs else {}
    record = Printed(
        headers=(headers or None) if as_value else headers,  # Parquet has no empty struct
        timestamp=message.timestamp,
        sender_id=message.sender_id,
        id=message.id,
        partition=message.partition,
        bucket=message.bucket,
        lane=message.lane,
        offset=message.offset,
        event_time=message.event_time,
        deleted=message.deleted,
        deliver_at=message.deliver_at or UNSET,
    )
    text = _text_in(content := message.content)
    if as_value:
        record.value = None if text is None else _json_in(content)
    if text is None:
        record.content_base64 = content
    elif not as_value or (record.value is None and not record.deleted):
        record.content = text
    if (key := message.key) is not None:
        record.key = _text_in(key)
        if record.key is None:
            record.key, record.key_base64 = UNSET, key
    if pairs and pairs != [(name, value.encode()) for name, value in headers.items()]:
        record.raw_headers = [
            dict([("name", name), text_or_base64("value", raw)]) for name, raw in pairs
        ]
    return record


def text_or_base64(field: str, value: bytes | None) -> tuple[str, str | None]:
    text = None if value is None else _text_in(value)
    if value is None or text is not None:
        return field, text
    return f"{field}_base64", base64.b64encode(value).decode()


def _text_in(data: bytes) -> str | None:
    """None for what is not UTF-8. msgspec writes such bytes as base64."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _json_in(content: bytes) -> msgspec.Raw | None:
    """The content's own text, so that no number loses a digit. Only its line ends go."""
    if is_json(content):
        return msgspec.Raw(content.translate(None, b"\r\n"))
    if is_pythons_json(content):
        raise NoJsonValueError("has NaN, Infinity or a lone surrogate, which JSON cannot hold")
    return None


_Absent = UnsetType | None
"""A null counts as left out, since that is how tables write an absent field."""


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: str | _Absent = UNSET
    value_base64: bytes | _Absent = UNSET


class _Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    content: str | _Absent = UNSET
    content_base64: bytes | _Absent = UNSET
    value: msgspec.Raw = _ABSENT
    key: str | int | _Absent = UNSET
    key_base64: bytes | _Absent = UNSET
    headers: dict[str, str | None] | _Absent = UNSET
    raw_headers: list[_Header] | _Absent = UNSET
    event_time: str | _Absent = UNSET
    timestamp: str | _Absent = UNSET
    deliver_at: str | _Absent = UNSET
    deleted: bool | _Absent = UNSET
    # The log that stores the message gives it these anew.
    sender_id: msgspec.Raw = _ABSENT
    id: msgspec.Raw = _ABSENT
    partition: msgspec.Raw = _ABSENT
    bucket: msgspec.Raw = _ABSENT
    lane: msgspec.Raw = _ABSENT
    offset: msgspec.Raw = _ABSENT
    cursor: msgspec.Raw = _ABSENT


_Unparsed = msgspec.defstruct(
    "_Unparsed",
    [(name, msgspec.Raw, _ABSENT) for name in _Record.__struct_fields__],
    forbid_unknown_fields=True,
)
_decode = msgspec.json.Decoder(_Record).decode
_encode = msgspec.json.Encoder().encode


def entry_of(line: bytes) -> Entry:
    """Raises `BadLineError` for whatever no log could store."""
    try:
        if len(line) > LONG_BYTES:
            _check_sizes(line)
        record = _decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _refusal(line, error) from None
    check_utf8(line)
    if _repeats_a_field(line, record):
        raise BadLineError("it has a field or a header twice; repeated headers go in 'raw_headers'")
    text = str(record.key) if isinstance(record.key, int) else record.key
    key = _either("key", text, record.key_base64)
    if record.deleted and key is None and record.key is UNSET:
        raise BadLineError('a tombstone needs a key, or "key": null for a Kafka record without one')
    try:
        content = encode_content(_content_of(record), None)
        event_time = record.event_time if isinstance(record.event_time, str) else record.timestamp
        times = _time_in(event_time), None, _time_in(record.deliver_at)
        details = check_details(_headers_of(record), *times)
        if record.deleted:
            details = details or Details()
            details.deleted = True
        return content, check_key(key), details
    except KvlogError as error:
        raise BadLineError(str(error)) from None


def _check_sizes(line: bytes) -> None:
    """Before anything is built of them."""
    fields: Any = msgspec.json.decode(line, type=_Unparsed)
    content_bytes = sum(len(getattr(fields, name)) for name in _CONTENT_FIELDS)
    if len(line) - content_bytes > _DETAILS_BYTES:
        raise BadLineError("its key, headers or other fields are far longer than they may be")
    escapes = line.count(b"\\") - line.count(b"\\\\") + 4 * line.count(b"\\u")
    as_base64 = MAX_CONTENT_BYTES * 4 // 3 + _DETAILS_BYTES
    if content_bytes - escapes > as_base64 or len(fields.value) > MAX_CONTENT_BYTES:
        raise BadLineError(f"its content is longer than it may be, {MAX_CONTENT_BYTES:,} bytes")


def _repeats_a_field(line: bytes, record: _Record) -> bool:
    """msgspec keeps the last one in silence, and then a colon of the line is not accounted for."""
    if not (content := record.content):
        return line.count(b":") > _encode(record).count(b":")
    rest = _encode(msgspec.structs.replace(record, content=""))  # escapes can make it very long
    return line.count(b":") > rest.count(b":") + content.count(":")


def _refusal(line: bytes, error: Exception) -> BadLineError:
    fields = parse_object(line)
    if not isinstance(error, msgspec.ValidationError):
        return BadLineError(
            f"it is not strict JSON, which has no NaN, Infinity or lone surrogate ({error})"
        )
    for name in fields:
        if name not in _Record.__struct_fields__:
            return BadLineError(
                f"it has the field {name[:40]!r}, which 'read --json' does not print; "
                "to store each line as it is, leave out --json"
            )
    if isinstance(fields.get("content"), dict | list | int | float):
        return BadLineError("'content' is a string; give any other JSON as 'value'")
    return BadLineError(f"it is not a message as 'read --json' prints one: {error}")


def _either(field: str, text: str | _Absent, binary: bytes | _Absent) -> bytes | None:
    if not isinstance(binary, bytes):
        return text.encode() if isinstance(text, str) else None
    if isinstance(text, str):
        raise BadLineError(f"it has both {field!r} and '{field}_base64'")
    return binary


def _content_of(record: _Record) -> bytes:
    content = _either("content", record.content, record.content_base64)
    has_value = record.value not in (_ABSENT, _NULL)
    if record.deleted:
        if content or has_value:
            raise BadLineError("it is a tombstone, and a tombstone has no content")
        return b""
    if content is None:
        if record.value == _ABSENT:
            raise BadLineError("it has no 'content', 'content_base64' or 'value'")
        return bytes(record.value)
    if has_value:
        raise BadLineError("it has both a content and a 'value'")
    return content


def _time_in(text: str | _Absent) -> datetime.datetime | None:
    """Not by msgspec, which refuses the "+00" that DuckDB and PostgreSQL write."""
    if not isinstance(text, str):
        return None
    try:
        as_printed = text[10:17:3] == "T::"  # the general parser is far slower
        time = datetime.datetime.fromisoformat(text) if as_printed else parse_date_and_time(text)
    except (ValueError, KvlogError):
        raise BadLineError(f"{text[:40]!r} is not a time such as 2026-03-01T14:30:00Z") from None
    if time.tzinfo is None:
        raise BadLineError(f"its time {text[:40]!r} has no zone; add Z for UTC, or such as +01:00")
    return time


def _headers_of(record: _Record) -> list[tuple[str, str | bytes | None]] | None:
    if not isinstance(record.raw_headers, list):
        return list(record.headers.items()) if record.headers else None
    pairs = [(h.name, _either("value", h.value, h.value_base64)) for h in record.raw_headers]
    if isinstance(record.headers, dict):  # or a change to it would be lost in silence
        last = dict(pairs).items()
        implied = {name: raw.decode(errors="replace") for name, raw in last if raw is not None}
        if implied != {name: text for name, text in record.headers.items() if text is not None}:
            raise BadLineError("its 'headers' and 'raw_headers' differ; leave one of them out")
    return list(pairs)
