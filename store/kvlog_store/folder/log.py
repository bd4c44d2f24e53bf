"""One opening of a log in a folder: ties its lanes, markers and options together."""

import contextlib
import os
from collections.abc import Callable, Sequence

from kvlog_store.errors import CorruptionError, KvlogError
from kvlog_store.folder import layout
from kvlog_store.folder.lane_files import LaneFiles
from kvlog_store.folder.live import OPTION_CHANGES, Live, Watcher
from kvlog_store.folder.markers import FolderMarkers
from kvlog_store.folder.reader import LaneCursor, LaneReader
from kvlog_store.folder.settings import encode_settings, read_settings
from kvlog_store.folder.writer import LaneWriter, file_limit_pages
from kvlog_store.fs import disk
from kvlog_store.fs.faults import translated
from kvlog_store.fs.locks import locked
from kvlog_store.records import (
    AppendRequest,
    AppendResult,
    LaneInfo,
    Segment,
    StoredOptions,
    Timeouts,
)


class FolderLog:
    """Made under the location's lock."""

    def __init__(self, path: str, timeouts: Timeouts, *, read_only: bool) -> None:
        self.path = path
        self._timeout = timeouts.write
        self._read_only = read_only
        settings = read_settings(path)
        options, self.identity = settings.options, settings.identity
        self.live = Live(path, options.lanes, read_only=read_only)
        self._adopt(options, self.live.words[OPTION_CHANGES])
        self.markers = FolderMarkers(path, self, options.lanes, timeouts.write, read_only=read_only)
        lanes = [LaneFiles(path, lane, options.buckets) for lane in range(options.lanes)]
        self._writers = [
            LaneWriter(files, self.live, timeouts.write, self.markers.rewind) for files in lanes
        ]
        self.readers = [
            LaneReader(files, self.live, None if read_only else writer.recover)
            for files, writer in zip(lanes, self._writers, strict=True)
        ]
        self._synced = [0] * options.lanes
        self._sizes_checked = False

    def _adopt(self, options: StoredOptions, changes: int) -> None:
        self._options = options
        self._limit = file_limit_pages(options)
        self._changes = -1 if changes % 2 else changes  # amid a change, look again each time

    def options(self) -> StoredOptions:
        if self.live.words[OPTION_CHANGES] != self._changes:
            self._reload()
        return self._options

    @translated
    def _reload(self) -> None:
        changes = self.live.words[OPTION_CHANGES]
        self._adopt(read_settings(self.path).options, changes)

    @translated
    def configure(self, change: Callable[[StoredOptions], StoredOptions]) -> None:
        with locked(os.path.dirname(self.path), self._timeout):
            settings = read_settings(self.path)
            options = change(settings.options)
            try:
                self.live.words[OPTION_CHANGES] |= 1
                path = os.path.join(self.path, layout.SETTINGS)
                disk.replace_file(path, encode_settings(settings.name, options, settings.identity))
            finally:
                self.live.end_option_change()
        if options.durable:  # also if it was already: that change may have stopped short of this
            for lane in range(options.lanes):
                self.sync_through(lane, self.lane_info(lane).end)

    def append(self, requests: Sequence[AppendRequest]) -> list[AppendResult]:
        try:
            options = self.options()
        except KvlogError as error:
            return [AppendResult([], error) for _ in requests]
        results = []
        for request in requests:
            results.append(self._writers[request.lane].append(request, options, self._limit))
        return results

    @translated
    def skip_to(self, lane: int, position: int) -> None:
        self._writers[lane].skip_to(position, self.options(), self._limit)

    def sync_through(self, lane: int, position: int) -> None:
        if position > self._synced[lane]:
            _, file = self.readers[lane].newest()
            if file and position > file.state.synced.position:
                self._writers[lane].sync(file)
                self._synced[lane] = file.watermark.position
            elif file:
                self._synced[lane] = file.state.synced.position
            else:
                self._writers[lane].sync_ends()
                self._synced[lane] = position

    def cursor(self, lane: int, position: int) -> LaneCursor:
        return LaneCursor(self.readers[lane], position)

    def watch(self, wake: Callable[[int], None], interval: float) -> Watcher:
        return Watcher(self.live, wake, interval)

    def known_ends(self) -> list[int]:
        return self.live.ends()

    @translated
    def lane_info(self, lane: int) -> LaneInfo:
        return self.readers[lane].info()

    @translated
    def seek_time(self, lane: int, timestamp_us: int) -> int:
        return self.readers[lane].seek_time(timestamp_us)

    def size(self) -> int:
        if self._read_only:
            return sum(self.lane_info(lane).bytes for lane in range(self.live.lanes))
        if not self._sizes_checked:
            self._check_sizes()
        return sum(self.live.words[self.live.sizes_at :])

    @translated
    def _check_sizes(self) -> None:
        """The hints start a generation at zero, and a writer that dies can leave one behind."""
        for lane, writer in enumerate(self._writers):
            with contextlib.suppress(CorruptionError):  # that lane's own users are told
                if self.readers[lane].info().bytes != self.live.words[self.live.sizes_at + lane]:
                    writer.correct_size()
        self._sizes_checked = True

    @translated
    def oldest_segment(self, lane: int) -> Segment | None:
        return self.readers[lane].oldest_segment()

    @translated
    def drop_before(self, lane: int, position: int) -> None:
        oldest = self.oldest_segment(lane)
        if oldest and oldest.end <= position:
            self.markers.sync(lane)
            self._writers[lane].drop_before(position)

    @translated
    def tidy(self) -> None:
        for writer in self._writers:
            writer.release_sealed()
        if self._sizes_checked:
            self._check_sizes()

    @translated
    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(self.live.close)
            for writer in self._writers:
                closing.callback(writer.close)

    def abandon(self) -> None:
        """Free the descriptors that a forked child inherited, and touch no file."""
        for writer in self._writers:
            writer.abandon()
        self.live.close()
