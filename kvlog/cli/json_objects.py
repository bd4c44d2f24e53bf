"""Lines of JSON as objects. A long line is never parsed whole: that can take 30 times its size."""

import codecs
import json
import random
from typing import Any, TypedDict, cast

import msgspec

from kvlog.cli.lines import BadLineError

LONG_BYTES = 1024 * 1024

_ARRAY_HINT = "; jq -c '.[]' turns an array into JSON Lines"
_NOT_JSON = "it is not one whole JSON object"
_as_raw = msgspec.json.Decoder(msgspec.Raw).decode


def parse_object(line: bytes, path: str = "") -> dict[str, Any]:
    """Of a long line, only the fields on a dotted `path`, with `...` for a long value."""
    if len(line) > LONG_BYTES:
        return _parse_long(line, path)
    if type(record := _parse(line)) is not dict:
        hint = _ARRAY_HINT if type(record) is list else ""
        raise BadLineError(f"it is JSON, but not an object{hint}")
    return record


def is_json(text: bytes) -> bool:
    try:
        _as_raw(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def is_pythons_json(text: bytes) -> bool:
    """Python's json also writes NaN, Infinity and half a surrogate pair."""
    suspect = b"NaN" in text or b"Infinity" in text or b"\\u" in text
    return suspect and is_json(_Masks(text).put_on(text))


def check_utf8(line: bytes) -> None:
    """msgspec does not check the text that it skips."""
    at = len(line) if line.isascii() else 0
    try:
        while at < len(line):
            end = at + LONG_BYTES
            at += codecs.utf_8_decode(line[at:end], "strict", end >= len(line))[1]
    except UnicodeDecodeError as error:
        raise BadLineError(f"{_NOT_JSON}: byte {at + error.start + 1} is not UTF-8") from None


def _parse(text: bytes) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        check_utf8(text)
    try:
        return json.loads(text.decode())  # slower, but it takes all that Python's json writes
    except json.JSONDecodeError as error:
        if error.doc.strip() == "[":
            raise BadLineError(f"it starts an array{_ARRAY_HINT}") from None
        near = error.doc[max(0, error.pos - 1) :][:20]
        raise BadLineError(f"{_NOT_JSON}, near {near!r}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise BadLineError(f"{_NOT_JSON}: {error}") from None


def _parse_long(line: bytes, path: str) -> dict[str, Any]:
    if line[:LONG_BYTES].lstrip().startswith(b"["):
        raise BadLineError(f"it starts an array{_ARRAY_HINT}")
    check_utf8(line)
    masks = _Masks(None if is_json(line) else line)
    try:
        return _fields_on(path, masks.put_on(line), masks)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLineError(f"{_NOT_JSON}: {error}") from None


def _fields_on(path: str, text: bytes | msgspec.Raw, masks: "_Masks") -> dict[str, Any]:
    parts = path.split(".")
    names = [".".join(parts[: count + 1]) for count in range(len(parts))]
    wanted = TypedDict("wanted", dict.fromkeys(names, msgspec.Raw), total=False)  # type: ignore[misc]
    fields: dict[str, Any] = {}
    for name, raw in cast(dict[str, msgspec.Raw], msgspec.json.decode(text, type=wanted)).items():
        if len(raw) <= LONG_BYTES:
            fields[name] = _parse(masks.take_off(b" %b " % bytes(raw)))  # a mask has spaces
        elif name != path and memoryview(raw)[0] == ord("{"):
            fields[name] = _fields_on(path[len(name) + 1 :], raw, masks)
        else:
            fields[name] = ...
    return fields


class _Masks:
    """Stand-ins for what only Python's json takes. They are valid in a string and outside one."""

    def __init__(self, text: bytes | None) -> None:
        self._pairs: list[tuple[bytes, bytes]] = []
        if text is not None:
            tag = b"0E"
            while tag in text:
                tag += b"%d" % random.randrange(1000)
            for digit, word in enumerate((b"NaN", b"-Infinity", b"Infinity")):
                self._pairs.append((word, b" %b%d " % (tag, digit)))
            self._pairs += [(b"\\u" + d, b"\\n" + tag + d) for d in (b"d", b"D")]

    def put_on(self, text: bytes) -> bytes:
        for word, mask in self._pairs:
            text = text.replace(word, mask)
        return text

    def take_off(self, text: bytes) -> bytes:
        for word, mask in self._pairs:
            text = text.replace(mask, word)
        return text
