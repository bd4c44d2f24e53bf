"""What a log has promised so far. It is told each fact in turn, and raises at a broken promise.

A fact is a method's name and its arguments. The ledger knows nothing of files.
"""

import collections
import dataclasses

# A message may be stored; survives a death; is also shown to readers; survives a power cut.
OFFERED, WRITTEN, CONFIRMED, SAFE = range(4)
_FILE_OVERHEAD_BYTES = 4 * 4096


class BrokenPromise(AssertionError):
    pass


class DamageReported(BrokenPromise):
    pass


def require(condition, problem):
    if not condition:
        raise BrokenPromise(problem)


@dataclasses.dataclass(eq=False)
class Entry:
    content: bytes
    number: int
    lane: int
    frame: int
    time: float
    life: int
    """How many power cuts came before it."""
    level: int = OFFERED
    was_stored: bool = False
    undecided: bool = False
    """A power cut may have taken it, and nobody has looked since."""
    dropped: bool = False
    removable: bool = False


@dataclasses.dataclass
class Marker:
    owed: set = dataclasses.field(default_factory=set)
    handled: list = dataclasses.field(default_factory=list)
    """Since the start of the present drain."""
    saved: set = dataclasses.field(default_factory=set)


class LogLedger:
    Entry = Entry

    def __init__(self, options):
        self.options = options
        self.entries = []
        self.drafts = 0
        self.now = self._latest = 0
        self.markers = {}
        self.gaps = []
        self.may_be_full = False
        self._by_content = {}
        self._life = 0
        self._last_found = {}
        self._a_sync_failed = False
        self._due = set()
        # What each setting may be. It has two values from the start of a change to its return.
        self.settings = collections.defaultdict(lambda: {False}, durable={options["durable"]})

    @property
    def _durable(self):
        return self.settings["durable"] == {True}

    def time_is(self, seconds):
        self.now = seconds
        self._latest = max(self._latest, seconds)

    def failed(self):
        """After an error anything that was begun may have happened, as it already may."""

    def died(self):
        """The same."""

    def filling(self):
        self.may_be_full = True

    def struck(self, a_sync_failed):
        self._a_sync_failed |= a_sync_failed
        self._due.clear()  # a read does not raise the error of another's message

    def power_cut(self):
        self._life += 1
        self._due.clear()
        self._last_found.clear()
        for entry in self.entries:
            if entry.level < SAFE and not entry.dropped:
                entry.level, entry.undecided = OFFERED, True

    def changing(self, setting, value):
        self.settings[setting].add(value)
        self._last_found.pop(setting, None)

    def changed(self, setting, value):
        self.settings[setting] = {value}
        if setting == "durable" and value:
            self._make_safe(self.entries)

    def found(self, setting, value):
        require(value in self.settings[setting], f"lost a change: {setting} is {value}")
        require(self._last_found.setdefault(setting, value) == value, f"two views of {setting}")

    def drafted(self):
        """A message was made, and will be offered once its place in the order is known."""
        self.drafts += 1

    def offered(self, lane, contents):
        frame = len(self.entries)
        for content in contents:
            entry = self.Entry(content, len(self.entries), lane, frame, self.now, self._life)
            self.entries.append(entry)
            self._by_content[content] = entry
            for marker in self.markers.values():
                marker.owed.add(entry)

    def written(self, numbers):
        for entry in (self.entries[number] for number in numbers):
            level = WRITTEN if True in self.settings["durable"] else CONFIRMED
            entry.level, entry.was_stored = max(entry.level, level), True

    def asking_for_all(self):
        """The read that follows must show whatever has been written."""
        self._due = {entry for entry in self.entries if entry.level == WRITTEN}

    def confirmed(self, numbers):
        for number in numbers:
            self._stored(self.entries[number])

    def closed(self, numbers):
        for number in numbers:
            self.entries[number].level = SAFE

    def skipped(self, lane, start, end):
        if self._durable:
            self.gaps.append((lane, start, end))

    def measured(self, lane, start, end, gaps, count):
        """`count` messages were read from a lane that says this of itself."""
        for gap_lane, gap_start, gap_end in self.gaps:
            if gap_lane == lane:
                listed = gap_end <= start or (gap_start, gap_end) in gaps
                require(end >= gap_end and listed, f"lost the gap before position {gap_end}")
        listed = sum(max(0, min(last, end) - max(first, start)) for first, last in gaps)
        require(count <= end - start - listed, "a gap is listed where there are messages")

    def read(self, lane, contents, read_only):
        """Everything in a lane. A read-only opening cannot write again what a sync has dropped."""
        present = self._identify(lane, contents)
        counts = collections.Counter(entry.frame for entry in self.entries)
        for frame, count in collections.Counter(entry.frame for entry in present).items():
            require(count == counts[frame], f"only a part of the frame of message {frame}")
        self._apply_retention()
        first = present[0].number if present else len(self.entries)
        last_of_life = {entry.life: entry.number for entry in present}
        for entry in self.entries:
            if entry.lane != lane or entry.dropped:
                continue
            if entry in present:
                if not (read_only and self._a_sync_failed):
                    self._stored(entry)
            elif not (entry.removable and entry.number < first):
                require(not self._is_owed(entry), f"lost message {entry.number}")
                at_the_tail = entry.number > last_of_life.get(entry.life, -1)
                require(at_the_tail or not entry.was_stored, f"a hole at message {entry.number}")
                entry.dropped = entry.undecided
        self._due = {entry for entry in self._due if entry.lane != lane}

    def glimpsed(self, lane, contents, earlier):
        """A read-only opening's view beside a writer, begun when `earlier` were confirmed."""
        present = self._identify(lane, contents)
        self._apply_retention()
        for entry in (self.entries[number] for number in earlier):
            excused = entry in present or entry.lane != lane or entry.removable
            require(excused, f"a reader missed message {entry.number}")
        for entry in () if self._a_sync_failed else present:
            self._stored(entry)

    def draining(self, name):
        self.changing(f"marker {name}", True)
        if name in self.markers:
            self.markers[name].handled = []

    def handled(self, name, lane, content):
        [entry] = self._identify(lane, [content])
        self._stored(entry)
        if marker := self.markers.get(name):
            require(entry not in marker.saved, f"{name} got message {entry.number} after its save")
            earlier = [other for other in marker.handled if other.lane == lane]
            require(not earlier or earlier[-1].number < entry.number, f"{name} read out of order")
            marker.owed.discard(entry)
            marker.handled.append(entry)

    def drained(self, name, to_the_end, missed):
        """The marker exists, and is saved past what it was handed."""
        self.changed(f"marker {name}", True)
        marker = self.markers.setdefault(name, Marker())
        marker.saved.update(marker.handled)
        self._make_safe(marker.handled)
        if self.options.get("delete_when_read"):
            require(not missed, f"files went before {name} was saved past them")
        if to_the_end:
            self._apply_retention()
            for entry in marker.owed:
                excused = not self._is_owed(entry) or (entry.removable and missed)
                require(excused, f"{name} skipped message {entry.number}")
        self._due.clear()

    def unsettling(self, name):
        """The marker is about to be reset or deleted, and is owed nothing until that returns."""
        self._apply_retention()
        self.markers.pop(name, None)

    def reset(self, name):
        self._apply_retention()
        self.markers[name] = Marker(owed={e for e in self.entries if not e.removable})

    def _identify(self, lane, contents):
        entries = [self._by_content.get(content) for content in contents]
        require(all(entry and entry.lane == lane for entry in entries), "invented a message")
        numbers = [entry.number for entry in entries]
        require(numbers == sorted(set(numbers)), f"out of order or twice: {numbers}")
        for entry in entries:
            require(not entry.dropped, f"message {entry.number} came back")
        return entries

    def _is_owed(self, entry):
        return entry.level >= CONFIRMED or entry in self._due

    def _stored(self, entry):
        level = SAFE if self._durable or entry.undecided else CONFIRMED
        entry.level = max(entry.level, level)
        entry.was_stored, entry.undecided = True, False

    def _make_safe(self, entries):
        for entry in entries:
            if entry.level == CONFIRMED:
                entry.level = SAFE

    def _apply_retention(self):
        ttl, max_bytes = self.options.get("ttl"), self.options.get("max_bytes")
        when_read = self.options.get("delete_when_read") and any(
            setting.startswith("marker") and True in values
            for setting, values in self.settings.items()
        )
        for entry in self.entries:
            entry.removable = entry.removable or bool(
                (ttl and entry.time <= self._latest - ttl)
                or (max_bytes and self._bytes_outlasting(entry) > max_bytes // 2)
                or (when_read and not any(entry in m.owed for m in self.markers.values()))
            )

    def _bytes_outlasting(self, entry):
        """Between lanes, only time tells which message is older."""
        return sum(
            len(other.content) + _FILE_OVERHEAD_BYTES * (other.frame == other.number)
            for other in self.entries
            if other.number >= entry.number
            or (other.lane != entry.lane and other.time >= entry.time)
        )
