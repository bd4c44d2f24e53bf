"""Every error that kvlog raises on purpose, apart from `TypeError` and `TimeoutError`."""

from collections.abc import Iterable

from kvlog_store.records import INTERNAL_SUFFIX


class KvlogError(Exception):
    """The base of kvlog's errors."""


class ConfigError(KvlogError):
    """An option, name or location that cannot be used as given. Nothing was changed."""


class UnsupportedFormatError(ConfigError):
    """A newer kvlog stored this: a version, flag or option is unknown here. It is not damage."""


class MissedDeletionsError(ConfigError):
    """Compaction has removed tombstones that this reader or cursor had not come to.

    It may hold keys that have been deleted, so it must drop what it has and read from the start.
    """


class IncompatibleMarkerError(KvlogError):
    """A marker's name is in use in a way that conflicts with this call."""


class MessageTooLargeError(KvlogError):
    """A content, key, set of headers or transaction is past its limit. It was not accepted."""


class LogNotFoundError(KvlogError):
    """The location has no log of that name."""


class LogClosedError(KvlogError):
    """The log, manager, subscription or queue was used after `close()`."""


class LogFullError(KvlogError):
    """The log has reached `max_bytes`. The refused messages were not stored."""


class ConflictError(KvlogError):
    """The key's newest message is not at `expected_offset`. Nothing of the request was stored.

    `actual_offset` says where it is. In both, -1 means that the key has no message.
    """

    def __init__(self, key: bytes, expected_offset: int, actual_offset: int) -> None:
        super().__init__(key, expected_offset, actual_offset)
        self.key = key
        self.expected_offset = expected_offset
        self.actual_offset = actual_offset

    def __str__(self) -> str:
        found = f"its newest message at offset {self.actual_offset}"
        return (
            f"key {self.key[:80]!r} has {'no message' if self.actual_offset < 0 else found}, "
            f"and expected_offset is {self.expected_offset}"
        )


class StoreError(KvlogError):
    """The disk or the cluster failed. Messages being written may still have been stored."""


class CorruptionError(KvlogError):
    """Stored data is damaged. `file` and `page` say where, as far as that is known."""

    def __init__(self, problem: str, file: str | None = None, page: int | None = None) -> None:
        super().__init__(problem, file, page)
        self.problem = problem
        self.file = file
        self.page = page

    def __str__(self) -> str:
        if self.file is None:
            return self.problem
        page = "" if self.page is None else f", page {self.page}"
        return f"{self.file}{page}: {self.problem}"


class StoreBusyError(StoreError):
    """A fault that may pass, such as a held lock or an election, outlasted the caller's timeout.

    Subscriptions try again after this error. They stop on any other.
    """


class StoreFullError(StoreBusyError):
    """The disk or the server has no room."""


class LaneLostError(StoreError):
    """The lane has a new owner, so the former one may not move its marker."""


class UnexpectedEndError(StoreError):
    """A lane does not end at an append's `expected_end`."""


class DecideAgainError(StoreError):
    """An append's `decide` has slow work to do first, which must not hold up other writers."""


def unexpected_end(where: str, end: int, expected: int | None) -> UnexpectedEndError:
    return UnexpectedEndError(f"{where} ends at {end}, not at {expected}")


def open_in_older_release(name: str, location: str) -> ConfigError:
    return ConfigError(
        f"log {name!r} in {location} is open in a process of an older kvlog release; "
        "stop that first, since writing to the log upgrades it"
    )


def unsupported(where: str, what: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{where} has {what}, which this kvlog cannot read; upgrade kvlog"
    )


def added_before_fork() -> StoreError:
    return StoreError("added before a fork; only the parent learns the outcome")


def log_not_found(name: str, location: str, existing: Iterable[str]) -> LogNotFoundError:
    names = ", ".join(repr(other) for other in existing if not other.endswith(INTERNAL_SUFFIX))
    there = f"its logs are {names}" if names else "it has no logs"
    return LogNotFoundError(f"there is no log {name!r} in {location}; {there}")


def marker_not_found(name: str, existing: Iterable[str]) -> ConfigError:
    names = ", ".join(map(repr, existing))
    there = f"the markers are {names}" if names else "the log has no markers"
    return ConfigError(f"there is no marker {name!r}; {there}")


def marker_in_use(name: str, members: Iterable[str]) -> IncompatibleMarkerError:
    return IncompatibleMarkerError(
        f"marker {name!r} is in use by {', '.join(members)}; stop its readers first"
    )
