"""`verify` and `repair`: finding damage, and getting past it."""

import contextlib
import os
from collections.abc import Iterator

import attrs

from kvlog.manager import check_log_name
from kvlog_readers.replay import frames_between
from kvlog_store.errors import ConfigError, CorruptionError, LogNotFoundError, log_not_found
from kvlog_store.findings import Finding, RepairedLog, VerifiedLog
from kvlog_store.folder import layout
from kvlog_store.folder.damage.check_log import verify_log
from kvlog_store.folder.damage.repair_log import repair_log
from kvlog_store.folder.live import alone_with
from kvlog_store.folder.store import FolderStore
from kvlog_store.format.frames import decode_body
from kvlog_store.fs.faults import store_error
from kvlog_store.locations import open_store
from kvlog_store.protocol import Store
from kvlog_store.records import MarkerRecord, lane_name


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
    """Check all that is stored of one log, or of every log.

    It changes nothing, and is safe while they are in use. Damage is reported, and not raised.
    """
    with _opened(location, log, read_only=True) as store:
        if isinstance(store, FolderStore):
            logs = [_verify_folder(store, folder, log) for folder in _folders(store, log)]
        else:
            names = _some(store, store.log_names()) if log is None else [log]
            logs = [_read_through(store, name) for name in names]
    return VerifyReport(logs=tuple(sorted(logs, key=lambda found: found.name)))


def repair(location: str | os.PathLike[str], log: str | None = None) -> RepairReport:
    """Make the damaged logs in a folder usable again, with every message that is intact.

    The files that it replaces are kept aside. It raises `ConfigError` if a log is open.
    """
    with _opened(location, log, read_only=False) as store:
        if not isinstance(store, FolderStore):
            raise ConfigError(f"repair works on folders, and {store.location} is not one")
        folders = _folders(store, log)
        for folder in folders:
            with alone_with(folder, store.timeouts.write):
                pass  # a refusal comes before any change
        logs = []
        for folder in folders:
            # A repair keeps every log of the location from opening, so sound ones are spared it.
            found = _verify_folder(store, folder, log)
            if found.damage or found.notes:
                logs.append(repair_log(folder, log, store.timeouts.write))
            else:
                logs.append(RepairedLog(name=found.name, messages=found.messages))
    return RepairReport(logs=tuple(sorted(logs, key=lambda found: found.name)))


@contextlib.contextmanager
def _opened(
    location: str | os.PathLike[str], log: str | None, *, read_only: bool
) -> Iterator[Store]:
    if log is not None:
        check_log_name(log)
    with contextlib.closing(open_store(location, read_only=read_only)) as store:
        try:
            yield store
        except OSError as error:
            raise store_error(error, store.location) from error


def _some(store: Store, logs: list[str]) -> list[str]:
    """A mistyped path, or a disk that is not mounted, must not pass for a sound one."""
    if not logs:
        raise LogNotFoundError(f"there are no logs in {store.location}")
    return logs


def _folders(store: FolderStore, log: str | None) -> list[str]:
    if log is None:
        return _some(store, store.log_folders())
    if not os.path.isdir(folder := layout.log_folder(store.path, log)):
        raise log_not_found(log, store.location, store.log_names())
    return [folder]


def _verify_folder(store: FolderStore, folder: str, log: str | None) -> VerifiedLog:
    found = verify_log(folder, log, store.timeouts.write)
    if not os.path.isdir(folder):
        raise LogNotFoundError(f"log {found.name!r} was deleted while it was being checked")
    return found


def _read_through(store: Store, name: str) -> VerifiedLog:
    damage: list[Finding] = []
    messages = 0

    @contextlib.contextmanager
    def noting_damage(where: str) -> Iterator[None]:
        try:
            yield
        except CorruptionError as error:
            damage.append(Finding(problem=error.problem, file=error.file or where, page=error.page))

    with (
        noting_damage(f"log {name!r}"),
        contextlib.closing(store.open_log(name, None, store.timeouts)) as log,
    ):
        markers: dict[str, list[MarkerRecord]] = {}
        with noting_damage(f"log {name!r}"):
            for marker in log.markers.names():
                with noting_damage(f"marker {marker!r}"):
                    markers[marker] = log.markers.load(marker) or []
        options = log.options()
        for lane in range(options.lanes):
            with noting_damage(f"log {name!r}, {lane_name(lane, options.buckets)}"):
                info = log.lane_info(lane)
                for frame in frames_between(log, lane, info.start, info.end):
                    messages += len(decode_body(frame).contents)
                for marker, records in markers.items():
                    if records and records[lane].progress.position > info.end:
                        raise CorruptionError(f"marker {marker!r} is past the lane's end")
    return VerifiedLog(name=name, messages=messages, damage=tuple(damage))
