"""`verify` and `repair`: finding damage, and getting past it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from kvlog.keys.receipts import receipts_log
from kvlog.validation import check_log_name
from kvlog_store.errors import ConfigError, LogNotFoundError, UnsupportedFormatError
from kvlog_store.findings import Finding, RepairedLog, VerifiedLog
from kvlog_store.locations import open_store
from kvlog_store.protocol import RepairableStore, Store
from kvlog_store.scan import verify_by_reading

_Log = TypeVar("_Log", VerifiedLog, RepairedLog)


@attrs.frozen(kw_only=True)
class VerifyReport:
    logs: tuple[VerifiedLog, ...]

    @property
    def damage(self) -> tuple[Finding, ...]:
        return tuple(finding for log in self.logs for finding in log.damage)

    @property
    def ok(self) -> bool:
        return all(log.ok for log in self.logs)


@attrs.frozen(kw_only=True)
class RepairReport:
    logs: tuple[RepairedLog, ...]

    @property
    def lost(self) -> int:
        """How many messages are known to be lost."""
        return sum(log.lost for log in self.logs)


def verify(location: str | os.PathLike[str], log: str | None = None) -> VerifyReport:
    """Check all that is stored of one log, or of every log.

    It changes nothing, and is safe while they are in use. Damage is reported, and not raised.
    """
    with _opened(location, log, read_only=True) as store:
        if isinstance(store, RepairableStore):
            logs = store.verify(log) + _of_receipts(log, store.verify)
        else:
            logs = [verify_by_reading(store, n) for n in ([log] if log else store.log_names())]
            logs += _of_receipts(log, lambda name: [verify_by_reading(store, name)])
    return VerifyReport(logs=_in_order(logs, store))


def repair(location: str | os.PathLike[str], log: str | None = None) -> RepairReport:
    """Make the damaged logs in a folder usable again, with every message that is intact.

    The files that it replaces are kept aside. It raises `ConfigError` if a log is open.
    """
    with _opened(location, log, read_only=False) as store:
        if not isinstance(store, RepairableStore):
            raise ConfigError(f"repair works on folders, and {store.location} is not one")
        logs = store.repair(log) + _of_receipts(log, store.repair)
        return RepairReport(logs=_in_order(logs, store))


def _of_receipts(log: str | None, job: Callable[[str], list[_Log]]) -> list[_Log]:
    """A log that is asked for by name includes them."""
    with contextlib.suppress(LogNotFoundError):
        return job(receipts_log(log)) if log else []
    return []


def _opened(
    location: str | os.PathLike[str], log: str | None, *, read_only: bool
) -> contextlib.closing[Store]:
    if log is not None:
        check_log_name(log)
    return contextlib.closing(open_store(location, read_only=read_only))


def _in_order(logs: list[_Log], store: Store) -> tuple[_Log, ...]:
    if not logs:  # a mistyped path, or a disk that is not mounted, must not pass for a sound one
        raise LogNotFoundError(f"there are no logs in {store.location}")
    if all(log.unsupported and not log.damage for log in logs):
        raise UnsupportedFormatError("; ".join(str(log.unsupported) for log in logs))
    by_name = {log.name: log for log in logs}
    merged = [_with_receipts(log, by_name.get(receipts_log(log.name))) for log in logs]
    hidden = set(map(receipts_log, by_name))
    return tuple(sorted((log for log in merged if log.name not in hidden), key=lambda f: f.name))


def _with_receipts(log: _Log, receipts: Any) -> _Log:
    if receipts is None:
        return log
    more = {"damage": log.damage + receipts.damage}
    if isinstance(log, RepairedLog):
        more["actions"] = log.actions + tuple(f"in its receipts, {a}" for a in receipts.actions)
    return attrs.evolve(log, **more)
