"""Decodes and encodes a message by its schema.

A schema is a list of fields such as `name?@2-4:int32=-1`: a name, `?` if it may be null, the
versions that have it, its type, and the value that stands in where it is absent. `[int32]` is an
array, and `[ ... ]` around further fields is an array of structures.

In a *flexible* version, lengths are varints, and each structure ends with tagged fields. Those are
all optional, so none is read or written.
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
_CODES = {"bool": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uuid": "16s"}
_FIXED = {kind: struct.Struct(f">{code}") for kind, code in _CODES.items()}
_EMPTY = {"string": "", "bytes": b"", "uuid": bytes(16)}
_BYTE = struct.Struct("B")
_MAX_STRING_BYTES = 2**15 - 1
NO_TAGS = b"\0"
NEVER = 2**15
"""Past any version."""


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

    def fixed(self, layout: struct.Struct) -> Any:
        value = layout.unpack_from(self.data, self.at)[0]
        self.at += layout.size
        return value

    def varint(self) -> int:
        number = 0
        for shift in range(0, 35, 7):
            byte: int = self.fixed(_BYTE)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ProtocolError("a number in the request is too long")

    def blob(self, size: int, nullable: bool) -> bytes | None:
        if size == -1 and nullable:
            return None
        if not 0 <= size <= len(self.data) - self.at:
            raise ProtocolError("a length in the request is out of range")
        self.at += size
        return self.data[self.at - size : self.at]

    def text(self, size: int, nullable: bool) -> str | None:
        if size > _MAX_STRING_BYTES:  # it may be sent to a client that has no flexible versions
            raise ProtocolError(f"a string in the request has over {_MAX_STRING_BYTES} bytes")
        blob = self.blob(size, nullable)
        return None if blob is None else blob.decode()

    def array(self, count: int, read: "_Reader", nullable: bool) -> list[Any] | None:
        if count == -1 and nullable:
            return None
        if not 0 <= count <= MAX_ARRAY_ITEMS - self.items:
            raise ProtocolError(f"the request's arrays have more than {MAX_ARRAY_ITEMS} items")
        self.items += count
        return [read(self) for _ in range(count)]

    def skip_tags(self) -> None:
        if count := self.varint():
            self.array(count, Input._skip_tag, False)

    def _skip_tag(self) -> None:
        self.varint()
        self.blob(self.varint(), False)


_Reader = Callable[[Input], Any]
_Writer = Callable[[list[bytes], Any], None]
_Length = Callable[[int], bytes]


@attrs.frozen(eq=False)
class Schema:
    fields: tuple[Field, ...]
    flexible_from: int

    @classmethod
    def parse(cls, text: str, flexible_from: int = NEVER) -> "Schema":
        return cls(tuple(_parse(iter(text.split()), flexible_from)), flexible_from)

    def fields_of(self, version: int) -> list[Field]:
        return [field for field in self.fields if version in field.versions]

    def decode(self, version: int, source: Input) -> Decoded:
        """Raises `ProtocolError`."""
        try:
            message: Decoded = _reader(self, version)(source)
        except struct.error:
            raise ProtocolError("the request is cut short") from None
        except UnicodeDecodeError:
            raise ProtocolError("a string in the request is not UTF-8") from None
        return message

    def encode(self, version: int, values: Values, start: bytes = b"") -> bytes:
        """Values that this version has no field for are left out."""
        parts = [start]
        _writer(self, version)(parts, values)
        return b"".join(parts)


def _parse(words: Iterator[str], flexible_from: int) -> Iterator[Field]:
    for word in words:
        if word == "]":
            return
        if (match := _FIELD.fullmatch(word)) is None:
            raise ValueError(f"{word!r} is not a field")
        name, nullable, first, last, is_array, kind, default = match.groups()
        empty = () if is_array else _EMPTY.get(kind, 0)
        yield Field(
            name=name,
            kind=kind or Schema(tuple(_parse(words, flexible_from)), flexible_from),
            is_array=bool(is_array),
            nullable=bool(nullable),
            versions=range(int(first or 0), int(last or NEVER) + 1),
            default=int(default) if default else None if nullable else empty,
        )


@functools.cache
def _reader(schema: Schema, version: int) -> _Reader:
    is_flexible, fields = version >= schema.flexible_from, schema.fields_of(version)
    present = [(field.name, _field_reader(field, version, is_flexible)) for field in fields]
    absent = {field.name: field.default for field in schema.fields if field not in fields}

    def read(source: Input) -> Decoded:
        message = Decoded(**{name: step(source) for name, step in present}, **absent)
        if is_flexible:
            source.skip_tags()
        return message

    return read


def _field_reader(field: Field, version: int, is_flexible: bool) -> _Reader:
    kind, nullable, layout = field.kind, field.nullable, _length_layout(field)
    length: _Reader = (lambda s: s.varint() - 1) if is_flexible else (lambda s: s.fixed(layout))
    if field.is_array:
        single = attrs.evolve(field, is_array=False, nullable=False)
        item = _field_reader(single, version, is_flexible)
        return lambda source: source.array(length(source), item, nullable)
    if isinstance(kind, Schema):
        return _reader(kind, version)
    if kind == "string":
        return lambda source: source.text(length(source), nullable)
    if kind == "bytes":
        return lambda source: source.blob(length(source), nullable)
    return functools.partial(Input.fixed, layout=_FIXED[kind])


@functools.cache
def _writer(schema: Schema, version: int) -> _Writer:
    is_flexible, fields = version >= schema.flexible_from, schema.fields_of(version)
    steps = [(f.name, f.default, _field_writer(f, version, is_flexible)) for f in fields]

    def write(parts: list[bytes], values: Values) -> None:
        for name, default, step in steps:
            step(parts, values.get(name, default))
        if is_flexible:
            parts.append(NO_TAGS)

    return write


def _field_writer(field: Field, version: int, is_flexible: bool) -> _Writer:
    kind, length = field.kind, _compact_length if is_flexible else _length_layout(field).pack
    if field.is_array:
        item = _field_writer(attrs.evolve(field, is_array=False), version, is_flexible)
        return functools.partial(_write_array, length, item)
    if isinstance(kind, Schema):
        return _writer(kind, version)
    if kind == "string":
        return lambda parts, text: _write_blob(
            length, parts, None if text is None else text.encode()
        )
    if kind == "bytes":
        return functools.partial(_write_blob, length)
    pack = _FIXED[kind].pack
    return lambda parts, value: parts.append(pack(value))


def _length_layout(field: Field) -> struct.Struct:
    return _FIXED["int16" if field.kind == "string" and not field.is_array else "int32"]


@functools.lru_cache(1024)
def _compact_length(size: int) -> bytes:
    rest, data = size + 1, bytearray()
    while rest > 0x7F:
        data.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes((*data, rest))


def _write_array(
    length: _Length, write: _Writer, parts: list[bytes], items: list[Any] | None
) -> None:
    parts.append(length(-1 if items is None else len(items)))
    for item in items or ():
        write(parts, item)


def _write_blob(length: _Length, parts: list[bytes], blob: bytes | None) -> None:
    parts += (length(-1),) if blob is None else (length(len(blob)), blob)
