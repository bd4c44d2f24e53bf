"""A log's family: itself and its dead-letter logs, which are copied and deleted with it."""

from collections.abc import Callable, Iterator

from kvlog_store.protocol import Store
from kvlog_store.records import INTERNAL_SUFFIX


def dead_letter_log(log: str, marker: str) -> str:
    """The name of the log that holds a marker's dead letters."""
    return f"{_escaped(log)}.{_escaped(marker)}.dead"


def public_names(location: Store) -> list[str]:
    return list(name for name in location.log_names() if not name.endswith(INTERNAL_SUFFIX))


def family(name: str, log_names: Callable[[], list[str]]) -> Iterator[str]:
    """A log, and then its dead-letter logs, which are listed only once it has been taken."""
    yield name
    for other in dead_letter_logs(name, log_names()):
        yield from family(other, log_names)


def dead_letter_logs(name: str, names: list[str]) -> list[str]:
    prefix = f"{_escaped(name)}."
    return list(other for other in names if other.startswith(prefix) and _escaped_parent(other))


def heads(names: list[str]) -> list[str]:
    """The logs that are in no other one's family."""
    escaped = set(map(_escaped, names))
    return [name for name in names if _escaped_parent(name) not in escaped]


def _escaped(name: str) -> str:
    return name.replace("%", "%25").replace(".", "%2E")


def _escaped_parent(name: str) -> str | None:
    """None unless it is the name of a dead-letter log."""
    return name.partition(".")[0] if name.endswith(".dead") and name.count(".") == 2 else None
