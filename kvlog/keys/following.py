"""Consumers that each follow one key.

One *feed* reads a log's new messages once, and hands each to the followers of its key. A follower
first joins the feed and then looks its key up in the index, so it leaves no gap, and it knows a
repeat by its offset. One that falls too far behind, or whose feed fails, goes back to the index.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from kvlog.keys.index import Indexes
from kvlog.keys.lookup import KeyLookup
from kvlog_readers.consumer import Poll, Polling
from kvlog_readers.cursors import Cursor, check_cursor
from kvlog_readers.markers import ReadMarker, start_of
from kvlog_readers.messages import Message, origin_of, timestamp_us_of, undecoded_message
from kvlog_readers.poller import Poller
from kvlog_readers.replay import Bounds
from kvlog_readers.source import Source
from kvlog_store import process
from kvlog_store.clock import now_us
from kvlog_store.diagnostics import logger
from kvlog_store.errors import ConfigError, KvlogError
from kvlog_store.threads import new_lock, new_thread, start_thread

_FEED_MESSAGES = 4096
_INBOX_BYTES = 1024 * 1024
_MESSAGE_BYTES = 256
"""What a message weighs beyond its content."""
_QUIET_SECONDS = 60.0


class Inbox:
    """What a feed has for one follower. Only the feed adds to it."""

    def __init__(self, follower: Polling) -> None:
        self.follower = follower
        self.messages: collections.deque[Message[Any]] = collections.deque()
        self.added_bytes = self.taken_bytes = 0
        self.is_broken = False
        """Whether it lacks a message."""

    def add(self, message: Message[Any]) -> None:
        self.is_broken |= self.added_bytes - self.taken_bytes > _INBOX_BYTES
        if not self.is_broken:
            self.added_bytes += len(message.content) + _MESSAGE_BYTES
            self.messages.append(undecoded_message(message))


class Feed:
    """It has a thread while it has followers."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.offsets: tuple[int, ...] = ()
        """It has handed out all messages before these."""
        self._lock = new_lock()
        self._inboxes: dict[bytes | None, tuple[Inbox, ...]] = {}
        self._poller: Poller | None = None

    def join(self, key: bytes, inbox: Inbox) -> None:
        with self._lock:
            self._inboxes[key] = (*self._inboxes.get(key, ()), inbox)
            if self._poller is None:
                poller = Poller(self.source, ReadMarker.from_now())
                try:
                    poller.start()
                    self._poller, self.offsets = poller, ()
                    start_thread(new_thread("kvlog-feed", lambda: self._run(poller)))
                except BaseException:
                    self._poller = None
                    poller.close()
                    raise

    def leave(self, key: bytes, inbox: Inbox) -> None:
        with self._lock:
            self._inboxes[key] = tuple(i for i in self._inboxes.get(key, ()) if i is not inbox)
            if not self._inboxes[key]:
                del self._inboxes[key]
            if self._inboxes or (poller := self._poller) is None:
                return
            poller.stop()
            self._poller = None
        poller.close()

    def _run(self, poller: Poller) -> None:
        pid = process.pid
        try:
            while not poller.closing and process.pid == pid:
                messages = poller.wait(Poll(_FEED_MESSAGES, 1, None), poller.hand_over)
                self._hand_out(poller, messages, poller.offsets())
        except Exception as error:  # each follower meets it in its own lookup, if it matters there
            logger.debug("log %r: the feed of keys has stopped: %s", self.source.name, error)
            with self._lock:
                for inbox in (
                    itertools.chain(*self._inboxes.values()) if self._poller is poller else ()
                ):
                    inbox.is_broken, self._poller = True, None
                    inbox.follower.wake()
            poller.close()

    def _hand_out(
        self, poller: Poller, messages: list[Message[Any]], ends: tuple[int, ...]
    ) -> None:
        inboxes, woken = self._inboxes, set()
        with self._lock:
            if self._poller is not poller:
                return
            for message in messages:
                for inbox in inboxes.get(message.key, ()):
                    inbox.add(message)
                    woken.add(inbox.follower)
            self.offsets = ends
        for follower in woken:
            follower.wake()


