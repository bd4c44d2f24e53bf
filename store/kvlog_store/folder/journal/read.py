"""Reads the journal with no lock. An opening checks each entry once, for all its readers."""

import bisect
import collections
import contextlib
import itertools
import operator
import time
from typing import NamedTuple

from kvlog_store.clock import Deadline
from kvlog_store.errors import CorruptionError, KvlogError
from kvlog_store.folder import layout
from kvlog_store.folder.journal import file
from kvlog_store.folder.lane_files import missing_before_journal
from kvlog_store.folder.live import GENERATION, HEAD, ORIGIN, RING_BYTES, SALT, START, Live
from kvlog_store.format import journal
from kvlog_store.format.frames import Frame, first_reaching
from kvlog_store.format.journal import Entry, Ring
from kvlog_store.format.pages import PAGE_BYTES
from kvlog_store.fs import disk
from kvlog_store.fs.faults import ignoring, is_fault
from kvlog_store.threads import new_lock

LARGEST_ENTRY_BYTES = 72 * 1024
_READ_BYTES = 256 * 1024
_PATIENCE_SECONDS, _PAUSE_SECONDS = 0.5, 0.002
_EVERYTHING = 2**62
_end_of = operator.attrgetter("end")


class Summary(NamedTuple):
    end: int
    newest_us: int
    disorder_us: int
    bytes: int


class Backlog:
    """A lane's frames in the journal. It only grows, so a count of them stands for a moment."""

    def __init__(self, frames: list[Frame], marks: list[int]) -> None:
        self.frames, self.marks = frames, marks
        self._summed: tuple[Summary, int, Summary] | None = None

    def count_before(self, mark: int) -> int:
        count = len(self.marks)
        return (
            count
            if not count or self.marks[count - 1] < mark
            else bisect.bisect_left(self.marks, mark)
        )

    def index_of(self, position: int, count: int) -> int:
        """That of the first frame that ends after `position`."""
        if not count:
            return 0
        last = self.frames[count - 1]
        if last.position <= position:
            return count - (position < last.position + last.span)
        return bisect.bisect_right(self.frames, position, 0, count, key=_end_of)

    def after(self, position: int, count: int) -> list[Frame]:
        """The next few that follow each other."""
        if (first := self.index_of(position, count)) == count:
            return []
        if first == count - 1:
            return [self.frames[first]]
        stop = bisect.bisect_left(self.marks, self.marks[first] + _READ_BYTES, first, count)
        frames, end = self.frames[first:stop], self.frames[first].position
        for index, frame in enumerate(frames):
            if frame.position != end:
                return frames[:index]
            end += frame.span
        return frames

    def seek(self, position: int, count: int, timestamp_us: int) -> int:
        for frame in self.frames[self.index_of(position, count) : count]:
            if frame.timestamp_us >= timestamp_us:
                return first_reaching(frame, timestamp_us)
            position = frame.position + frame.span
        return position

    def summary(self, filed: Summary, count: int, path: str) -> Summary:
        """That of the lane, given that of its files."""
        summed = self._summed
        if summed is None or summed[0] != filed or summed[1] > count:
            summed = filed, 0, filed
        end, newest_us, disorder_us, size = summed[2]
        for frame in self.frames[max(summed[1], self.index_of(filed.end, count)) : count]:
            if frame.position != end:
                raise missing_before_journal(end, path)
            end, size = end + frame.span, size + len(frame.body) + journal.ENTRY_BYTES
            disorder_us = max(disorder_us, frame.disorder_after(newest_us))
            newest_us = max(newest_us, frame.timestamp_us)
        self._summed = filed, count, (total := Summary(end, newest_us, disorder_us, size))
        return total


_NO_BACKLOG = Backlog([], [])


class _Read:
    """The entries from `start` to `end`."""

    def __init__(self, key: object, start: int) -> None:
        self.key, self.start, self.end = key, start, start
        self.lanes: dict[int, Backlog] = {}

    def add(self, entry: Entry, ring: Ring) -> None:
        if (backlog := self.lanes.get(entry.lane)) is None:
            backlog = self.lanes[entry.lane] = Backlog([], [])
        backlog.frames.append(entry.frame)
        backlog.marks.append(entry.mark)
        self.end = ring.after(entry.mark, entry.size)


