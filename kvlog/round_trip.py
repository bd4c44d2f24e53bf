"""Whether a value that was encoded and decoded again is still the same value.

A container may come back as another class, and a date, UUID or Decimal as its usual text.
"""

import collections
import datetime
from typing import Any

import msgspec

_KEPT = (bytes, bytearray, memoryview, datetime.datetime)
_ENCODED_ALREADY = "\0msgspec.Raw or Ext"
_pack = msgspec.msgpack.Encoder().encode


def first_change(given: object, back: object) -> str | None:
    """Such as "inf at $['a'][0] would be read as None". None if nothing has changed."""
    try:
        if _pack(given) == _pack(back):  # not the values' own `==`, which may skip fields
            return None
    except OverflowError:  # MessagePack has no integers beyond 64 bits
        pass
    given, back = _as_builtins(given), _as_builtins(back)
    return None if given == back else _change(given, back, "$")


def _as_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=_KEPT, enc_hook=lambda _: _ENCODED_ALREADY)


def _change(given: Any, back: Any, path: str) -> str | None:
    """Of two values that are not equal."""
    if isinstance(given, dict) and isinstance(back, dict):
        for key, item in given.items():  # `back` may have more, since fields have defaults
            if key not in back:
                fate = "be dropped" if isinstance(key, str) else "become a string"
                return f"the key {key!r:.40} at {path} would {fate}"
            if item != back[key] and (change := _change(item, back[key], f"{path}[{key!r:.40}]")):
                return change
        return None
    if isinstance(given, list | tuple) and isinstance(back, list | tuple):
        if len(given) != len(back):
            return f"{len(back)} of the {len(given)} items at {path} would be left"
        if list(given) != list(back):
            for index, (item, other) in enumerate(zip(given, back, strict=True)):
                if item != other and (change := _change(item, other, f"{path}[{index}]")):
                    return None if _unordered(given) == _unordered(back) else change
        return None
    if given == _ENCODED_ALREADY or _means_the_same(given, back):
        return None
    return f"{given!r:.60} at {path} would be read as {back!r:.60}"


def _unordered(value: Any) -> object:
    """A set comes here as a list, and two equal sets may list their members in two orders."""
    if isinstance(value, dict):
        return frozenset((key, _unordered(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return frozenset(collections.Counter(map(_unordered, value)).items())
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _means_the_same(given: Any, back: Any) -> bool:
    if isinstance(given, datetime.datetime) or isinstance(back, datetime.datetime):
        first, second = (msgspec.convert(time, datetime.datetime) for time in (given, back))
        return not first - second  # `==` is never true across zones in an hour that is repeated
    return isinstance(given, int | float) and str(given) == str(back)  # NaN, or one for a Decimal
