"""A log's family: itself and its dead-letter logs, which are copied and deleted with it."""

import contextlib
import datetime
import functools
import math
from collections.abc import Callable, Iterator

from kvlog_readers.fetcher import Fetcher
from kvlog_readers.source import Source
from kvlog_store.clock import steady, to_us
from kvlog_store.errors import ConfigError, LogNotFoundError
from kvlog_store.protocol import LogStore, Store
from kvlog_store.records import INTERNAL_SUFFIX, Timeouts

REDRIVE_MARKER = "redrive"


def dead_letter_log(log: str, marker: str) -> str:
    """The name of the log that holds a marker's dead letters."""
    return f"{_escaped(log)}.{_escaped(marker)}.dead"


def check_public(name: str) -> None:
    if name.endswith(INTERNAL_SUFFIX):
        raise ConfigError(f"a name that ends in {INTERNAL_SUFFIX!r} is reserved")


def renamed(member: str, head: str, new: str) -> str:
    """The name of a member of a log's family, once that log has a new name."""
    if member == head:
        return new
    parent, _, rest = member.partition(".")
    return f"{_escaped(renamed(parent.replace('%2E', '.').replace('%25', '%'), head, new))}.{rest}"


def public_names(location: Store) -> list[str]:
    return list(name for name in location.log_names() if not name.endswith(INTERNAL_SUFFIX))


def recent_names(location: Store) -> list[str]:
    """A moment old at most, so that a thousand logs do not each list the other thousand."""
    return _cached(location.log_names, int(4 * steady()))


@functools.lru_cache(1)
def _cached(log_names: Callable[[], list[str]], moment: int) -> list[str]:
    return log_names()


def opened_letters(
    location: Store, name: str, names: list[str], timeouts: Timeouts
) -> Iterator[tuple[str, LogStore]]:
    """Each of a log's dead-letter logs, which is open until the next is taken."""
    for member in dead_letter_logs(name, names):
        with (
            contextlib.suppress(LogNotFoundError),
            contextlib.closing(location.open_log(member, None, timeouts)) as store,
        ):
            yield member, store


def oldest_waiting_letter_us(location: Store, name: str, timeouts: Timeouts) -> float:
    """When the oldest message was stored whose dead letter is among the next to be redriven."""
    times = [math.inf]
    for member, store in opened_letters(location, name, location.log_names(), timeouts):
        source = Source(member, store, label="", read_interval=1, read_batch_size=1)
        records = store.markers.load(REDRIVE_MARKER)
        start = max(store.lane_info(0).start, records[0].progress.position if records else 0)
        with contextlib.closing(Fetcher(source, 0, start)) as fetcher:
            for letter in fetcher.next() or ():
                with contextlib.suppress(KeyError, ValueError):  # it was added by hand
                    text = letter.headers["kvlog.timestamp"]
                    times.append(to_us(datetime.datetime.fromisoformat(text)))
    return min(times)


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
