"""The options of `open_log` and `configure`: their types, limits and defaults."""

import difflib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

import attrs

from kvlog_readers.messages import Codec
from kvlog_readers.validation import (
    Duration,
    Size,
    check_choice,
    check_count,
    check_duration,
    check_size,
)
from kvlog_store.errors import ConfigError
from kvlog_store.records import (
    SHAPE,
    Compression,
    Partitioner,
    Provisional,
    StoredOptions,
    WhenFull,
    fixed,
)
from kvlog_store.units import parse_lifetime, quoted

MAX_LANES = 512
MIN_BYTES_A_LANE = 32 * 1024
MAX_BATCH_SIZE = 1_000_000


class ChangeableOptions(TypedDict, total=False):
    durable: bool
    ttl: Duration | None
    max_bytes: Size | None
    when_full: WhenFull | Literal["drop-oldest"]
    keep_bytes: Size | None
    delete_when_read: bool
    compact: bool
    tombstone_ttl: Duration
    compression: Compression | None


class LogOptions(ChangeableOptions, total=False):
    partitions: int
    buckets: int
    timeslice: Duration
    partitioner: Partitioner
    send_delay: Duration | None
    send_batch_size: int
    max_write_time: Duration
    max_read_time: Duration
    read_interval: Duration
    read_batch_size: int
    read_lag_time: Duration


@attrs.frozen(kw_only=True)
class ManagerOptions:
    label: str
    read_partitions: frozenset[int] | None
    read_only: bool


@attrs.frozen(kw_only=True)
class LocalOptions:
    """The options of one opening, which are not stored."""

    max_write_time: float
    max_read_time: float
    send_delay: float | None = None
    send_batch_size: int = 4096
    read_interval: float = 0.05
    read_batch_size: int = 10_000
    read_lag_time: float = 0.0
    codec: Codec[Any] | None = None


def check_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} is True or False, not {type(value).__name__}")
    return value


def _check_limit(check: "_Check", value: object, what: str) -> object:
    """Elsewhere, 0 or -1 often stands for no limit."""
    if isinstance(value, str) and not re.search("^[^-]*[1-9]", value):
        raise ConfigError(f"{what}: {quoted(value)} is not a limit; for no limit, write none")
    return check(value, what)


def _check_codec(value: object, what: str) -> object:
    methods = [getattr(value, name, None) for name in ("encode", "decode")]
    if isinstance(value, type) or not all(map(callable, methods)):
        raise TypeError(f"{what} is an object with encode(value) and decode(content): {value!r}")
    return value


_Check = Callable[[object, str], object]
_positive_duration = functools.partial(check_duration, least=0.001)
_lifetime = functools.partial(check_duration, parse=parse_lifetime)
_log_size = functools.partial(check_size, least=MIN_BYTES_A_LANE, most=2**62)
_CHECKS: dict[str, _Check] = {
    "partitions": functools.partial(check_count, most=MAX_LANES),
    "buckets": functools.partial(check_count, most=MAX_LANES),
    "timeslice": _positive_duration,
    "durable": check_flag,
    "ttl": functools.partial(_check_limit, functools.partial(_lifetime, least=0.001)),
    "max_bytes": functools.partial(_check_limit, _log_size),
    "when_full": functools.partial(check_choice, WhenFull),
    "keep_bytes": functools.partial(_check_limit, functools.partial(_log_size, least=1)),
    "partitioner": functools.partial(check_choice, Partitioner),
    "delete_when_read": check_flag,
    "compact": check_flag,
    "tombstone_ttl": _lifetime,
    "compression": functools.partial(check_choice, Compression),
    "send_delay": check_duration,
    "send_batch_size": functools.partial(check_count, most=MAX_BATCH_SIZE),
    "max_write_time": check_duration,
    "max_read_time": check_duration,
    "read_interval": _positive_duration,
    "read_batch_size": functools.partial(check_count, most=MAX_BATCH_SIZE),
    "read_lag_time": check_duration,
    "codec": _check_codec,
}
_MAY_BE_NONE = ("ttl", "max_bytes", "keep_bytes", "compression", "codec", "send_delay")
_STORED = attrs.fields_dict(StoredOptions).keys()


def check_options(given: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stored and the local options among `given`, with durations in seconds."""
    stored: dict[str, Any] = {}
    local: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _CHECKS:
            hint = "".join(
                f"; did you mean {m!r}?" for m in difflib.get_close_matches(name, _CHECKS, 1)
            )
            raise TypeError(f"there is no option {name!r}{hint}")
        if name in _MAY_BE_NONE and isinstance(value, str) and value.strip().lower() == "none":
            value = None
        if value is not None or name not in _MAY_BE_NONE:
            value = _CHECKS[name](value, name)
        (stored if name in _STORED else local)[name] = value
    return stored, local


def check_together(options: StoredOptions) -> StoredOptions:
    if options.lanes > MAX_LANES:
        raise ConfigError(
            f"{options.partitions} partitions of {options.buckets} buckets are {options.lanes} "
            f"lanes, and a log has at most {MAX_LANES}"
        )
    least = MIN_BYTES_A_LANE * options.lanes
    if options.max_bytes is not None and options.max_bytes < least:
        raise ConfigError(
            f"max_bytes must be at least {least} for {options.lanes} lanes, not {options.max_bytes}"
        )
    return options


def changed(options: StoredOptions, given: Mapping[str, Any]) -> StoredOptions:
    """With the options that someone has named. Naming any part of the shape fixes all of it."""
    if given.keys() & SHAPE:
        options = fixed(options)
    elif given and isinstance(options, Provisional):
        options = attrs.evolve(options, configured=True)
    return check_together(attrs.evolve(options, **given))


def opened_with(log: str, given: Mapping[str, Any], options: StoredOptions) -> StoredOptions:
    """What a log's options become when it is opened with `given`. Raises if they conflict."""
    if not isinstance(options, Provisional):
        check_match(log, given, options)
        return options
    if options.configured:
        check_match(log, {name: given[name] for name in given if name not in SHAPE}, options)
    return changed(options, given)


def check_match(
    log: str, given: Mapping[str, object], actual: StoredOptions | LocalOptions
) -> None:
    for name, value in given.items():
        if (present := getattr(actual, name)) != value:
            if isinstance(actual, LocalOptions):
                advice = "it is already open; close it first"
            elif name in ChangeableOptions.__annotations__:
                advice = "leave the option out, or change it with configure()"
            else:
                advice = "a log's shape is fixed once it is named, or the log has a message"
            raise ConfigError(f"log {log!r} has {name}={present!r}, not {value!r}: {advice}")
