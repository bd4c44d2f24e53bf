"""The messages that `append` makes of JSON lines."""

import codecs
import json
from collections.abc import Callable
from typing import Any

from kvlog.cli.json_objects import LONG_BYTES, parse_object
from kvlog.cli.lines import BadLineError
from kvlog.validation import MAX_KEY_BYTES, Details

Entry = tuple[bytes, bytes | None, Details | None]
"""A message's content, its key, and whatever else it has."""
Parser = Callable[[bytes], Entry | None]
"""Gives None for a line that is no message, and raises `BadLineError` for a bad one."""

_FIELDS_SHOWN = 10
_MISSING = object()


def json_lines(parse: Callable[[bytes], Entry]) -> Parser:
    def parse_unless_blank(line: bytes) -> Entry | None:
        line = line.removeprefix(codecs.BOM_UTF8)  # of a later file, after cat(1)
        return parse(line) if line and not line.isspace() else None

    return parse_unless_blank


def keyed_by(field: str, line: bytes) -> Entry:
    record = parse_object(line, field)
    value = record[field] if field in record else _find(record, field)
    if value is _MISSING:
        others = f" ({_what_there_is(record, field)})" if len(line) <= LONG_BYTES else ""
        raise BadLineError(f"it has no field {field!r}{others}")
    if value is ...:
        raise BadLineError(f"{field!r} is far longer than a key may be, {MAX_KEY_BYTES:,} bytes")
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
