"""A folder of logs. Creating and deleting one hold the folder's lock."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator

from kvlog_store.closing import closing
from kvlog_store.errors import ConfigError, CorruptionError, log_not_found
from kvlog_store.findings import RepairedLog, VerifiedLog
from kvlog_store.folder import layout, reserve, tables
from kvlog_store.folder.journal import file as journal
from kvlog_store.folder.lane_files import Ends
from kvlog_store.folder.live import live_bytes
from kvlog_store.folder.log import FolderLog
from kvlog_store.folder.presence import make_locks
from kvlog_store.folder.settings import encode_settings, listed_name, read_settings
from kvlog_store.folder.upgrade import alone_with, upgrade
from kvlog_store.fs import disk, mounts
from kvlog_store.fs.faults import translated
from kvlog_store.fs.locks import folder_lock
from kvlog_store.records import INTERNAL_SUFFIX, LogIdentity, StoredOptions, Timeouts


class FolderStore:
    timeouts = Timeouts()
    can_rewrite = True

    def __init__(self, path: str, *, read_only: bool) -> None:
        self.path = self.location = os.path.realpath(path)
        if os.path.exists(self.path) and not os.path.isdir(self.path):
            raise ConfigError(f"{self.path} is a file; a location is a folder")
        self._read_only = read_only
        self._check_writable(self.path)
        self._logs: weakref.WeakSet[FolderLog] = weakref.WeakSet()

    @translated
    def open_log(
        self,
        name: str,
        create: StoredOptions | None,
        timeouts: Timeouts,
        identity: LogIdentity | None = None,
    ) -> FolderLog:
        folder = layout.log_folder(self.path, name)
        self._check_writable(folder)
        while True:
            if create is not None and not disk.exists(folder):
                disk.make_folders(self.path, "location")
                identity = identity or LogIdentity.new()
                creating = functools.partial(self._create, folder, name, create, identity)
                with self._locked(timeouts.write):
                    reserve.drawing(self.path, creating) if reserve.serves(name) else creating()
            self._require(name)
            try:
                if not self._read_only:
                    upgrade(folder, timeouts.write)
                self._logs.add(log := FolderLog(folder, timeouts, read_only=self._read_only))
                return log
            except (FileNotFoundError, CorruptionError):
                if disk.exists(folder):  # or it has just been deleted
                    raise

    @contextlib.contextmanager
    def _locked(self, timeout: float) -> Iterator[None]:
        with closing(folder_lock(self.path)) as lock:
            lock.lock(timeout)
            yield

    def _create(
        self, folder: str, name: str, options: StoredOptions, identity: LogIdentity
    ) -> None:
        if disk.exists(folder):
            return
        disk.remove_temporaries(self.path)
        files = {
            layout.SETTINGS: encode_settings(name, options, identity),
            layout.LANES: tables.encode_row(Ends()) * options.lanes,
            layout.LIVE: bytes(live_bytes(options.lanes)),
            layout.JOURNAL: journal.empty(options),
        }
        lanes = [layout.lane_folder("", lane, options.buckets) for lane in range(options.lanes)]
        source = _source_of(name)

        def like(entry: str) -> str | None:
            """Dead letters and receipts are as private as the log that they come from."""
            return source and os.path.join(layout.log_folder(self.path, source), entry)

        with disk.building(folder, "new log") as temporary:
            disk.mkdir(temporary, like(""))
            disk.mkdir(os.path.join(temporary, layout.MARKERS), like(layout.MARKERS))
            for lane in lanes:
                disk.mkdir(os.path.join(temporary, lane), like(lanes[0]))
            for entry, data in files.items():
                disk.write_file(os.path.join(temporary, entry), data, "log's files", like(entry))
            make_locks(temporary, like(""))
            disk.sync_folder(temporary, "log's files")

    def _folders(self, name: str | None) -> list[str]:
        """That of one log, or of all."""
        if name is not None:
            return [self._require(name)]
        try:
            entries = disk.entries(self.path)
        except FileNotFoundError:
            return []
        paths = [os.path.join(self.path, e) for e in entries if e.endswith(layout.LOG_SUFFIX)]
        return sorted(filter(os.path.isdir, paths))

    @translated
    def log_names(self) -> list[str]:
        return sorted(map(listed_name, self._folders(None)))

    @translated
    def delete_log(self, name: str) -> None:
        folder = self._require(name)
        self._check_writable(folder)
        with alone_with(folder, self.timeouts.write), self._locked(self.timeouts.write):
            reserve.drawing(self.path, lambda: disk.discard_folder(folder, "deleted log"))

    @translated
    def change_identity(self, name: str, change: Callable[[LogIdentity], LogIdentity]) -> None:
        folder = self._require(name)
        if change(found := read_settings(folder).identity) == found:
            return
        self._check_writable(folder)
        with alone_with(folder, self.timeouts.write):
            old = read_settings(folder)
            data = encode_settings(old.name, old.options, change(old.identity))
            disk.remove_temporaries(folder)
            disk.replace_file(os.path.join(folder, layout.SETTINGS), data, "identity")

    @translated
    def verify(self, name: str | None) -> list[VerifiedLog]:
        from kvlog_store.folder.damage.check_log import verify_log  # keeps `import kvlog` short

        return [verify_log(folder, name) for folder in self._folders(name)]

    @translated
    def repair(self, name: str | None) -> list[RepairedLog]:
        from kvlog_store.folder.damage.repair_log import repair_log

        folders = self._folders(name)
        for folder in folders:
            self._check_writable(folder)
            with alone_with(folder, self.timeouts.write):
                pass  # a refusal comes before any change
        return [repair_log(folder, name, self.timeouts.write) for folder in folders]

    def after_fork(self) -> None:
        for log in self._logs:
            log.abandon()
        self._logs.clear()

    def close(self) -> None:
        """Only its logs hold anything."""

    def _check_writable(self, folder: str) -> None:
        """A log's folder may be a mount or a link, so the location's does not speak for it."""
        if not self._read_only:
            mounts.check_writable(folder)

    def _require(self, name: str) -> str:
        folder = layout.log_folder(self.path, name)
        if not disk.exists(folder):
            raise log_not_found(name, self.location, self.log_names())
        return folder


def _source_of(name: str) -> str | None:
    """The log whose dead letters or receipts are in the log `name`, if it is such a log."""
    if name.endswith(INTERNAL_SUFFIX):
        return name.removesuffix(INTERNAL_SUFFIX)
    if not name.endswith(".dead") or name.count(".") != 2:
        return None
    return name.partition(".")[0].replace("%2E", ".").replace("%25", "%")
