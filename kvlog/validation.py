"""Checks a message before it is accepted, since msgspec would encode anything."""

import contextlib
import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from kvlog.options import MAX_LANES
from kvlog_readers.messages import Codec
from kvlog_readers.validation import Time, check_count, check_moment, check_name
from kvlog_store.clock import now_us, to_us
from kvlog_store.errors import ConfigError, MessageTooLargeError
from kvlog_store.format.frames import Body, RawHeaders
from kvlog_store.times import PLAIN_SECONDS, parse_coming_time

MAX_LOG_NAME_BYTES = 255
MAX_DEAD_LOG_NAME_BYTES = 1536
"""A log's and a marker's longest names, escaped and joined."""
MAX_CONTENT_BYTES = 64 * 1024 * 1024
MAX_KEY_BYTES = 64 * 1024
MAX_HEADER_BYTES = 64 * 1024
MAX_HEADER_PAIRS = 65_536
MAX_IDEMPOTENCY_KEY_BYTES = 1024
_PAIR_OVERHEAD_BYTES = 8
_TIME_BYTES = 9
TIMES_US = range(
    to_us(datetime.datetime.min.replace(tzinfo=datetime.UTC)),
    to_us(datetime.datetime.max.replace(tzinfo=datetime.UTC)) + 1,
)

BytesLike = bytes | bytearray | memoryview
Key = str | BytesLike
DeliveryTime = Time | datetime.timedelta
Headers = Mapping[str, str] | Sequence[tuple[str, str | BytesLike | None]]


class Details(msgspec.Struct, gc=False):
    """What a message may have besides its content and key. Messages may share one."""

    size: int = 0
    """About how many bytes these take."""
    headers: dict[str, str] | None = None
    raw_headers: RawHeaders | None = None
    event_time_us: int | None = None
    deliver_at_us: int | None = None
    deleted: bool = False
    partition: int | None = None
    bucket: int | None = None
    identity: tuple[str, int] | None = None
    """The sender and id of a message that is relayed or redriven."""
    audience: str | None = None
    expected_offset: int | None = None
    idempotency_key: str | None = None
    awaited: bool = False
    """Whether its caller is sure to see the outcome, so that no `flush` need report a conflict."""
    body: Body | None = None
    """Messages that came as columns, as Kafka's batches do. One entry of an atomic request stands
    for them all, and they become one frame. Its batch must have no conditions."""

    @property
    def is_extended(self) -> bool:
        """Whether its frame needs an `ExtendedBody`."""
        return (
            self.idempotency_key is not None
            or self.deleted
            or self.event_time_us is not None
            or self.deliver_at_us is not None
            or self.raw_headers is not None
        )


NO_DETAILS = Details()
"""Stands in for those of a message that has none. It is only read."""


def check_log_name(name: str) -> str:
    dead = isinstance(name, str) and name.endswith(".dead")
    return check_name(name, "a log's name", MAX_DEAD_LOG_NAME_BYTES if dead else MAX_LOG_NAME_BYTES)


