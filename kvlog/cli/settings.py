"""`kvlog create` and `kvlog configure`."""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any

import attrs
import typer

from kvlog import ConfigError, LogManager, LogNotFoundError
from kvlog.admin.erasure import rewritable
from kvlog.admin.family import family
from kvlog.cli.arguments import (
    Location,
    LogName,
    check_new_name,
    existing,
    existing_log,
    stored_options,
)
from kvlog.cli.asking import FINAL, Yes, confirm_loss
from kvlog.cli.forecast import Forecast
from kvlog.cli.terminal import complain, counted, say
from kvlog.log import handle_of
from kvlog.options import ChangeableOptions, check_options, check_together
from kvlog_readers.validation import parsed
from kvlog_store import units
from kvlog_store.records import Provisional, StoredOptions

_NAMES = list(attrs.fields_dict(StoredOptions))
_CHANGEABLE = ChangeableOptions.__annotations__.keys()


def _value(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _switch(name: str, help: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=help)


_Ttl = Annotated[
    str | None, _value("DURATION", "Remove messages of this age, such as 7d or 12h; or none.")
]
_MaxBytes = Annotated[
    str | None, _value("SIZE", "The log's greatest size, such as 500MB or 2GiB; or none.")
]
_WhenFull = Annotated[
    str | None, _value("refuse|block|drop-oldest", "What an append does at that size.")
]
_KeepBytes = Annotated[
    str | None, _value("SIZE", "Remove what is older than this much of each lane; or none.")
]
_DeleteWhenRead = Annotated[
    bool | None, _switch("delete-when-read", "Remove messages that every marker has passed.")
]
_Compact = Annotated[bool | None, _switch("compact", "Keep only each key's newest message.")]
_TombstoneTtl = Annotated[
    str | None, _value("DURATION", "How long compaction keeps the mark of a deleted key.")
]
_Compression = Annotated[str | None, _value("zstd|none", "How new messages are compressed.")]
_Durable = Annotated[bool | None, _switch("durable", "Confirm a message only after an fsync.")]
_Fixed = Annotated[str | None, typer.Option(hidden=True)]
"""`configure` knows these only to say why it cannot change them."""


def create(
    context: typer.Context,
    location: Location,
    log: LogName,
    partitions: Annotated[str | None, _value("N", "How many partitions keys spread over.")] = None,
    buckets: Annotated[str | None, _value("N", "How many lanes each partition has.")] = None,
    timeslice: Annotated[str | None, _value("DURATION", "The span of one file.")] = None,
    partitioner: Annotated[
        str | None, _value("xxh3|murmur2|crc32", "The hash that gives a key its partition.")
    ] = None,
    ttl: _Ttl = None,
    max_bytes: _MaxBytes = None,
    when_full: _WhenFull = None,
    keep_bytes: _KeepBytes = None,
    delete_when_read: _DeleteWhenRead = None,
    compact: _Compact = None,
    tombstone_ttl: _TombstoneTtl = None,
    compression: _Compression = None,
    durable: _Durable = None,
) -> None:
    """Create a log, and show its options.

    By default it has one lane, is durable, and keeps everything in files of an hour. The first four
    options are fixed for good by naming any of them, or by the first message. 'kvlog configure'
    changes the others.
    """
    check_new_name(log)
    given = _given(context)
    with _naming_flags():
        check_together(StoredOptions(**given))
    try:
        with existing_log(location, log, read_only=True) as opened:
            options, outcome = stored_options(opened), f"Log {log!r} exists already."
        if given and isinstance(options, Provisional):
            if options.configured:
                _check_same(
                    log, {name: given[name] for name in given.keys() & _CHANGEABLE}, options
                )
            with LogManager(location) as manager:
                options = stored_options(manager.open_log(log, **given))
    except LogNotFoundError:
        with LogManager(location) as manager:
            options, outcome = stored_options(manager.open_log(log, **given)), f"Created {log!r}."
    _check_same(log, given, options)
    say(outcome)
    _show(options, given)


def configure(
    context: typer.Context,
    location: Location,
    log: LogName,
    ttl: _Ttl = None,
    max_bytes: _MaxBytes = None,
    when_full: _WhenFull = None,
    keep_bytes: _KeepBytes = None,
    delete_when_read: _DeleteWhenRead = None,
    compact: _Compact = None,
    tombstone_ttl: _TombstoneTtl = None,
    compression: _Compression = None,
    durable: _Durable = None,
    partitions: _Fixed = None,
    buckets: _Fixed = None,
    timeslice: _Fixed = None,
    partitioner: _Fixed = None,
    yes: Yes = False,
) -> None:
    """Change a log's options, or with none given, show them.

    The log may be in use. What is left out stays as it is. It asks before a change that removes
    messages.
    """
    given = _given(context)
    changes = {name: value for name, value in given.items() if name in _CHANGEABLE}
    with LogManager(existing(location), read_only=True) as manager:
        options = before = stored_options(manager.open_log(log, create=False))
        _check_same(log, {name: given[name] for name in given if name not in changes}, before)
        with _naming_flags():
            wanted = check_together(attrs.evolve(before, **changes))
        if not yes:
            confirm_loss(f"Change the options of {log!r}?", lambda: _loss(manager, log, wanted))
    if changes:
        with existing_log(location, log) as opened:
            opened.configure(**changes)
            options = stored_options(opened)
    _show(options, given, before)


def _loss(manager: LogManager, log: str, wanted: StoredOptions) -> str | None:
    opened, losses = handle_of(manager.open_log(log)).use(), []
    before = opened.store.options()
    if wanted.compact and not before.compact:
        rewritable(opened.location, opened.store, "compaction")
    if going := Forecast(opened.store).of_options(wanted):
        about = "" if going.exact else "about "
        losses.append(f"{about}{counted(going.messages, 'message')} ({going.unread:,} unread)")
    if early := Forecast(opened.store).expiring_early(wanted.ttl):
        losses.append(f"{counted(early, 'scheduled message')} before delivery")
    for name in list(family(log, manager.log_names))[1:] if wanted.ttl != before.ttl else ():
        with manager.open_log(name) as letters:
            store = handle_of(letters).use().store
            ttl = wanted.ttl if (own := store.options()).ttl == before.ttl else own.ttl
            if going := Forecast(store).of_options(attrs.evolve(own, ttl=ttl)):
                losses.append(f"{counted(going.messages, 'dead letter')} in {name!r}")
    return f"That removes {' and '.join(losses)}. {FINAL}" if losses else None


def _given(context: typer.Context) -> dict[str, Any]:
    """The stored options among a command's parameters, as `open_log` takes them."""
    given = {name: context.params[name] for name in _NAMES if context.params[name] is not None}
    with _naming_flags():
        for name in given.keys() & {"partitions", "buckets"}:
            given[name] = parsed(units.parse_count, given[name], name)
        return check_options(given)[0]


@contextlib.contextmanager
def _naming_flags() -> Iterator[None]:
    """The library's complaint about a value starts with the option's name in Python."""
    try:
        yield
    except ConfigError as error:
        said = re.sub(rf"^({'|'.join(_NAMES)})\b", lambda name: _flag(name[0]), str(error))
        raise typer.BadParameter(said) from None


def _check_same(log: str, wanted: dict[str, Any], options: StoredOptions) -> None:
    for name, value in wanted.items():
        if (present := getattr(options, name)) != value:
            advice = "'kvlog configure' changes that"
            if name not in _CHANGEABLE:
                advice = "that is fixed once it is named, or the log has a message"
                if isinstance(options, Provisional):
                    advice = "'kvlog create' names the shape of a log that has none yet"
            has, asked = _shown(name, present), _shown(name, value)
            raise ConfigError(f"log {log!r} has {_flag(name)} {has}, not {asked}; {advice}")


def _show(
    options: StoredOptions, given: dict[str, Any], before: StoredOptions | None = None
) -> None:
    for name in sorted(_NAMES, key=lambda name: name in _CHANGEABLE):
        now, was = (_shown(name, getattr(each, name)) for each in (options, before or options))
        say(f"{name.replace('_', '-'):<18}{now}" + (f" (was {was})" if was != now else ""))
    if given.get("when_full", "refuse") != "refuse" and options.max_bytes is None:
        complain("warning: --when-full has no effect until the log has --max-bytes")


def _shown(name: str, value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name in ("timeslice", "ttl", "tombstone_ttl"):
        return units.show_duration(value)
    return units.show_size(value) if name.endswith("_bytes") else str(value).replace("_", "-")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
