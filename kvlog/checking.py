"""`verify` and `repair`: finding damage, and getting past it."""

import contextlib
import os

import attrs

from kvlog.manager import check_log_name
from kvlog_store.errors import ConfigError, CorruptionError, LogNotFoundError
from kvlog_store.findings import Finding, RepairedLog, VerifiedLog, finding_of
from kvlog_store.frames import decode_body
from kvlog_store.opening import open_store
from kvlog_store.protocol import LogStore, Store


@attrs.frozen(kw_only=True)
class VerifyReport:
    logs: tuple[VerifiedLog, ...]

    @property
    def damage(self) -> tuple[Finding, ...]:
        return tuple(finding for log in self.logs for finding in log.damage)

    @property
    def ok(self) -> bool:
        return not self.damage


@attrs.frozen(kw_only=True)
class RepairReport:
    logs: tuple[RepairedLog, ...]

    @property
    def lost(self) -> int:
        """How many messages are known to be lost."""
        return sum(log.lost for log in self.logs)


def verify(location: str | os.PathLike[str], log: str | None = None) -> VerifyReport:
    """Check all that is stored of one log, or of every log. It is safe while they are in use."""
    with contextlib.closing(open_store(location, read_only=True)) as store:
        names = store.log_names() if log is None else [check_log_name(log)]
        if not names:
            raise LogNotFoundError(f"there are no logs in {store.location}")
        return VerifyReport(logs=tuple(_read_through(store, name) for name in names))


def repair(location: str | os.PathLike[str], log: str | None = None) -> RepairReport:
    """Make the damaged logs in a folder usable again, with every message that is intact."""
    raise ConfigError("repair is not built yet")


def _read_through(store: Store, name: str) -> VerifiedLog:
    damage: list[Finding] = []
    messages = 0
    with contextlib.closing(store.open_log(name, None, store.patience)) as log:
        for lane in range(log.options().lanes):
            try:
                messages += _read_lane(log, lane)
            except CorruptionError as error:
                damage.append(finding_of(error))
    return VerifiedLog(name=name, messages=messages, damage=tuple(damage))


def _read_lane(log: LogStore, lane: int) -> int:
    info = log.lane_info(lane)
    messages = 0
    with contextlib.closing(log.cursor(lane, info.start)) as cursor:
        while cursor.position < info.end and (frames := cursor.read()):
            messages += sum(len(decode_body(frame).contents) for frame in frames)
    return messages
