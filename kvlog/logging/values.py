"""The values of a record's `extra`, as JSON can hold them and with no more than `repr` shows."""

import collections
import dataclasses
import datetime
import decimal
import enum
import math
import uuid
from typing import Any

import attrs
import msgspec

_SCALARS = frozenset(
    (
        *(type(None), bool, int, str, bytes, bytearray, memoryview, decimal.Decimal, uuid.UUID),
        *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, msgspec.Raw),
    )
)
# Containers are known by their `__repr__`, since a subclass with its own may hide items.
_MAPPINGS = frozenset(
    kind.__repr__
    for kind in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
)
_SEQUENCES = frozenset(kind.__repr__ for kind in (list, tuple, set, frozenset))
_HIDING_NOTHING = (object.__repr__, BaseException.__repr__)


def shown(value: object) -> object:
    """Scalars, lists and dicts. What cannot become those without a change becomes text."""
    if type(value) in _SCALARS:
        return value
    try:
        return _shown(value, ())
    except Exception:
        return as_text(value)


def as_text(value: object) -> str:
    """Its `str`, unless its `repr` leaves some of that out. Valid Unicode, unlike some paths."""
    try:
        text = str(value)
        if type(value).__repr__ not in _HIDING_NOTHING:
            allowed = repr(value)
            if text not in allowed and repr(text) not in allowed:
                text = allowed
    except Exception:
        text = object.__repr__(value)
    return text.encode(errors="backslashreplace").decode()


def _shown(value: Any, within: tuple[int, ...]) -> object:
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if kind is float:
        return value if math.isfinite(value) else str(value)
    if id(value) in within:
        raise ValueError("the value holds itself")
    within += (id(value),)
    if kind.__repr__ in _SEQUENCES:
        return [_shown(item, within) for item in value]
    if kind.__repr__ in _MAPPINGS:
        items = {_name(key): _shown(item, within) for key, item in value.items()}
        return items if len(items) == len(value) else as_text(value)
    if isinstance(value, enum.Enum) and repr(value.value) in repr(value):
        return _shown(value.value, within)
    if (names := _field_names(value)) is not None:
        fields = {name: getattr(value, name) for name in names}
        listed = ", ".join(f"{name}={field!r}" for name, field in fields.items())
        if repr(value).endswith(f"({listed})"):
            return _shown([*value] if isinstance(value, tuple) else fields, within)
    return as_text(value)


def _name(key: object) -> str:
    if isinstance(key, enum.Enum):
        key = shown(key)
    return str(msgspec.to_builtins(key)) if type(key) in _SCALARS else as_text(key)


def _field_names(value: Any) -> list[str] | None:
    """Those that a generated `repr` would show, if it is a class of fields."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.repr]
    if attrs.has(kind):
        return [field.name for field in attrs.fields(kind) if field.repr]
    if isinstance(value, msgspec.Struct):
        return [n for n in value.__struct_fields__ if getattr(value, n) is not msgspec.UNSET]
    return list(kind._fields) if isinstance(value, tuple) and hasattr(kind, "_fields") else None