class Follower(Polling):
    def __init__(self, feed: Feed, indexes: Indexes, marker: ReadMarker, key: bytes) -> None:
        super().__init__(feed.source, None)
        self._feed, self._indexes, self._key = feed, indexes, key
        self._start = self.source.cursor_at(start_of(marker))
        self._epoch = self.source.epoch_at(self._start)
        self._offsets = collections.defaultdict(int, enumerate(self._start.offsets))
        """In each lane, it has gathered all of the key's messages before this."""
        self._gathered: collections.deque[Message[Any]] = collections.deque()
        self._inbox = Inbox(self)
        self._inbox.is_broken = True
        self._stored: Iterator[Message[Any]] | None = None
        """What the index has yet to give."""
        self._stored_ends: tuple[int, ...] = ()
        self._missed = 0

    def start(self) -> None:
        """It joins the feed at its first poll."""

    def step_at_hand(self, poll: Poll) -> bool | None:
        process.check_fork()
        if poll.thorough or not self._lock.acquire(False):
            return None
        try:
            if self.closing or self._inbox.is_broken or self._stored is not None:
                return None
            poll.pause = poll.deadline.left_up_to(self._gather(poll, may_block=False))
            return poll.count >= poll.least or poll.deadline.passed()
        finally:
            self._lock.release()

    def _gather(self, poll: Poll, may_block: bool = True) -> float:
        poll.count = len(self._gathered)
        poll.bytes = sum(len(message.content) for message in self._gathered)
        try:
            self._keep_up()
            if may_block and (self._inbox.is_broken or (poll.thorough and self._may_lag())):
                self._look_up()
            while not poll.full and (message := self._next()) is not None:
                lane, offset = message.lane, message.offset or 0
                if offset >= self._offsets[lane]:
                    self._gathered += (message,)
                    self._offsets[lane] = offset + 1
                    poll.count, poll.bytes = poll.count + 1, poll.bytes + len(message.content)
                continue  # for signals: see threads.py
        except BaseException as error:
            self._inbox.is_broken = True
            if not (poll.count and isinstance(error, KvlogError)):
                raise
            poll.least = 0  # what came before the fault goes out first
        if lag := self.source.read_lag_time:
            poll.count = sum(1 for _ in itertools.takewhile(self._is_old, self._gathered))
        if self._inbox.is_broken:
            return 0.0
        is_holding = lag and poll.count < len(self._gathered)
        return self.source.read_interval if is_holding else _QUIET_SECONDS

    def _is_old(self, message: Message[Any]) -> bool:
        return abs(now_us() - timestamp_us_of(message)) >= self.source.read_lag_time * 1e6

    def _may_lag(self) -> bool:
        """A poll that does not wait must not miss what the feed has yet to read."""
        ends = ((lane, self.source.store.lane_info(lane).end) for lane in self.source.lanes)
        return self._stored is None and any(end > self._offsets[lane] for lane, end in ends)

    def _look_up(self) -> None:
        source, old, inbox = self.source, self._inbox, Inbox(self)
        try:
            self._inbox = inbox
            self._feed.join(self._key, inbox)
        finally:
            self._feed.leave(self._key, old)
        infos, after = source.infos(), self._cursor_at(self._offsets)
        lookup = KeyLookup(
            source, self._indexes, self._key, Bounds(None, None, after, None), lambda: source
        )
        for lane, info in infos.items():
            if (lost := info.start - self._offsets[lane]) > 0:
                self._missed, self._offsets[lane] = self._missed + lost, info.start
                source.report_loss(lane, lost, None)
        self._stored_ends = tuple(infos[n].end if n in infos else 0 for n in source.all_lanes)
        self._stored = lookup.merged()

    def _next(self) -> Message[Any] | None:
        if self._stored is not None:
            if (message := next(self._stored, None)) is not None:
                return message
            self._stored = None
            self._pass(self._stored_ends)
        if (inbox := self._inbox).messages:
            inbox.taken_bytes += len(inbox.messages[0].content) + _MESSAGE_BYTES
            return inbox.messages.popleft()
        return None

    def _keep_up(self) -> None:
        fed, inbox = self._feed.offsets, self._inbox  # in this order: it has all before them
        if self._stored is None and not (inbox.messages or inbox.is_broken):
            self._pass(fed)

    def _pass(self, ends: tuple[int, ...]) -> None:
        for lane, end in enumerate(ends):
            self._offsets[lane] = max(self._offsets[lane], end)

    def hand_over(self, poll: Poll) -> list[Message[Any]]:
        every, count = list(self._gathered), 0 if self.closing else min(poll.count, poll.most)
        self._gathered = collections.deque(every[count:])
        return every[:count]

    def hand_over_each(self, poll: Poll) -> Iterator[Message[Any]]:
        gathered = self._gathered
        for _ in range(poll.count):
            if gathered and gathered is self._gathered and not self.closing:
                yield gathered.popleft()

    def commit(self, message: Message[Any] | None) -> None:
        self.check_open()
        tags = self.source.tag, self.source.first_tag
        if message and (message.key != self._key or origin_of(message).context.log not in tags):
            raise ConfigError(
                f"this consumer has not returned the message {message.sender_id, message.id}"
            )

    def cursor(self) -> Cursor:
        with self._using():
            self.source.follow()
            self._keep_up()
            offsets = self._offsets.copy()
            offsets.update((each.lane, each.offset or 0) for each in reversed(self._gathered))
            return self._cursor_at(offsets)

    def _cursor_at(self, offsets: collections.defaultdict[int, int]) -> Cursor:
        return self.source.cursor((offsets[n] for n in self.source.all_lanes), self._epoch)

    def seek(self, cursor: Cursor) -> None:
        check_cursor(cursor)
        with self._using():
            self.source.follow()
            offsets = collections.defaultdict(int, enumerate(self.source.offsets_at(cursor)))
            self._epoch, gathered = self.source.epoch_at(cursor), collections.deque[Message[Any]]()
            self._inbox.is_broken, self._offsets, self._gathered = True, offsets, gathered
        self.wake()

    def missed(self) -> int:
        return self._missed

    def _leave(self) -> None:
        with contextlib.suppress(KvlogError):
            self._feed.leave(self._key, self._inbox)
