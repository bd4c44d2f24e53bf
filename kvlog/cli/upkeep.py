"""`kvlog redrive` and `kvlog trim`."""

from kvlog import LogManager
from kvlog.cli.arguments import (
    AnyLog,
    Location,
    LogName,
    MarkerName,
    chosen_logs,
    existing,
    existing_log,
)
from kvlog.cli.terminal import counted, say


def redrive(location: Location, log: LogName, marker: MarkerName) -> None:
    """Hand a marker's dead letters back to its readers alone."""
    with existing_log(location, log) as opened:
        count = opened.redrive(marker)
    say(f"Handed {counted(count, 'dead letter')} back to {marker!r}.")


def trim(location: Location, log: AnyLog = None) -> None:
    """Apply the logs' retention options now."""
    with LogManager(existing(location)) as manager:
        names = chosen_logs(manager, log)
        for name in names:
            with manager.open_log(name, create=False) as opened:
                trimmed = opened.trim()
                options = opened.status().options
            if options.ttl or options.max_bytes or options.delete_when_read:
                freed = counted(trimmed.bytes, "byte")
                say(f"{name}: removed {counted(trimmed.messages, 'message')}, {freed}")
            else:
                say(f"{name}: has no retention options, so all is kept")
    if not names:
        say("There are no logs.")
