"""`kvlog redrive`, `kvlog trim`, `kvlog compact` and `kvlog upgrade`."""

from collections.abc import Callable

import typer

from kvlog import ConfigError, KvlogError, LogManager, Trimmed
from kvlog.admin.family import heads
from kvlog.cli.arguments import (
    AnyLog,
    Location,
    LogName,
    MarkerName,
    chosen_logs,
    existing,
    existing_log,
    stored_options,
)
from kvlog.cli.terminal import complain, counted, say
from kvlog_store.records import FORMAT_VERSION


def redrive(location: Location, log: LogName, marker: MarkerName) -> None:
    """Hand a marker's dead letters back to its readers alone."""
    with existing_log(location, log) as opened:
        count = opened.redrive(marker)
    say(f"Handed {counted(count, 'dead letter')} back to {marker!r}.")


def trim(location: Location, log: AnyLog = None) -> None:
    """Apply the logs' retention options now."""
    _for_each(location, log, list, _trim)


def _trim(manager: LogManager, name: str) -> str:
    with manager.open_log(name, create=False) as opened:
        trimmed = opened.trim()
        options = opened.status().options
    if options.ttl or options.max_bytes or options.keep_bytes or options.delete_when_read:
        return _removed(trimmed)
    if options.compact:
        return "has no retention options, apart from compaction"
    return "has no retention options, so all is kept"


def compact(location: Location, log: AnyLog = None) -> None:
    """Remove each key's older messages and expired tombstones now."""

    def work(manager: LogManager, name: str) -> str:
        with manager.open_log(name, create=False) as opened:
            if stored_options(opened).compact:
                return _removed(opened.compact())
        if log is None:
            return "has compaction off, so nothing was removed"
        raise ConfigError(f"log {name!r} has compaction off; 'kvlog configure --compact' sets it")

    _for_each(location, log, list, work)


def _removed(trimmed: Trimmed) -> str:
    return f"removed {counted(trimmed.messages, 'message')}, {counted(trimmed.bytes, 'byte')}"


def upgrade(location: Location, log: AnyLog = None) -> None:
    """Bring logs to the newest format now, as writing to them does.

    Their dead-letter logs are upgraded with them.
    """
    _for_each(location, log, heads, _upgrade)


def _upgrade(manager: LogManager, name: str) -> str:
    outcome = "upgraded to" if manager.upgrade_log(name) else "already has"
    return f"{outcome} format {FORMAT_VERSION}"


def _for_each(
    location: str,
    log: str | None,
    choose: Callable[[list[str]], list[str]],
    work: Callable[[LogManager, str], str],
) -> None:
    """Say how `work` ends for each log. One that fails does not stop the others."""
    failed = False
    with LogManager(existing(location)) as manager:
        names = choose(chosen_logs(manager, log))
        for name in names:
            try:
                say(f"{name}: {work(manager, name)}")
            except KvlogError as error:
                complain(str(error))
                failed = True
    if not names:
        say("There are no logs.")
    if failed:
        raise typer.Exit(1)
