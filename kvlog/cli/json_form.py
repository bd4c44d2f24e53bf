"""A message as a JSON object: what `read --json` prints, and `append --json` takes."""

import base64
import datetime
from collections.abc import Mapping

import msgspec
from msgspec import UNSET, UnsetType

from kvlog import Message
from kvlog.cli.entries import Entry, parse_object
from kvlog.cli.lines import BadLineError
from kvlog.validation import (
    MAX_CONTENT_BYTES,
    check_details,
    check_key,
    check_tombstone,
    encode_content,
)
from kvlog_store.errors import KvlogError

LONGEST_LINE_BYTES = 6 * MAX_CONTENT_BYTES + 16 * 1024 * 1024
"""A byte can take six as an escape. The rest is for the key and the headers."""

_ABSENT = msgspec.Raw()
_NULL = msgspec.Raw(b"null")
_as_raw = msgspec.json.Decoder(msgspec.Raw).decode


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
    try:
        _as_raw(content)
    except (msgspec.DecodeError, RecursionError):
        return None
    return msgspec.Raw(content.translate(None, b"\r\n"))


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    value: str | None = None
    value_base64: bytes | None = None


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    """A null counts as left out, since that is how tables write an absent field."""

    content: str | None = None
    content_base64: bytes | None = None
    value: msgspec.Raw = _ABSENT
    key: str | int | None = None
    key_base64: bytes | None = None
    headers: dict[str, str | None] | None = None
    raw_headers: list[_Header] | None = None
    event_time: str | None = None
    timestamp: str | None = None
    deleted: bool | None = None
    # The log that stores the message gives it these anew.
    sender_id: msgspec.Raw = _ABSENT
    id: msgspec.Raw = _ABSENT
    partition: msgspec.Raw = _ABSENT
    bucket: msgspec.Raw = _ABSENT
    lane: msgspec.Raw = _ABSENT
    offset: msgspec.Raw = _ABSENT
    cursor: msgspec.Raw = _ABSENT


_decode = msgspec.json.Decoder(_Record).decode


def entry_of(line: bytes) -> Entry:
    """Raises `BadLineError` for whatever no log could store."""
    try:
        record = _decode(line.decode())  # from bytes, it would not check the text of `value`
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _refusal(line, error) from None
    key = _either("key", None if record.key is None else str(record.key), record.key_base64)
    if record.deleted and key is None:
        raise BadLineError("it is a tombstone, and a tombstone needs a key")
    try:
        content = encode_content(_content_of(record), None)
        details = check_details(_headers_of(record), _time_of(record), None)
        if record.deleted:
            details = check_tombstone(key, details, None, None)[1]
        return content, check_key(key), details
    except KvlogError as error:
        raise BadLineError(str(error)) from None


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


def _either(field: str, text: str | None, binary: bytes | None) -> bytes | None:
    if text is not None and binary is not None:
        raise BadLineError(f"it has both {field!r} and '{field}_base64'")
    return binary if text is None else text.encode()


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


def _time_of(record: _Record) -> datetime.datetime | None:
    """Not by msgspec, which refuses the "+00" that DuckDB and PostgreSQL write."""
    if (text := record.timestamp if record.event_time is None else record.event_time) is None:
        return None
    try:
        time = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise BadLineError(f"{text[:40]!r} is not a time such as 2026-03-01T14:30:00Z") from None
    if time.tzinfo is None:
        raise BadLineError(f"its time {text[:40]!r} has no zone; add Z for UTC, or such as +01:00")
    return time


def _headers_of(record: _Record) -> list[tuple[str, str | bytes | None]] | None:
    if record.raw_headers is None:
        return list(record.headers.items()) if record.headers else None
    pairs = [(h.name, _either("value", h.value, h.value_base64)) for h in record.raw_headers]
    if record.headers is not None:  # or a change to it would be lost in silence
        last = dict(pairs).items()
        implied = {name: raw.decode(errors="replace") for name, raw in last if raw is not None}
        if implied != {name: text for name, text in record.headers.items() if text is not None}:
            raise BadLineError("its 'headers' and 'raw_headers' differ; leave one of them out")
    return list(pairs)