class JournalReader:
    def __init__(self, live: Live, older: bool) -> None:
        """`older` is for a log that was not of the present format when it was opened."""
        self.live = live
        self.path = layout.journal(live.folder)
        self.entries = 0
        """How many it has read."""
        self._older = older
        self._lock = new_lock()
        self._read: _Read | None = None
        """None while it is being changed, so that an interrupt cannot leave it half done."""
        self.own: collections.deque[Entry] = collections.deque()
        """This opening's latest entries, which follow each other. They need not be read back."""
        self._synced = 0, 0
        """A generation, and how far a read-only opening has synced it for writers that do not."""

    def backlog(self, lane: int, unconfirmed: bool = False) -> tuple[Backlog, int]:
        """It, and how many of its frames count."""
        lanes, goal = self.backlogs(unconfirmed)
        backlog = lanes.get(lane, _NO_BACKLOG)
        return backlog, backlog.count_before(goal)

    def backlogs(self, unconfirmed: bool) -> tuple[dict[int, Backlog], int]:
        """Each lane's, and the mark before which their frames count."""
        live = self.live
        while True:
            words, goal = live.words, _EVERYTHING
            key: object = words[GENERATION]
            if live.is_running():
                goal = live.words[HEAD] if unconfirmed else self._confirmed()
                read = self._read
                if read is None or read.end < goal or read.start != words[START] or read.key != key:
                    with self._lock:
                        read = self._follow(key, goal)
            else:
                read = self._recovered((key, words[HEAD] if live.can_be_woken() else 0))
            if read is not None and (not live.read_only or key == live.words[GENERATION]):
                return read.lanes, goal

    def at_hand(self, lane: int, position: int) -> list[Frame]:
        """The confirmed frames from `position` on, if it has read them and they are still here."""
        live, read = self.live, self._read
        if read is None or live.read_only or read.start != live.word(START):
            return []
        filed, backlog = live.filed(lane), read.lanes.get(lane, _NO_BACKLOG)
        if filed is None or position < filed or read.key != live.words[GENERATION]:
            return []
        frames = backlog.after(position, backlog.count_before(live.confirmed()))
        if not frames or frames[0].position != position:
            return []
        live.saw(lane, frames[-1].end)
        return frames

    def ends(self) -> list[int]:
        """Each lane's end, as a hint. All change with the generation, and when the log goes."""
        live = self.live
        try:
            lanes, goal = self.backlogs(False) if live.is_running() else ({}, 0)
            stamp = live.stamp()
        except (KvlogError, OSError) as error:  # whoever reads is told
            if not (is_fault(error) or isinstance(error, KvlogError)):
                raise
            lanes, goal, stamp = {}, 0, 2**65 + live.words[HEAD]
        ends = []
        for lane in range(live.lanes):
            end, backlog = live.word(live.filed_at + lane) // 2, lanes.get(lane, _NO_BACKLOG)
            if count := backlog.count_before(goal):
                frame = backlog.frames[count - 1]
                end = max(end, frame.position + frame.span)
            ends.append(end + stamp if stamp else end)
        return ends

    def forget(self) -> None:
        """What a checkpoint has moved."""
        if (read := self._read) and read.end <= self.live.words[START]:
            self._read = None
        with contextlib.suppress(IndexError):
            if self.own[0].mark < self.live.words[START]:
                self.own.clear()

    def await_confirmation(self) -> None:
        """For a read-only opening. It syncs what is written itself, if the writer has stalled."""
        live, patience = self.live, Deadline(_PATIENCE_SECONDS)
        generation, head = live.words[GENERATION], live.words[HEAD]
        while not self._older and live.vouches_for(generation) and self._confirmed() < head:
            if patience.passed():
                self._sync()
                self._synced = generation, head
            time.sleep(_PAUSE_SECONDS)

    def _confirmed(self) -> int:
        live = self.live
        confirmed = live.confirmed()
        if live.read_only and (head := live.words[HEAD]) > confirmed:
            generation = live.words[GENERATION]
            if self._synced != (generation, head) and not live.has_writers(generation):
                self._sync()
                self._synced = generation, head
            if self._synced[0] == generation:
                return max(confirmed, self._synced[1])
        return confirmed

    def _sync(self) -> None:
        """Deliver only what is synced. A read-only medium refuses, and has nothing to sync."""
        with ignoring(), disk.opened(self.path) as fd:
            disk.sync(fd, "surveyed journal")

    def _recovered(self, key: object) -> _Read:
        """What the next writer will find."""
        if (read := self._read) is None or read.key != key:
            read = _Read(key, _EVERYTHING)
            for lane, frames in file.read_sound(self.live.folder, older=self._older).frames.items():
                marks = itertools.accumulate([frame.weight for frame in frames])
                read.lanes[lane] = Backlog(frames, list(marks))
            if read.lanes:
                self._sync()
            self._read = read
        return read

    def _follow(self, key: object, goal: int) -> _Read | None:
        """None if a checkpoint has overtaken it."""
        words = self.live.words
        read, self._read, start = self._read, None, words[START]
        if read is None or read.key != key or read.end <= start:
            read = _Read(key, start)
        elif read.start != start:
            old, end, read = read.lanes, read.end, _Read(key, start)
            read.end = end
            for lane, kept in old.items():
                if (moved := bisect.bisect_left(kept.marks, start)) < len(kept.marks):
                    read.lanes[lane] = Backlog(kept.frames[moved:], kept.marks[moved:])
        ring = Ring(words[SALT], words[RING_BYTES], words[ORIGIN])
        while read.end < goal:
            if not (
                ring.size and (self._take_own(read, ring, goal) or self._take(read, ring, goal))
            ):
                if words[START] != start or words[GENERATION] != key:
                    return None
                raise CorruptionError(file.DAMAGED, self.path, ring.offset(read.end) // PAGE_BYTES)
        self._read = read
        return read

    def _take_own(self, read: _Read, ring: Ring, goal: int) -> bool:
        before = read.end
        try:
            while read.end < goal:
                entry = self.own[0]
                if entry.mark > read.end:
                    break
                if self.own.popleft() is entry and entry.mark == read.end:
                    read.add(entry, ring)
        except IndexError:
            pass
        return read.end > before

    def _take(self, read: _Read, ring: Ring, goal: int) -> bool:
        """Read on, at most to the end of the lap. False if the next entry is not intact."""
        mark = read.end
        offset, stop = ring.offset(mark), ring.after(mark, min(goal - mark, _READ_BYTES))
        whole = stop == goal and ring.offset(stop) > offset  # or the last entry reaches further
        try:
            size = stop - mark + (0 if whole else LARGEST_ENTRY_BYTES)
            data = disk.read_at(self.path, size, offset)
        except FileNotFoundError:
            raise CorruptionError("the file is missing", self.path) from None
        at = 0
        while read.end < stop:
            entry = journal.decode_entry(data, at, ring, offset + at)
            if entry is None or entry.mark != read.end or entry.lane >= self.live.lanes:
                return False
            read.add(entry, ring)
            at, self.entries = at + entry.size, self.entries + 1
        return True
