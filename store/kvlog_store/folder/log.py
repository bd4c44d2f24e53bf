"""One opening of a log in a folder: ties its lanes, markers and options together."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError, KvlogError, StoreError
from kvlog_store.folder import growth, layout, remnants, reserve
from kvlog_store.folder.cache import FolderCache
from kvlog_store.folder.journal import Journal, capacity_bytes
from kvlog_store.folder.journal_reader import JournalReader
from kvlog_store.folder.lane_files import LaneFiles, RemovedError
from kvlog_store.folder.live import OPTION_CHANGES, Live, checked, way_out
from kvlog_store.folder.markers import FolderMarkers
from kvlog_store.folder.reader import LaneCursor, LaneReader
from kvlog_store.folder.rewriter import LaneRewriter, rewriting
from kvlog_store.folder.settings import encode_settings, read_settings, save_settings
from kvlog_store.folder.watcher import Watch
from kvlog_store.folder.write_lock import WriteLock
from kvlog_store.folder.writer import LaneWriter
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import NEVER_US
from kvlog_store.fs.faults import is_full, translated
from kvlog_store.fs.locks import locked
from kvlog_store.protocol import AppendRequest, AppendResult
from kvlog_store.records import (
    NONE_PURGED,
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
_IDLE_SIZE_CHECK_SECONDS = 10.0
_T = TypeVar("_T")


class FolderLog:
    """Made under the location's lock."""

    recheck_seconds = 60.0

    def __init__(self, path: str, timeouts: Timeouts, *, read_only: bool) -> None:
        self.path = path
        self._timeout = timeouts.write
        self._read_only = read_only
        settings = read_settings(path)
        self._identity = settings.identity
        self._check_at = 0.0
        self._grows_into_reserve = reserve.serves(settings.name)
        self._met_full_disk = self._closed = False
        self._renewing = new_lock()
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self.markers = FolderMarkers(self, timeouts.write, read_only=read_only)
        self._open_lanes(settings.options)

    def _open_lanes(self, options: StoredOptions) -> None:
        """`live` is set after the rest, so a call that has met former parts is `checked` out."""
        path, read_only, timeout = self.path, self._read_only, self._timeout
        live = Live(path, options.lanes, read_only=read_only)
        lanes = [LaneFiles(path, lane, options.buckets) for lane in range(options.lanes)]
        self._keeping: set[WriteLock] = set()
        self._locks = [
            WriteLock(files.path, live, self._keeping, "lane's folder") for files in lanes
        ]
        journal = self._journal_reader = JournalReader(path, live)
        self._writers = [
            LaneWriter(files, live, lock, journal, timeout, self.markers.rewind)
            for files, lock in zip(lanes, self._locks, strict=True)
        ]
        self.readers = [
            LaneReader(files, live, journal, None if read_only else writer.recover)
            for files, writer in zip(lanes, self._writers, strict=True)
        ]
        self._journal = Journal(journal, live, self._writers, self._keeping, timeout)
        self._synced = [0] * options.lanes
        self._sizes_checked_at: bytes | None = None
        self._changes = -1
        for watch in list(self._watches):
            watch.move(live)
        self.live = live
        self._adopt(options, live.words[OPTION_CHANGES])

    @translated
    def renew(self, stale: Live) -> bool:
        with self._renewing:
            if stale is not self.live:
                return True
            if self._closed or not isinstance(self._options, Provisional):
                return False
            with (
                contextlib.suppress(FileNotFoundError, CorruptionError),
                locked(stale.location, self._timeout),
            ):
                if (settings := read_settings(self.path)).identity.id == self._identity.id:
                    self._open_lanes(settings.options)
                    stale.close()
            return stale is not self.live

    @checked
    def check_before_change(self) -> None:
        self.live.check_before_change()

    def _adopt(self, options: StoredOptions, changes: int) -> None:
        self._options = options
        self._journal.capacity = capacity_bytes(options)
        for writer in self._writers:
            writer.set_options(options)
        self._changes = -1 if changes % 2 else changes  # amid a change, look again each time

    @property
    def identity(self) -> LogIdentity:
        if self._identity.id is None:
            self._reload_identity()
        return self._identity

    @translated
    def _reload_identity(self) -> None:
        with contextlib.suppress(CorruptionError):
            identity = read_settings(self.path).identity
            if not self.live.is_replaced():
                self._identity = identity

    def options(self) -> StoredOptions:
        if self.live.words[OPTION_CHANGES] != self._changes:
            self._reload()
        return self._options

    latest_options = options

    @checked
    def _reload(self) -> None:
        with self._renewing:
            changes = self.live.words[OPTION_CHANGES]
            options = read_settings(self.path).options
            if options.lanes != self.live.lanes:
                self.live.retire()
            self.live.check()
            self._adopt(options, changes)

    @translated
    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        while True:
            self.check_before_change()
            with locked(os.path.dirname(self.path), self._timeout):
                if not self.live.is_replaced():
                    self._change_options(change)
                    break
        options = self.options()
        if options.durable:  # also if it was already: that change may have stopped short of this
            for lane in range(options.lanes):
                self.sync_through(lane, self.lane_info(lane).end)

    def _change_options(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        live, settings = self.live, read_settings(self.path)
        options = change(settings.options)
        data = encode_settings(settings.name, options, settings.identity)
        fixes = isinstance(settings.options, Provisional) and not isinstance(options, Provisional)
        grows = fixes and growth.is_needed(self.path, options)
        try:
            live.hints[OPTION_CHANGES] |= 1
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

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        if self.live.words[OPTION_CHANGES] != self._changes or self._met_full_disk:
            try:
                self._prepare_append()
            except KvlogError as error:
                return [AppendResult([], error) for _ in requests]
        journaled = self._journal.commit(requests) if self._journal.capacity else None
        results = []
        for request in requests:
            if not journaled or (result := journaled.get(request.lane)) is None:
                result = self._writers[request.lane].append(request)
            results.append(self._after_failure(request, result) if result.error else result)
        return results

    @translated
    def _prepare_append(self) -> None:
        self.options()
        if self._met_full_disk:
            reserve.refill(self.live.location)
            self._met_full_disk = False

    def _after_failure(self, request: AppendRequest, result: AppendResult) -> AppendResult:
        if not is_full(result.error):
            return result
        if not self._grows_into_reserve:
            self._met_full_disk = True
        elif request.decide and not result.offsets:
            with contextlib.suppress(KvlogError):
                return AppendResult(self._decide_again(request))
        elif len(request.frames) == 1 and not result.offsets and request.expected_end is None:
            with contextlib.suppress(KvlogError):
                end = self.live.reached[request.lane]
                return AppendResult([self._append_again(request.lane, request.frames[0], end)])
        return result

    @checked
    @way_out
    def _append_again(self, lane: int, frame: Frame, end: int) -> int:
        """Store a frame at `end`, where the failed append may have left it already."""
        self._writers[lane].recover()
        found = LaneCursor(self.readers[lane], end).read()
        if not (found and found[0].position == end and found[0].body == frame.body):
            self._writers[lane].append(AppendRequest(lane, [frame], end)).confirmed()
        return end

    @checked
    @way_out
    def _decide_again(self, request: AppendRequest) -> list[int]:
        """Its condition sees whatever the failed append has left."""
        return self._writers[request.lane].append(request).confirmed()

    @checked
    def skip_to(self, lane: int, position: int) -> None:
        self.options()
        self._writers[lane].skip_to(position)

    @translated
    @way_out
    def sync_through(self, lane: int, position: int) -> None:
        if position > max(self._synced[lane], self.live.journaled(lane)):
            _, file = self.readers[lane].newest()
            if file and position > file.state.synced.position:
                self._writers[lane].sync(file)
                self._synced[lane] = file.watermark.position
            elif file:
                self._synced[lane] = file.state.synced.position
            else:
                self._writers[lane].sync_ends()
                self._synced[lane] = position

    def cursor(self, lane: int, position: int, place: int | None = None) -> "_Cursor":
        return _Cursor(self, lane, position, place)

    def revision(self, lane: int) -> int:
        return self.live.revision()

    def cache(self, name: str) -> FolderCache:
        return FolderCache(os.path.join(self.path, layout.INDEX, name), read_only=self._read_only)

    def watch(self, wake: Callable[[int], None], interval: float) -> Watch:
        with self._renewing:
            self._watches.add(watch := Watch(self.live, wake, interval))
        return watch

    def known_ends(self) -> list[int]:
        if self._read_only and (now := steady()) > self._check_at:
            self._check_at = now + _CHECK_SECONDS
            self.live.is_replaced()  # nothing keeps it from being deleted, which changes its ends
        return self.live.ends()

    @checked
    def lane_info(self, lane: int, reaching: int = 0) -> LaneInfo:
        known = self.live.end_known(lane)
        info = self.readers[lane].info()
        if info.end < known and not self._read_only:
            self._writers[lane].recover()  # its files were restored
            info = self.readers[lane].info()
        if info.rewrite_id is None and not self._read_only:
            with contextlib.suppress(StoreError):  # its rewriter is at work, or the disk is full
                self._writers[lane].change_files(bool, timeout=0)
                info = self.readers[lane].info()
        self.live.saw(lane, info.end)
        return info

    @checked
    def seek_time(self, lane: int, timestamp_us: int) -> int:
        return self.readers[lane].seek_time(timestamp_us)

    def size(self) -> int:
        if self._read_only:
            return sum(self.lane_info(lane).bytes for lane in range(self.live.lanes))
        if self._sizes_checked_at is None:
            self._check_sizes()
        return sum(self.live.words[self.live.sizes])

    @checked
    def _check_sizes(self) -> None:
        """The hints start a generation at zero, and a writer that dies can leave one behind."""
        words = self.live.words.tobytes()
        for lane, writer in enumerate(self._writers):
            with contextlib.suppress(CorruptionError):  # that lane's own users are told
                if self.readers[lane].info().bytes != self.live.words[self.live.sizes_at + lane]:
                    writer.correct_size()
        self._sizes_checked_at = words

    @checked
    def oldest_segment(self, lane: int) -> Segment | None:
        return self.readers[lane].oldest_segment()

    @checked
    @way_out
    def drop_before(self, lane: int, position: int) -> None:
        oldest = self.oldest_segment(lane)
        if oldest and oldest.end <= position:
            self.markers.sync(lane)
            self._writers[lane].drop_before(position)

    @checked
    def cut_before(self, lane: int, position: int) -> None:
        self.drop_before(lane, position)
        if (files := self.readers[lane].files).ends().position < position:
            with rewriting(self.path, self.live, self._timeout), contextlib.suppress(RemovedError):
                self._writers[lane].change_files(bool)
                if (ends := files.ends()).oldest <= ends.newest:
                    self._rewriter(lane).cut(ends.oldest, position)

    @checked
    def removed_us(self, lane: int) -> int | None:
        newest_us = self.readers[lane].files.ends().newest_us
        return None if newest_us == NEVER_US else newest_us

    @checked
    def segments(self, lane: int) -> list[range]:
        return self.readers[lane].segments()

    @checked
    def rewrite(
        self, lane: int, span: range, change: Callable[[Frame], Frame], purged: Purged = NONE_PURGED
    ) -> None:
        reader, rewriter = self.readers[lane], self._rewriter(lane)
        with rewriting(self.path, self.live, self._timeout):
            self._writers[lane].change_files(bool)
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
            for lane, reader in enumerate(self.readers):
                self._rewriter(lane).remove_temporary()
                self._writers[lane].change_files(
                    functools.partial(remnants.remove_from_lane, reader.files)
                )
                # On disk, its write page may still hold messages that a power cut has taken.
                if newest := reader.newest()[1]:
                    self._writers[lane].sync(newest)
                continue  # for signals: see threads.py
            self._journal.remove(surely=True)
            remnants.remove_originals(self.path)
            remnants.remove_index(self.path)
        with self.markers.exclusive():
            remnants.remove_temporaries(self.markers.path)

    def _rewriter(self, lane: int) -> LaneRewriter:
        writer = self._writers[lane]
        return LaneRewriter(self.readers[lane].files, self.live, writer.change_files, writer.seal)

    def tidy(self) -> None:
        self._journal_reader.forget()
        if not self._read_only:
            reserve.prepare(self.live.location)
        if self._keeping:
            self._release_lanes()
        if self._sizes_checked_at is not None:
            self._tidy_sizes()

    @translated
    def _release_lanes(self) -> None:
        for lock in self._keeping.copy():
            lock.release(wait=False)

    def _tidy_sizes(self) -> None:
        """While the hints change, and seldom otherwise: a death may leave no trace in them."""
        if self.live.words.tobytes() != self._sizes_checked_at or steady() > self._check_at:
            self._check_at = steady() + _IDLE_SIZE_CHECK_SECONDS
            self._check_sizes()

    @translated
    def close(self) -> None:
        if os.getpid() != self.live.pid:
            self.abandon()
            return
        with self._renewing:
            self._closed = True
        with contextlib.ExitStack() as closing:
            closing.callback(self.live.close)
            for lock in self._journal.locks + self._locks:
                closing.callback(lock.release, wait=True)
            if not (self._read_only or self.live.is_replaced()):
                closing.callback(self._journal.remove, surely=False)
            for writer in self._writers:
                closing.callback(reserve.drawing, self.live.location, writer.close)

    def abandon(self) -> None:
        """Free the descriptors that a forked child inherited, and touch no file."""
        for lock in self._journal.locks + self._locks:
            lock.close()
        self.live.close()


class _Cursor:
    """A lane's cursor that never goes on in a later log of the same name."""

    def __init__(self, log: FolderLog, lane: int, position: int, place: int | None) -> None:
        self.position = position
        self.live = log.live
        self._log = log
        self._reader = log.readers[lane]
        self.path = self._reader.path
        self._cursor = LaneCursor(self._reader, position, place)

    def renew(self, stale: Live) -> bool:
        if renewed := self._log.renew(stale):
            live, self._reader = self._log.live, self._log.readers[self._reader.files.lane]
            self._cursor, self.live = LaneCursor(self._reader, self.position), live
        return renewed

    def read(self) -> list[Frame]:
        frames = self._step(LaneCursor.read)
        self.position = self._cursor.position
        if frames:
            self.live.saw(self._reader.files.lane, self.position)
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
            self._cursor = LaneCursor(self._reader, self.position)
        return step(self._cursor)
