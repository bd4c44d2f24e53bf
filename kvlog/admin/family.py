"""A log's family: itself and its dead-letter logs, which are copied and upgraded with it."""

from collections.abc import Callable, Iterator

from kvlog.dead_letters import dead_letter_log


def family(name: str, log_names: Callable[[], list[str]]) -> Iterator[str]:
    """A log, and then its dead-letter logs, which are listed only once it has been taken."""
    yield name
    for other in log_names():
        if _holds_dead_letters_of(name, other):
            yield from family(other, log_names)


def heads(names: list[str]) -> list[str]:
    """The logs that are in no other one's family."""
    return [
        name
        for name in names
        if not (name.endswith(".dead") and any(_holds_dead_letters_of(n, name) for n in names))
    ]


def _holds_dead_letters_of(log: str, other: str) -> bool:
    prefix = dead_letter_log(log, "").removesuffix(".dead")
    return other.startswith(prefix) and other.endswith(".dead") and other.count(".") == 2
