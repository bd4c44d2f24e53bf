"""What a log has promised of its keys: which messages may go, which must, and what stays."""

import collections
import dataclasses
from typing import NamedTuple

from tests.simulator.ledger import CONFIRMED, SAFE, Entry, LogLedger, require


class Row(NamedTuple):
    """All that a reader can tell of a message."""

    content: bytes
    key: bytes
    deleted: bool
    lane: int
    offset: int
    time: float
    sender: str
    id: int


@dataclasses.dataclass(eq=False)
class KeyedEntry(Entry):
    key: bytes = b""
    deleted: bool = False
    idempotency_key: str | None = None
    row: Row | None = None
    """As it was first seen."""
    may_go: bool = False
    """A compaction or an erase has begun that may remove it."""
    may_leave_nothing: bool = False
    """And that may take the later messages of its key too."""
    erased: bool = False


class KeyLedger(LogLedger):
    """Time never goes back here, so a key's messages are in the order in which they came."""

    Entry = KeyedEntry

    def __init__(self, options):
        super().__init__(options)
        self.unfinished_erasures = {}
        """The entries that each key had when its erase began."""
        self._doomed = []
        self._by_offset = {}

    def offered_under(self, key, lane, contents, deleted, idempotency_key):
        self.offered(lane, contents)
        for entry in self.entries[-len(contents) :]:
            entry.key, entry.deleted = key, deleted
        self.entries[-1].idempotency_key = idempotency_key

    def shown(self, row):
        """By a confirmed add."""
        self._stored(self._recognise(row))

    def refused(self, numbers):
        for number in numbers:
            self.entries[number].dropped = True

    def compacting(self):
        expired = self.now - self.options["tombstone_ttl"]
        self._doomed = []
        for entries in self._by_key().values():
            for place, entry in enumerate(entries):
                later = entries[place + 1 :]
                endings = [each for each in (entry, *later) if each.deleted and each.time < expired]
                entry.may_go |= bool(later or endings)
                entry.may_leave_nothing |= bool(endings)
                causes = [each for each in later if each.lane == entry.lane]
                causes += filter(self._all_markers_have_passed, endings)
                if entry.level >= CONFIRMED and any(_is_there(cause) for cause in causes):
                    self._doomed.append(entry)

    def compacted(self):
        for entry in self._doomed:
            entry.dropped = True

    def erasing(self, key):
        self.unfinished_erasures[key] = [entry for entry in self.entries if entry.key == key]
        for entry in self.unfinished_erasures[key]:
            entry.may_go = entry.may_leave_nothing = True

    def erased(self, key):
        for entry in self.unfinished_erasures.pop(key):
            entry.dropped = entry.erased = True

    def secrets(self):
        """Bytes that no file may hold."""
        erased = [entry for entry in self.entries if entry.erased]
        in_use = {entry.key for entry in self.entries if not entry.erased}
        return {name_of(entry.content) for entry in erased} | {e.key for e in erased} - in_use

    def scanned(self, rows, read_only):
        """Everything in the log."""
        for lane in {row.lane for row in rows}:
            self._identify(lane, [row.content for row in rows if row.lane == lane])
        present = set(map(self._recognise, rows))
        terms = [(e.key, e.idempotency_key) for e in present if e.idempotency_key]
        require(len(terms) == len(set(terms)), f"a repeat was stored: {sorted(terms)}")
        self._apply_retention()
        frames = {entry.frame for entry in present}
        for entries in self._by_key().values():
            self._check_newest(entries, present)
            for entry in entries:
                if entry in present:
                    if not (read_only and self._a_sync_failed):
                        self._stored(entry)
                elif not (entry.may_go or entry.removable):
                    require(not self._is_owed(entry), f"lost message {entry.number}")
                    require(entry.frame not in frames, f"only a part of transaction {entry.frame}")
                    entry.dropped = entry.undecided
        self._due.clear()

    def drained(self, name, to_the_end, missed):
        require(not missed or self.options.get("ttl"), f"{name} counts holes as missed")
        if marker := self.markers.get(name):
            marker.owed = {entry for entry in marker.owed if not entry.may_go}
        super().drained(name, to_the_end, missed)

    def _all_markers_have_passed(self, entry):
        return all(
            name in self.markers and entry in self.markers[name].saved
            for kind, _, name in (setting.partition(" ") for setting in self.settings)
            if kind == "marker" and True in self.settings[f"marker {name}"]
        )

    def _check_newest(self, entries, present):
        owed = [entry for entry in entries if entry.level >= CONFIRMED]
        if not owed or (newest := owed[-1]).removable:
            return
        if found := [entry for entry in entries if entry in present]:
            problem = f"message {found[-1].number} is its key's newest again"
            require(found[-1].number >= newest.number, problem)
        else:
            require(newest.may_leave_nothing, f"lost message {newest.number}, its key's newest")

    def _recognise(self, row):
        [entry] = self._identify(row.lane, [row.content])
        given = (entry.key, entry.deleted, entry.time)
        require((row.key, row.deleted, row.time) == given, f"message {entry.number} has changed")
        entry.row = entry.row or row
        require(row == entry.row, f"message {entry.number} was {entry.row[3:]}, and is {row[3:]}")
        other = self._by_offset.get((row.lane, row.offset), entry)
        require(other is entry or other.level < SAFE, f"offset {row.offset} was given twice")
        self._by_offset[row.lane, row.offset] = entry
        return entry

    def _by_key(self):
        entries = collections.defaultdict(list)
        for entry in self.entries:
            if not entry.dropped:
                entries[entry.key].append(entry)
        return entries


def _is_there(entry):
    return entry.level >= CONFIRMED and not entry.removable


def name_of(content):
    """A content is its name, over and over, so that any part of it can be found in a file."""
    return content[: content.index(b">") + 1]
