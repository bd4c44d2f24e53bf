"""Decodes and encodes a message by its schema.

A schema is a list of fields such as `name?@2-4:int32=-1`: a name, `?` if it may be null, the
versions that have it, its type, and the value that stands in where it is absent. `[int32]` is an
array, and `[ ... ]` around further fields is an array of structures.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import attrs

from kvlog.kafka.protocol.errors import ProtocolError

MAX_ARRAY_ITEMS = 50_000
"""In all of a request's arrays together. Each item costs far more decoded than on the wire."""

Decoded = SimpleNamespace
Values = Mapping[str, Any]

_FIELD = re.compile(r"(\w+)(\?)?(?:@(\d+)(?:-(\d+))?)?:(\[)?(\w*)\]?(?:=(-?\d+))?")
_LAYOUTS = {"bool": ">?", "int8": ">b", "int16": ">h", "int32": ">i", "int64": ">q"}
_NUMBERS = {kind: struct.Struct(layout) for kind, layout in _LAYOUTS.items()}
_INT16, _INT32 = _NUMBERS["int16"], _NUMBERS["int32"]


@attrs.frozen(kw_only=True)
class Field:
    name: str
    kind: "str | Schema"
    is_array: bool
    nullable: bool
    versions: range
    default: Any


class Input:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data = data
        self.at = at
        self.items = 0

    def number(self, layout: struct.Struct) -> int:
        value: int = layout.unpack_from(self.data, self.at)[0]
        self.at += layout.size
        return value

    def blob(self, layout: struct.Struct, nullable: bool) -> bytes | None:
        size = self.number(layout)
        if size == -1 and nullable:
            return None
        if not 0 <= size <= len(self.data) - self.at:
            raise ProtocolError("a length in the request is out of range")
        self.at += size
        return self.data[self.at - size : self.at]

    def text(self, nullable: bool) -> str | None:
        blob = self.blob(_INT16, nullable)
        return None if blob is None else blob.decode()

    def array(self, read: "_Reader", nullable: bool) -> list[Any] | None:
        count = self.number(_INT32)
        if count == -1 and nullable:
            return None
        if not 0 <= count <= MAX_ARRAY_ITEMS - self.items:
            raise ProtocolError(f"the request's arrays have more than {MAX_ARRAY_ITEMS} items")
        self.items += count
        return [read(self) for _ in range(count)]


_Reader = Callable[[Input], Any]
_Writer = Callable[[list[bytes], Any], None]


@attrs.frozen(eq=False)
class Schema:
    fields: tuple[Field, ...]

    @classmethod
    def parse(cls, text: str) -> "Schema":
        return cls(tuple(_parse(iter(text.split()))))

    def decode(self, version: int, source: Input) -> Decoded:
        """Raises `ProtocolError`."""
        try:
            message: Decoded = _reader(self, version)(source)
        except struct.error:
            raise ProtocolError("the request is cut short") from None
        except UnicodeDecodeError:
            raise ProtocolError("a string in the request is not UTF-8") from None
        return message

    def encode(self, version: int, values: Values) -> bytes:
        """Values that this version has no field for are left out."""
        parts: list[bytes] = []
        _writer(self, version)(parts, values)
        return b"".join(parts)


def _parse(words: Iterator[str]) -> Iterator[Field]:
    for word in words:
        if word == "]":
            return
        if (match := _FIELD.fullmatch(word)) is None:
            raise ValueError(f"{word!r} is not a field")
        name, nullable, first, last, is_array, kind, default = match.groups()
        empty = () if is_array else {"string": "", "bytes": b""}.get(kind, 0)
        yield Field(
            name=name,
            kind=kind or Schema(tuple(_parse(words))),
            is_array=bool(is_array),
            nullable=bool(nullable),
            versions=range(int(first or 0), int(last or 2**15) + 1),
            default=int(default) if default else None if nullable else empty,
        )


@functools.cache
def _reader(schema: Schema, version: int) -> _Reader:
    present = [(f.name, _field_reader(f, version)) for f in schema.fields if version in f.versions]
    absent = {f.name: f.default for f in schema.fields if version not in f.versions}
    return lambda source: Decoded(**{name: read(source) for name, read in present}, **absent)


def _field_reader(field: Field, version: int) -> _Reader:
    kind, nullable = field.kind, field.nullable
    if field.is_array:
        item = _field_reader(attrs.evolve(field, is_array=False, nullable=False), version)
        return lambda source: source.array(item, nullable)
    if isinstance(kind, Schema):
        return _reader(kind, version)
    if kind == "string":
        return lambda source: source.text(nullable)
    if kind == "bytes":
        return lambda source: source.blob(_INT32, nullable)
    layout = _NUMBERS[kind]
    return lambda source: source.number(layout)


@functools.cache
def _writer(schema: Schema, version: int) -> _Writer:
    fields = [field for field in schema.fields if version in field.versions]
    steps = [(field.name, field.default, _field_writer(field, version)) for field in fields]

    def write(parts: list[bytes], values: Values) -> None:
        for name, default, step in steps:
            step(parts, values.get(name, default))

    return write


def _field_writer(field: Field, version: int) -> _Writer:
    kind = field.kind
    if field.is_array:
        item = _field_writer(attrs.evolve(field, is_array=False), version)
        return functools.partial(_write_array, item)
    if isinstance(kind, Schema):
        return _writer(kind, version)
    if kind == "string":
        return lambda parts, text: _write_blob(
            _INT16, parts, text if text is None else text.encode()
        )
    if kind == "bytes":
        return functools.partial(_write_blob, _INT32)
    pack = _NUMBERS[kind].pack
    return lambda parts, number: parts.append(pack(number))


def _write_array(write: _Writer, parts: list[bytes], items: list[Any] | None) -> None:
    parts.append(_INT32.pack(-1 if items is None else len(items)))
    for item in items or ():
        write(parts, item)


def _write_blob(layout: struct.Struct, parts: list[bytes], blob: bytes | None) -> None:
    parts += (layout.pack(-1),) if blob is None else (layout.pack(len(blob)), blob)
