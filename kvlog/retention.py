"""Keeps a log within its limits: `ttl`, `max_bytes` and `delete_when_read`."""

import threading
import time
from collections.abc import Iterable

import attrs

from kvlog_store.clock import Deadline, now_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import KvlogError, LogFullError
from kvlog_store.format.frames import Frame
from kvlog_store.protocol import LogStore

_INTERVAL = 1.0
_BLOCKED_PAUSE = 0.02


@attrs.frozen(kw_only=True)
class Trimmed:
    """What `Log.trim` removed."""

    messages: int
    bytes: int


class Retention:
    def __init__(self, name: str, store: LogStore) -> None:
        self._name = name
        self._store = store
        self._lanes = range(store.options().lanes)
        self._quiet_ends: dict[int, int] = {}
        self.give_up = Deadline(None)
        """When a blocked append stops waiting for room."""
        self.blocked = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvlog-retention", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def trim(self) -> Trimmed:
        before = [self._store.lane_info(lane) for lane in self._lanes]
        self._apply(0, eager=True)
        after = [self._store.lane_info(lane) for lane in self._lanes]
        pairs = list(zip(before, after, strict=True))
        return Trimmed(
            messages=sum(old.count_from(0) - old.count_from(new.start) for old, new in pairs),
            bytes=sum(max(0, old.bytes - new.bytes) for old, new in pairs),
        )

    def admit(self, frames: Iterable[Frame]) -> bool:
        """Return once these frames fit, or raise `LogFullError`. True if it had to wait."""
        incoming = sum(frame.weight for frame in frames)
        try:
            while not self._make_room(incoming):
                self.blocked = True
                time.sleep(_BLOCKED_PAUSE)
            return self.blocked
        finally:
            self.blocked = False

    def _make_room(self, incoming: int) -> bool:
        """False if the caller should wait and ask again."""
        if self._fits(incoming):
            return True
        options = self._store.options()
        limit = f"log {self._name!r} has max_bytes={options.max_bytes}"
        if options.max_bytes is not None and incoming > options.max_bytes:
            raise LogFullError(f"{limit}, so {incoming} bytes can never fit")
        self._apply(incoming, eager=True)
        if self._fits(incoming):
            return True
        if options.when_full == "refuse" or self.give_up.passed():
            raise LogFullError(f"{limit}, and is full")
        return False

    def _fits(self, incoming: int) -> bool:
        limit = self._store.options().max_bytes
        return limit is None or self._store.size() + incoming <= limit

    def _run(self) -> None:
        complaint = None
        while not self._closed.wait(_INTERVAL):
            try:
                self._apply(0, eager=False)
                self._store.tidy()
                complaint = None
            except KvlogError as error:
                if complaint != str(error):
                    logger.error("log %r: retention failed: %s", self._name, error)
                complaint = str(error)

    def _apply(self, incoming: int, *, eager: bool) -> None:
        options = self._store.options()
        if options.ttl is not None:
            self._drop_expired(now_us() - round(options.ttl * 1e6))
        if options.delete_when_read:
            self._drop_read(eager=eager)
        if options.when_full == "drop_oldest":
            while not self._fits(incoming) and self._drop_oldest():
                pass

    def _drop_expired(self, cutoff_us: int) -> None:
        for lane in self._lanes:
            oldest = self._store.oldest_segment(lane)
            if oldest and oldest.newest_us < cutoff_us:
                self._store.drop_before(lane, self._store.seek_time(lane, cutoff_us))

    def _drop_read(self, *, eager: bool) -> None:
        markers = self._store.markers
        names = markers.names()
        records = list(filter(None, map(markers.load, names)))
        if len(records) < len(names):
            return  # a repair has left a marker without its name, and it may need anything
        for lane in self._lanes if records else ():
            position = min(lanes[lane].progress.position for lanes in records)
            if not eager:
                # Spare the segment that writers are filling, or each pass would start a new one.
                end = self._store.lane_info(lane).end
                if self._quiet_ends.get(lane) != end:
                    position = min(position, end - 1)
                self._quiet_ends[lane] = end
            self._store.drop_before(lane, position)

    def _drop_oldest(self) -> bool:
        segments = [
            (segment.newest_us, lane, segment.end)
            for lane in self._lanes
            if (segment := self._store.oldest_segment(lane))
        ]
        if segments:
            _, lane, end = min(segments)
            self._store.drop_before(lane, end)
        return bool(segments)
