"""A log's options as they are stored, in JSON's types. Pure functions, no I/O.

The basic options are always written. Any other is left out while it has its default, so only a
log that uses an option is closed to the releases before it.
"""

from collections.abc import Mapping

import attrs
import msgspec

from kvlog_store.errors import unsupported
from kvlog_store.records import Provisional, StoredOptions, fixed
from kvlog_store.schemas import analysed

_BASIC = frozenset(
    {"partitions", "buckets", "timeslice", "durable"}
    | {"ttl", "max_bytes", "when_full", "delete_when_read"}
)
_FIELDS = attrs.fields_dict(analysed(StoredOptions))
_PROVISIONAL = "provisional"
_STAGES = ("bare", "configured")


def encode_options(options: StoredOptions) -> dict[str, object]:
    encoded = {
        name: value
        for name, value in msgspec.to_builtins(fixed(options)).items()
        if name in _BASIC or value != _FIELDS[name].default
    }
    if isinstance(options, Provisional):
        encoded[_PROVISIONAL] = _STAGES[options.configured]
    return encoded


def decode_options(stored: Mapping[str, object], where: str) -> StoredOptions:
    """`stored` is known to be undamaged, so a name or value that is unknown here is a newer one."""
    if (stage := stored.get(_PROVISIONAL)) in _STAGES:
        rest = decode_options({k: v for k, v in stored.items() if k != _PROVISIONAL}, where)
        return Provisional(**attrs.asdict(rest), configured=stage == _STAGES[True])
    for name, value in stored.items():
        if name not in _FIELDS:
            raise unsupported(where, f"the option {name!r}")
        try:
            msgspec.convert({name: value}, StoredOptions)
        except msgspec.ValidationError:
            raise unsupported(where, f"{name}={value!r}") from None
    return msgspec.convert(stored, StoredOptions)
