"""Codecs, which let a log take and give typed values."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

import msgspec

from kvlog.round_trip import first_change

_T = TypeVar("_T")


class _MsgspecCodec(Generic[_T]):
    _encode: Callable[[object], bytes]
    _decode: Callable[[bytes], _T]
    _type: object

    def encode(self, value: _T, /) -> bytes:
        # msgspec encodes whatever it is given. Better an error here than in every reader.
        content = self._encode(value)
        try:
            back = self._decode(content)
        except msgspec.DecodeError as error:
            problem: str | None = str(error)
        else:
            if self._type is Any and back == value:
                return content
            problem = first_change(value, back)
        if problem:
            raise TypeError(f"{self!r} cannot take this {type(value).__name__}: {problem}")
        return content

    def decode(self, content: bytes, /) -> _T:
        return self._decode(content)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._type == self._type

    def __hash__(self) -> int:
        return hash((type(self), self._type))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._type,)

    def __repr__(self) -> str:
        name = self._type.__name__ if isinstance(self._type, type) else self._type
        return f"{type(self).__name__}({name})"


class JsonCodec(_MsgspecCodec[_T]):
    """Values of a type that msgspec knows, as JSON. With no type, any JSON value."""

    @overload
    def __init__(self, type: type[_T]) -> None: ...

    @overload
    def __init__(self: "JsonCodec[Any]", type: object = Any) -> None: ...

    def __init__(self, type: Any = Any) -> None:
        self._type = type
        self._encode = msgspec.json.Encoder().encode
        self._decode = msgspec.json.Decoder(type).decode


class MsgpackCodec(_MsgspecCodec[_T]):
    """Values of a type that msgspec knows, as MessagePack. With no type, any such value."""

    @overload
    def __init__(self, type: type[_T]) -> None: ...

    @overload
    def __init__(self: "MsgpackCodec[Any]", type: object = Any) -> None: ...

    def __init__(self, type: Any = Any) -> None:
        self._type = type
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(type).decode


class TextCodec:
    """`str` values, as UTF-8."""

    def encode(self, value: str, /) -> bytes:
        if not isinstance(value, str):
            raise TypeError(f"a TextCodec takes str, not {type(value).__name__}")
        return value.encode()

    def decode(self, content: bytes, /) -> str:
        return content.decode()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return "TextCodec()"
