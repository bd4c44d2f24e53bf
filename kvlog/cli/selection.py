"""Which of a log's stored messages `read` prints."""

import collections
import datetime
import itertools
from collections.abc import Iterable

import attrs

from kvlog import Cursor, Log, Message
from kvlog.log import handle_of
from kvlog_readers.replay import Bounds


@attrs.frozen(kw_only=True)
class Selection:
    log: Log[bytes]
    since: datetime.datetime | None
    until: datetime.datetime | None
    after: Cursor | None
    key: bytes | None
    last: int | None
    marker: str | None = None
    """Adds the dead letters that were handed back to this marker."""

    def unread_by(self, marker: str) -> "Selection | None":
        """None if there is no such marker. One that exists has its own start."""
        if (offsets := handle_of(self.log).use().marker_offsets(marker)) is None:
            return None
        return attrs.evolve(self, since=None, after=self.log.cursor(offsets), marker=marker)

    def messages(self) -> Iterable[Message[bytes]]:
        """With the lanes merged by time."""
        since, until, after, key, last = self.since, self.until, self.after, self.key, self.last
        if self.marker is None:
            return self.log.read(since, until, after=after, key=key, last=last)
        bounds = Bounds.checked(since, until, after, last if key is None else None)
        found = handle_of(self.log).use().replay_for(self.marker, bounds).merged()
        if key is None:
            return found
        of_key = self.of_key(found)  # the index leaves out what was handed back
        return of_key if last is None else collections.deque(of_key, last)

    def of_key(self, messages: Iterable[Message[bytes]]) -> Iterable[Message[bytes]]:
        key = self.key
        return messages if key is None else (message for message in messages if message.key == key)

    def start(self) -> Cursor:
        """The place before the first of the messages, in each lane."""
        places = [self.log.cursor(self.since or "start")]
        if self.after:
            self.log.cursor(self.after)  # refuses the cursor of another log
            places.append(self.after)
        if self.last is not None:
            firsts = dict(enumerate(self.log.cursor(self.until or "end").offsets))
            for message in self.messages():
                firsts[message.lane] = min(firsts[message.lane], message.offset or 0)
            places.append(self.log.cursor(firsts))
        by_lane = itertools.zip_longest(*(place.offsets for place in places), fillvalue=0)
        return self.log.cursor(dict(enumerate(map(max, by_lane))))

    def ends_for(self, marker: str, limit: int | None) -> dict[int, int]:
        """How far a marker may go in each lane that it reads.

        A limit takes the oldest messages, as a peek shows them. Lane by lane, a busy lane would
        starve the others.
        """
        offsets = self.log.cursor(self.until or "end").offsets
        if limit is None:
            return {lane: offsets[lane] for lane in handle_of(self.log).use().source.lanes}
        start = (self.unread_by(marker) or self).start()
        unread = attrs.evolve(self, since=None, after=start, marker=marker).messages()
        oldest = itertools.islice(unread, limit)
        return {m.lane: min((m.offset or 0) + 1, offsets[m.lane]) for m in oldest}
