"""Moves the journal's entries into the lanes, and stores what goes there directly.

Its methods are called under its lock, which every change to a lane's files needs.
"""

import bisect
import threading
from collections.abc import Sequence

from kvlog_store.clock import steady
from kvlog_store.errors import CorruptionError, KvlogError, unexpected_end
from kvlog_store.folder.journal import file
from kvlog_store.folder.journal.append import Appender
from kvlog_store.folder.journal.read import JournalReader
from kvlog_store.folder.journal.sync import Syncer
from kvlog_store.folder.lane_files import continuing
from kvlog_store.folder.live import HEAD, START
from kvlog_store.folder.log_lock import LogLock
from kvlog_store.folder.writer import LaneWriter
from kvlog_store.format.frames import Frame
from kvlog_store.fs import syscalls
from kvlog_store.fs.faults import is_fault
from kvlog_store.protocol import AppendRequest
from kvlog_store.records import StoredOptions


class Checkpointer:
    def __init__(
        self,
        reader: JournalReader,
        appender: Appender,
        syncer: Syncer,
        writers: Sequence[LaneWriter],
        timeout: float,
    ) -> None:
        self.lock = LogLock(reader.live, "checkpoint", by_paths=True)
        self._live = reader.live
        self._reader = reader
        self._appender = appender
        self._syncer = syncer
        self._writers = writers
        self._timeout = timeout
        self._begun: tuple[int, set[int]] = 0, set()
        """The mark that an unfinished checkpoint goes to, and the lanes that it has moved."""

    def checkpoint(self, seconds: float | None = None) -> None:
        """Trouble in one lane stops no other, but the journal then keeps all its entries.

        With `seconds`, it begins no further lane after so long, and the next such call goes on.
        """
        thread = threading.get_ident()
        try:
            syscalls.hurried.add(thread)
            self._checkpoint(seconds)
        finally:
            syscalls.hurried.discard(thread)

    def _checkpoint(self, seconds: float | None) -> None:
        lanes, head = self._reader.backlogs(True)
        if head == (start := self._live.words[START]):
            return
        if seconds is None or self._begun[0] <= start:
            self._begun = head, set()
        (head, moved), stop_at, errors = self._begun, steady() + (seconds or 0), []
        for lane in sorted(lanes.copy().keys() - moved):
            backlog = lanes[lane]
            frames = backlog.frames[: bisect.bisect_left(backlog.marks, head)]
            try:
                self._writers[lane].append(frames, [], "checkpoint")
                moved.add(lane)
            except (KvlogError, OSError) as error:
                if isinstance(error, CorruptionError):
                    self._close([lane])  # so that its own writers are told
                elif not is_fault(error):
                    raise
                errors.append(error)
            if seconds is not None and steady() >= stop_at and not errors:
                return
            continue  # for signals: see threads.py
        if errors:
            raise errors[0]
        self._appender.lock.run(self._timeout, self._appender.write_start, head)
        self._syncer.sync("start")
        self._live.store(START, head)
        self._reader.forget()

    def empty(self, options: StoredOptions, surely: bool = False) -> None:
        """A checkpoint after which the journal is only a header: `surely`, also on disk."""
        self._close(range(self._live.lanes))
        self.checkpoint()
        ring = file.new_ring(options, self._live.words[HEAD])
        self._appender.lock.run(self._timeout, self._appender.reset, ring)
        if surely:
            self._syncer.sync("emptied journal")

    def open(self, lane: int) -> None:
        """Let the lane take entries."""
        end, _ = self._writers[lane].newest()
        if not self._live.words[self._live.ends_at + lane]:
            end = self.end_of(lane, end)
            self._writers[lane].sync()
            self._live.store(self._live.ends_at + lane, end + 1)

    def end_of(self, lane: int, filed: int) -> int:
        """That of a closed lane whose files end at `filed`."""
        lacking = continuing(self._journaled(lane), filed, self._writers[lane].files.path)
        return lacking[-1].end if lacking else filed

    def write(self, request: AppendRequest, offsets: list[int], sync: bool) -> None:
        """Store frames in their lane, after its entries. That leaves the lane closed."""
        lane, frames, writer = request.lane, request.frames, self._writers[request.lane]
        self._close([lane])
        newest, journaled = writer.newest(), self._journaled(lane)
        end = max(newest[0], journaled[-1].end if journaled else 0)
        if request.decide:
            frames = request.decide(end, 0)
        elif request.expected_end not in (None, end):
            raise unexpected_end(writer.files.path, end, request.expected_end)
        writer.append(journaled, frames, "large commit" if sync else None, newest)
        for frame in frames:
            offsets.append(end)
            end += frame.span

    def skip_to(self, lane: int, position: int) -> None:
        self._close([lane])
        self.flush(lane)
        self._writers[lane].skip_to(position)

    def pass_over(self, lane: int, position: int) -> None:
        """Give up a lane's entries before `position`, if it has no file. That takes no space."""
        end, file = (writer := self._writers[lane]).newest()
        lacking = continuing(self._journaled(lane), end, writer.files.path)
        if not file and (frames := [frame for frame in lacking if frame.end <= position]):
            self._live.announce_removal()
            writer.skip_to(frames[-1].end, max(frame.timestamp_us for frame in frames))

    def flush(self, lane: int) -> None:
        """One lane's part of a checkpoint."""
        self._writers[lane].append(self._journaled(lane), [], "checkpoint")

    def _journaled(self, lane: int) -> list[Frame]:
        backlog, count = self._reader.backlog(lane, True)
        return backlog.frames[:count]

    def _close(self, lanes: Sequence[int]) -> None:
        words, at = self._live.words, self._live.ends_at
        if len(lanes) > 1 or words[at + lanes[0]]:
            self._appender.lock.run(self._timeout, self._appender.close_lanes, lanes)
