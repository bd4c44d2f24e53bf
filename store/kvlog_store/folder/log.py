"""One opening of a log in a folder: ties its lanes, markers and options together."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError, KvlogError, StoreBusyError, StoreError
from kvlog_store.folder import erasures, growth, layout, presence, remnants, reserve
from kvlog_store.folder.cache import FolderCache
from kvlog_store.folder.journal import append
from kvlog_store.folder.journal.file import last_synced
from kvlog_store.folder.journal.read import JournalReader
from kvlog_store.folder.lane_files import RemovedError
from kvlog_store.folder.lanes import Lanes
from kvlog_store.folder.listener import FutexListener
from kvlog_store.folder.live import OPTION_CHANGES, Live, checked, way_out
from kvlog_store.folder.markers import FolderMarkers
from kvlog_store.folder.reader import LaneCursor
from kvlog_store.folder.rewriter import LaneRewriter, rewriting
from kvlog_store.folder.settings import Settings, encode_settings, read_settings, save_settings
from kvlog_store.folder.watcher import Watch
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import NEVER_US
from kvlog_store.fs import disk, futex
from kvlog_store.fs.faults import ignoring, is_full, translated
from kvlog_store.listening import WatchingListener
from kvlog_store.protocol import AppendRequest, AppendResult, Listener
from kvlog_store.records import (
    FORMAT_VERSION,
    NONE_PURGED,
    Branch,
    Erasure,
    LaneInfo,
    LogIdentity,
    Provisional,
    Purged,
    Segment,
    StoredOptions,
    Timeouts,
)
from kvlog_store.threads import new_lock

_CHECK_SECONDS = 0.9
_WAIT_BESIDE_MARKERS = 0.02
_T = TypeVar("_T")


class FolderLog:
    recheck_seconds = 60.0

    def __init__(self, path: str, timeouts: Timeouts, *, read_only: bool) -> None:
        self.path = path
        self._timeout = timeouts.write
        self._read_only = read_only
        self._check_at = 0.0
        self._closed = False
        self._renewing = new_lock()
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self.branches: list[Branch] = []
        self.markers = FolderMarkers(self, timeouts.write, read_only=read_only)
        with self._door():
            while not self._open_lanes(read_settings(path)):
                continue  # for signals: see threads.py

    def _door(self) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext() if self._read_only else presence.door(self.path, self._timeout)
        )

    def _open_lanes(self, settings: Settings) -> bool:
        """False if the settings have changed meanwhile, which only a read-only opening can see.

        `live` is set after the rest, so a call that has met former parts is `checked` out.
        """
        live = Live(self.path, settings.options.lanes, read_only=self._read_only)
        try:
            if not self._read_only:
                live.enter(functools.partial(_begin, last_synced(self.path)))
            changes = live.words[OPTION_CHANGES]
            if self._read_only and read_settings(self.path) != settings:
                live.close()
                return False
        except BaseException:
            live.close()
            raise
        journal = JournalReader(live, older=settings.identity.format < FORMAT_VERSION)
        lanes = Lanes(journal, settings, self._timeout, self)
        self._identity, self.branches[:] = settings.identity, settings.identity.branches
        lanes.adopt(settings.options, changes)
        self.lanes, self._is_provisional = lanes, isinstance(settings.options, Provisional)
        for watch in list(self._watches):
            watch.move(journal)
        self.live = live
        return True

    @translated
    def renew(self, stale: Live) -> bool:
        with self._renewing:
            if stale is not self.live:
                return True
            if self._closed or not self._is_provisional:
                return False
            former = self.lanes
            with contextlib.suppress(FileNotFoundError, CorruptionError), self._door():
                while stale is self.live and (settings := read_settings(self.path)):
                    if settings.identity.id != self._identity.id:
                        break
                    if self._open_lanes(settings):
                        _let_go(former)
                    continue  # for signals: see threads.py
            return stale is not self.live

    @checked
    def check_before_change(self) -> None:
        self.live.check_before_change()

    def rewind(self, lane: int, end: int) -> None:
        self.markers.rewind(lane, end)

    @property
    def identity(self) -> LogIdentity:
        if self._identity.id is None:
            self._reload_identity()
        self.options()
        return self._identity

    @translated
    def _reload_identity(self) -> None:
        with contextlib.suppress(CorruptionError):
            identity = read_settings(self.path).identity
            if not self.live.is_replaced():
                self._identity = identity

    def options(self) -> StoredOptions:
        return self.lanes.options()

    latest_options = reread_options = options

    @checked
    def reload(self) -> StoredOptions:
        with self._renewing:
            changes = self.live.words[OPTION_CHANGES]
            options = (settings := read_settings(self.path)).options
            if options.lanes != self.live.lanes:
                self.live.retire()
            self.live.check()
            self._identity, self.branches[:] = settings.identity, settings.identity.branches
            self.lanes.adopt(options, changes)
            self._is_provisional = isinstance(options, Provisional)
            return options

    def amend(self, change: Callable[[LogIdentity], LogIdentity]) -> None:
        self._change(lambda old: attrs.evolve(old, identity=change(old.identity)))

    @translated
    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        options = self._change(lambda old: attrs.evolve(old, options=change(old.options)))
        self.lanes.resize()
        if options.durable:  # also if it was already: that change may have stopped short of this
            for lane in range(options.lanes):
                self.sync_through(lane, self.lane_info(lane).end)

    @translated
    def _change(self, change: Callable[[Settings], Settings]) -> StoredOptions:
        while True:
            self.check_before_change()
            with self._door():
                if not self.live.is_replaced():
                    self._save_settings(change)
                    break
        return self.options()

    def _save_settings(self, change: Callable[[Settings], Settings]) -> None:
        live, settings = self.live, read_settings(self.path)
        options = (new := change(settings)).options
        data = encode_settings(settings.name, options, new.identity)
        fixes = isinstance(settings.options, Provisional) and not isinstance(options, Provisional)
        grows = fixes and growth.is_needed(self.path, options)
        try:
            live.store(OPTION_CHANGES, live.words[OPTION_CHANGES] | 1)
            if grows:
                with self.markers.exclusive():
                    growth.prepare(self.path, options, self.markers.folders())
            reserve.drawing(live.location, lambda: save_settings(self.path, data))
        finally:
            if grows and live.is_replaced():
                live.retire()
            else:
                live.end_option_change()
        if grows:
            growth.finish(self.path)

    def check_append(self) -> None:
        """Every log that is open for writing takes frames."""

    def short_way(self) -> Lanes:
        return self.lanes

    def write(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        results: list[AppendResult] = []
        busy: dict[bool, KvlogError] = {}
        for request in requests:
            if busy and (same := busy.get(self.lanes.fits_journal(request))):
                results.append(AppendResult([], same))  # it would wait as long, for the same lock
                continue
            results.append(result := AppendResult([]))
            try:
                self.options()
                self.lanes.write(request, result.offsets)
            except KvlogError as error:
                result.error = error
                if isinstance(error, StoreBusyError) and not is_full(error):
                    busy[self.lanes.fits_journal(request)] = error
        return results

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        results = self.write(requests)
        try:
            self.confirm(self.unconfirmed())
            if not all(request.frames for request in requests):
                self.confirm()
        except KvlogError as error:
            return [AppendResult([], error) for _ in requests]
        return results

    def unconfirmed(self) -> int:
        return self.lanes.unconfirmed()

    def confirm(self, mark: int | None = None) -> None:
        self.lanes.confirm(mark)

    @translated
    def await_writers(self) -> None:
        self.confirm()
        if self._read_only:
            self.lanes.journal.await_confirmation()

    def written_end(self, lane: int) -> int:
        live = self.live
        return max(live.words[live.ends_at + lane] - 1, live.words[live.filed_at + lane] // 2)

    def is_locked_here(self) -> bool:
        return self.lanes.is_locked_here()

    @checked
    def skip_to(self, lane: int, position: int) -> None:
        self.options()
        self.lanes.change(self.lanes.checkpointer.skip_to, lane, position)
        self.live.wake_all()

    @translated
    @way_out
    def sync_through(self, lane: int, position: int) -> None:
        self.lanes.sync_through(lane, position)

    def cursor(
        self, lane: int, position: int, place: int | None = None, *, unconfirmed: bool = False
    ) -> "_Cursor":
        return _Cursor(self, lane, position, place, unconfirmed)

    def revision(self, lane: int) -> int:
        return self.live.revision()

    def cache(self, name: str) -> FolderCache:
        return FolderCache(os.path.join(self.path, layout.INDEX, name), read_only=self._read_only)

    def watch(self, wake: Callable[[int], None], interval: float) -> Watch:
        with self._renewing:
            self._watches.add(watch := Watch(self.lanes.journal, wake, interval))
        return watch

    def listen(self, interval: float) -> Listener:
        if self._read_only or not futex.can_block():
            return WatchingListener(self.watch, interval)
        return FutexListener(self)

    def known_ends(self) -> list[int]:
        if self._read_only and (now := steady()) > self._check_at:
            self._check_at = now + _CHECK_SECONDS
            self.live.is_replaced()  # nothing keeps it from being deleted, which changes its ends
        return self.lanes.journal.ends()

    @checked
    def lane_info(self, lane: int, reaching: int = 0) -> LaneInfo:
        lanes, known = self.lanes, self.live.filed(lane) or 0
        info = lanes.readers[lane].info()
        if info.settled < known and lanes.try_recover(lane):  # its files were restored
            info = lanes.readers[lane].info()
        if info.rewrite_id is None and not self._read_only:
            with contextlib.suppress(StoreError):  # the disk is full
                lanes.try_change(functools.partial(lanes.writers[lane].change_files, bool))
                info = lanes.readers[lane].info()
        self.live.saw(lane, info.end)
        return info

    def recover(self, lane: int) -> None:
        self.lanes.change(self.lanes.writers[lane].newest)

    @checked
    def seek_time(self, lane: int, timestamp_us: int) -> int:
        return self.lanes.readers[lane].seek_time(timestamp_us)

    def size(self) -> int:
        if self._read_only:
            return sum(self.lane_info(lane).bytes for lane in range(self.live.lanes))
        return self.lanes.size()

    @checked
    def oldest_segment(self, lane: int) -> Segment | None:
        return self.lanes.readers[lane].oldest_segment()

    @checked
    def drop_before(self, lane: int, position: int) -> None:
        oldest = self.oldest_segment(lane)
        if oldest and oldest.end <= position:
            self._drop(lane, position)

    @way_out
    def _drop(self, lane: int, position: int) -> None:
        """On a full disk, files go first, which may make room for what the journal has."""
        lanes, writer = self.lanes, self.lanes.writers[lane]

        def drop() -> None:
            for _ in range(2):
                if writer.newest()[0] < position:
                    with ignoring(CorruptionError):
                        lanes.checkpointer.checkpoint()
                writer.change_files(functools.partial(writer.drop_before, position))
                if writer.newest()[0] >= position:
                    return
            lanes.checkpointer.pass_over(lane, position)

        self.markers.sync(lane)
        timeout = _WAIT_BESIDE_MARKERS if self.markers.is_held_here() else self._timeout
        lanes.checkpointer.lock.run(timeout, drop)

    @checked
    def cut_before(self, lane: int, position: int) -> None:
        if (files := self.lanes.readers[lane].files).ends().position < position:
            self._drop(lane, position)
        if files.ends().position < position:
            with rewriting(self.path, self.live, self._timeout), contextlib.suppress(RemovedError):
                self._change_files(lane, bool)
                if (ends := files.ends()).oldest <= ends.newest:
                    self._rewriter(lane).cut(ends.oldest, position)

    @checked
    def removed_us(self, lane: int) -> int | None:
        newest_us = self.lanes.readers[lane].files.ends().newest_us
        return None if newest_us == NEVER_US else newest_us

    @checked
    def segments(self, lane: int) -> list[range]:
        if not self._read_only and self.lanes.journal.backlog(lane, True)[1]:
            self.lanes.change(self.lanes.checkpointer.flush, lane)
        return self.lanes.readers[lane].segments()

    @checked
    def rewrite(
        self, lane: int, span: range, change: Callable[[Frame], Frame], purged: Purged = NONE_PURGED
    ) -> None:
        reader, rewriter = self.lanes.readers[lane], self._rewriter(lane)
        with rewriting(self.path, self.live, self._timeout):
            self.lanes.change(self.lanes.checkpointer.flush, lane)
            self._change_files(lane, bool)
            while span:
                with contextlib.suppress(RemovedError):
                    numbers, end = reader.files_to_rewrite(span)
                    if numbers:
                        rewriter.rewrite(numbers, change, purged)
                        purged = NONE_PURGED
                    span = range(end, span.stop)
                continue  # for signals: see threads.py

    @checked
    def remove_remnants(self) -> None:
        with rewriting(self.path, self.live, self._timeout):
            for lane, reader in enumerate(self.lanes.readers):
                self._rewriter(lane).remove_temporary()
                self._change_files(lane, functools.partial(remnants.remove_from_lane, reader.files))
                # On disk, its write page may still hold messages that a power cut has taken.
                self.lanes.change(self.lanes.writers[lane].save_state, "erased write page")
                continue  # for signals: see threads.py
            self.lanes.change(self.lanes.checkpointer.empty, self.options(), True)
            remnants.remove_originals(self.path)
            remnants.remove_index(self.path)
        with self.markers.exclusive():
            remnants.remove_temporaries(self.markers.path)
            for folder in filter(os.path.isdir, self.markers.folders()):
                disk.sync_folder(folder, "erased row logs")

    @checked
    def erasures(self) -> list[Erasure]:
        return erasures.read(self.path)

    @checked
    def add_erasures(self, more: Sequence[Erasure], /) -> None:
        with self._door():
            self.live.check_before_change()
            erasures.add(self.path, more)
        self.live.announce_removal()

    def _change_files(self, lane: int, change: Callable[[], object]) -> None:
        self.lanes.change(self.lanes.writers[lane].change_files, change)

    def _rewriter(self, lane: int) -> LaneRewriter:
        writer, under_lock = self.lanes.writers[lane], functools.partial(self._change_files, lane)
        return LaneRewriter(
            writer.files,
            self.live,
            under_lock,
            lambda number: self.lanes.change(writer.seal, number),
        )

    @translated
    def tidy(self) -> Callable[[], None] | None:
        if self._read_only:
            self.lanes.journal.forget()
            return None
        reserve.prepare(self.live.location)
        return self.lanes.tidy()

    @translated
    def close(self) -> None:
        if os.getpid() != self.live.pid:
            self.abandon()
            return
        with self._renewing:
            closed, self._closed = self._closed, True
        try:
            if not (closed or self._read_only or self.live.is_replaced()):
                with contextlib.suppress(CorruptionError):
                    self.options()
                reserve.drawing(self.live.location, self.lanes.finish)
        finally:
            _let_go(self.lanes)

    def abandon(self) -> None:
        """Free the descriptors that a forked child inherited, and touch no file."""
        for lock in self.lanes.locks:
            lock.close()
        self.live.close()


def _begin(synced: tuple[int, int], live: Live) -> None:
    for renamed_in in (live.location, live.folder):
        # Whoever created or upgraded it may have died before this.
        disk.sync_folder(renamed_in, "opened log")
    reserve.drawing(live.location, functools.partial(append.begin, live, synced))


def _let_go(lanes: Lanes) -> None:
    with contextlib.ExitStack() as closing:
        closing.callback(lanes.live.close)
        for lock in lanes.locks:
            closing.callback(lock.release, wait=True)


class _Cursor:
    """A lane's cursor that never goes on in a later log of the same name."""

    def __init__(
        self, log: FolderLog, lane: int, position: int, place: int | None, unconfirmed: bool
    ) -> None:
        self._unconfirmed = unconfirmed
        self.position = position
        self.live = log.live
        self._log = log
        self._reader = log.lanes.readers[lane]
        self.path = self._reader.path
        self._cursor = LaneCursor(self._reader, position, place, unconfirmed)

    def renew(self, stale: Live) -> bool:
        if renewed := self._log.renew(stale):
            live, self._reader = self._log.live, self._log.lanes.readers[self._reader.files.lane]
            self._cursor, self.live = self._new_cursor(), live
        return renewed

    def read(self) -> list[Frame]:
        frames = self._step(LaneCursor.read)
        self._log.options()  # for `branches`
        self.position = self._cursor.position
        if frames:
            self.live.saw(self._reader.files.lane, self.position)
        return frames

    def read_at_hand(self) -> list[Frame]:
        frames = self._reader.journal.at_hand(self._reader.files.lane, self.position)
        self._log.options()
        self.position = frames[-1].end if frames else self.position
        return frames

    def peek(self) -> tuple[int, int] | None:
        found = self._step(LaneCursor.peek)
        self.position = self._cursor.position
        return found

    def close(self) -> None:
        self._cursor.close()

    @checked
    def _step(self, step: Callable[[LaneCursor], _T]) -> _T:
        if self._cursor.position != self.position:  # the last step's result never came out
            self._cursor = self._new_cursor()
        return step(self._cursor)

    def _new_cursor(self) -> LaneCursor:
        return LaneCursor(self._reader, self.position, None, self._unconfirmed)
