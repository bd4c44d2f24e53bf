"""The messages that `append` makes of JSON lines."""

import codecs
import json
from collections.abc import Callable
from typing import Any

import msgspec

from kvlog.cli.lines import BadLineError
from kvlog.validation import MAX_KEY_BYTES, Details

Entry = tuple[bytes, bytes | None, Details | None]
"""A message's content, its key, and whatever else it has."""
Parser = Callable[[bytes], Entry | None]
"""Gives None for a line that is no message, and raises `BadLineError` for a bad one."""

_FIELDS_SHOWN = 10
_ARRAY_HINT = "; jq -c '.[]' turns an array into JSON Lines"
_MISSING = object()


def json_lines(parse: Callable[[bytes], Entry]) -> Parser:
    def parse_unless_blank(line: bytes) -> Entry | None:
        line = line.removeprefix(codecs.BOM_UTF8)  # of a later file, after cat(1)
        return parse(line) if line and not line.isspace() else None

    return parse_unless_blank


def parse_object(line: bytes) -> dict[str, Any]:
    try:
        record = msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        record = _parse_like_python(line)
    if type(record) is not dict:
        hint = _ARRAY_HINT if type(record) is list else ""
        raise BadLineError(f"it is JSON, but not an object{hint}")
    return record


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


def keyed_by(field: str, line: bytes) -> Entry:
    record = parse_object(line)
    value = record[field] if field in record else _find(record, field)
    if value is _MISSING:
        raise BadLineError(f"it has no field {field!r} ({_what_there_is(record, field)})")
    if type(value) not in (str, int):
        raise BadLineError(f"{field!r} is {_shown(value)}, and a key is a string or an integer")
    try:
        key = str(value).encode()
    except UnicodeEncodeError:
        raise BadLineError(f"{field!r} has half of a surrogate pair, which is not text") from None
    if len(key) > MAX_KEY_BYTES:
        raise BadLineError(f"its key has {len(key):,} bytes, and the limit is {MAX_KEY_BYTES:,}")
    return line, key, None


def _find(record: dict[str, Any], path: str) -> object:
    """A dot goes into an object, unless a field has it in its name. The longest name wins."""
    if path in record:
        return record[path]
    dot = len(path)
    while (dot := path.rfind(".", 0, dot)) >= 0:
        inner = record.get(path[:dot])
        if type(inner) is dict and (value := _find(inner, path[dot + 1 :])) is not _MISSING:
            return value
    return _MISSING


def _what_there_is(record: dict[str, Any], path: str) -> str:
    """At the deepest part of the path that exists."""
    owner, found = "it", record
    while "." in path:
        path = path.rpartition(".")[0]
        if (value := _find(record, path)) is not _MISSING:
            if type(value) is not dict:
                return f"{path!r} is {_shown(value)}"
            owner, found = repr(path), value
            break
    names = ", ".join(repr(name[:40]) for name in list(found)[:_FIELDS_SHOWN])
    return f"{owner} has {names or 'none'}"


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:40]
