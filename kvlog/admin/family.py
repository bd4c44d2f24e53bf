"""A log's family: itself and its dead-letter logs, which are copied and upgraded with it."""

from collections.abc import Callable, Iterator

from kvlog.dead_letters import dead_letter_log


def family(name: str, log_names: Callable[[], list[str]]) -> Iterator[str]:
    """A log, and then its dead-letter logs, which are listed only once it has been taken."""
    yield name
    escaped = _escaped(name)
    for other in log_names():
        if _escaped_parent(other) == escaped:
            yield from family(other, log_names)


def heads(names: list[str]) -> list[str]:
    """The logs that are in no other one's family."""
    escaped = set(map(_escaped, names))
    return [name for name in names if _escaped_parent(name) not in escaped]


def _escaped(log: str) -> str:
    return dead_letter_log(log, "").partition(".")[0]


def _escaped_parent(name: str) -> str | None:
    """None unless it is the name of a dead-letter log."""
    return name.partition(".")[0] if name.endswith(".dead") and name.count(".") == 2 else None
