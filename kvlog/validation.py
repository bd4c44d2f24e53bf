"""Checks a message before it is accepted, since msgspec would encode anything."""

from collections.abc import Mapping

from kvlog_store.errors import ConfigError, MessageTooLargeError

MAX_CONTENT_BYTES = 64 * 1024 * 1024
MAX_KEY_BYTES = 64 * 1024
MAX_HEADER_BYTES = 64 * 1024

BytesLike = bytes | bytearray | memoryview
Key = str | BytesLike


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


def check_content(content: object) -> bytes:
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


def check_headers(headers: object) -> tuple[dict[str, str] | None, int]:
    """A private copy, or None for no headers, and about how many bytes they take."""
    if headers is None:
        return None, 0
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers are a mapping of str to str, not {type(headers).__name__}")
    copy = {}
    size = 0
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            kinds = f"{type(name).__name__} to {type(value).__name__}"
            raise TypeError(f"headers map str to str, not {kinds}")
        encoded_name, encoded = _utf8(name, "a header's name"), _utf8(value, "a header")
        size += len(encoded_name) + len(encoded)
        if size > MAX_HEADER_BYTES:
            raise MessageTooLargeError(f"the headers have more than {MAX_HEADER_BYTES} bytes")
        copy[encoded_name.decode()] = encoded.decode()  # plain str, whatever subclass it was
    return copy or None, size + 6 * len(copy)