def _frozen(value: object, what: str, limit: int, expected: str) -> bytes:
    try:
        view = memoryview(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{what} is {expected}, not {type(value).__name__}") from None
    with view:
        if view.nbytes > limit:
            raise MessageTooLargeError(f"{what} has {view.nbytes} bytes, and the limit is {limit}")
        return value if type(value) is bytes else view.tobytes()


def _utf8(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"{what} is not valid Unicode: {error.reason}") from None


def encode_content(value: object, codec: Codec[Any] | None) -> bytes:
    content = value if codec is None else codec.encode(value)
    if type(content) is bytes and len(content) <= MAX_CONTENT_BYTES:
        return content
    if isinstance(content, str):
        raise TypeError("content is bytes, not str; encode it, or open the log with a TextCodec")
    return _frozen(content, "content", MAX_CONTENT_BYTES, "bytes-like")


def check_key(key: object) -> bytes | None:
    if key is None:
        return None
    if isinstance(key, str):
        key = key.encode() if key.isascii() else _utf8(key, "the key")
    if type(key) is bytes and len(key) <= MAX_KEY_BYTES:
        return key
    return _frozen(key, "the key", MAX_KEY_BYTES, "str or bytes")


def check_details(
    headers: object, event_time: object, partition: object, deliver_at: object = None
) -> Details | None:
    """A private copy of these, or None if there is nothing to keep."""
    if headers is None and event_time is None and partition is None and deliver_at is None:
        return None
    details = Details()
    if type(headers) is dict or isinstance(headers, Mapping):
        _take_mapping(details, headers)
    elif isinstance(headers, list | tuple):
        _take_pairs(details, headers)
    elif headers is not None:
        raise TypeError(
            f"headers are a mapping of str to str, or a list of pairs, not {type(headers).__name__}"
        )
    if event_time is not None:
        details.event_time_us = _in_range(to_us(check_moment(event_time)), "event_time", event_time)
        details.size += _TIME_BYTES
    if deliver_at is not None:
        details.deliver_at_us = _in_range(_delivery_us(deliver_at), "deliver_at", deliver_at)
        details.size += _TIME_BYTES
    if partition is not None:
        details.partition = check_count(partition, "partition", least=0, most=MAX_LANES - 1)
    return details if details.size or partition is not None else None


def _in_range(time_us: int, what: str, given: object) -> int:
    if time_us not in TIMES_US:
        raise ConfigError(f"{what} {given} is outside the years 1 to 9999 in UTC")
    return time_us


def _delivery_us(when: object) -> int:
    if isinstance(when, datetime.timedelta):
        return now_us() + when // datetime.timedelta(microseconds=1)
    if isinstance(when, int | float) and 0 < when < PLAIN_SECONDS.start:
        raise TypeError(f"deliver_at is a time; for a delay, give timedelta(seconds={when})")
    return to_us(parse_coming_time(when) if isinstance(when, str) else check_moment(when))


def with_conditions(
    details: Details | None, key: bytes | None, expected_offset: object, idempotency_key: object
) -> Details | None:
    if idempotency_key is not None:
        text = idempotency_key
        if not (
            type(text) is str and text.isascii() and 0 < len(text) <= MAX_IDEMPOTENCY_KEY_BYTES
        ):
            text = _check_idempotency_key(text)
        details = details or Details()
        details.idempotency_key = text
        details.size += len(text)
    if expected_offset is not None:
        offset = check_count(expected_offset, "expected_offset", least=-1, most=2**63)
        if key is None:
            raise ConfigError(
                "expected_offset is that of a key's newest message, so it needs a key"
            )
        details = details or Details()
        details.expected_offset = offset
    return details


def _check_idempotency_key(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"idempotency_key is a str, not {type(text).__name__}")
    if not text:
        raise ConfigError("idempotency_key is empty; give None to store every repeat")
    encoded = _utf8(text[: MAX_IDEMPOTENCY_KEY_BYTES + 1], "idempotency_key")
    if len(encoded) > MAX_IDEMPOTENCY_KEY_BYTES:
        raise MessageTooLargeError(
            f"idempotency_key has more than {MAX_IDEMPOTENCY_KEY_BYTES} bytes of UTF-8"
        )
    return encoded.decode()  # plain str, whatever subclass it was


def check_followed(marker: object, key: object) -> bytes | None:
    if key is not None and getattr(marker, "identifier", None) is not None:
        raise ConfigError(
            "with a key, a named marker would pass the other keys' messages; "
            "use a marker without a name, and keep the consumer's cursor"
        )
    return check_key(key)


def require_key(key: object, what: str) -> bytes:
    """One that may be stored, and so may be longer than `add` allows: a Kafka client's can."""
    if key is None:
        raise TypeError(f"{what} needs a key")
    encoded = _utf8(key, "the key") if isinstance(key, str) else key
    return _frozen(encoded, "the key", MAX_CONTENT_BYTES, "str or bytes")


def check_tombstone(
    key: object, details: Details | None, expected_offset: object, idempotency_key: object
) -> tuple[bytes, Details]:
    checked = require_key(key, "a tombstone")
    details = with_conditions(details, checked, expected_offset, idempotency_key) or Details()
    details.deleted = True
    return checked, details


def _take_mapping(details: Details, headers: Mapping[object, object]) -> None:
    copy = {}
    size = 0
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            kinds = f"{type(name).__name__} to {type(value).__name__}"
            raise TypeError(f"headers map str to str, not {kinds}; for bytes, give a list of pairs")
        encoded_name, encoded = _utf8(name, "a header's name"), _utf8(value, "a header")
        size = _within_limit(size + len(encoded_name) + len(encoded))
        copy[encoded_name.decode()] = encoded.decode()  # plain str, whatever subclass it was
    details.headers, details.size = copy or None, size + _PAIR_OVERHEAD_BYTES * len(copy)


def _take_pairs(details: Details, headers: Sequence[object], *, limited: bool = True) -> None:
    if limited and len(headers) > MAX_HEADER_PAIRS:
        raise MessageTooLargeError(f"there are more than {MAX_HEADER_PAIRS} headers")
    pairs: RawHeaders = []
    size = 0
    for pair in headers:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError("a list of headers holds pairs of a str and a str, bytes or None")
        name, value = _utf8(pair[0], "a header's name"), pair[1]
        if isinstance(value, str):
            value = _utf8(value, "a header")
        elif value is not None:
            value = _frozen(value, "a header", MAX_HEADER_BYTES, "str, bytes or None")
        size += len(name) + len(value or b"")
        if limited:
            _within_limit(size)
        pairs.append((name.decode(), value))
    details.size = size + _PAIR_OVERHEAD_BYTES * len(pairs)
    # What a mapping can hold is stored as one, which every format has.
    with contextlib.suppress(UnicodeDecodeError):
        mapping = {name: value.decode() for name, value in pairs if value is not None}
        if len(mapping) == len(pairs):
            details.headers = mapping or None
            return
    details.raw_headers = pairs


def _within_limit(size: int) -> int:
    if size > MAX_HEADER_BYTES:
        raise MessageTooLargeError(f"the headers have more than {MAX_HEADER_BYTES} bytes")
    return size


def details_of(pairs: RawHeaders) -> Details:
    """For headers that come from a stored message, and may have grown past the limit here."""
    details = Details()
    _take_pairs(details, pairs, limited=False)
    return details
