"""The steps of a log's workload through the public API."""

import contextlib
import datetime
import itertools
from unittest import mock

import freezegun

from kvlog import LogManager, LogNotFoundError, ReadMarker, retention
from kvlog.producer import sender
from kvlog_store.format.partitioners import hash_key
from tests.simulator.logs import LANES, MARKERS, TIMESLICE, LogUser
from tests.support.stores import store_of

_START = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
_KEYS = {hash_key(key) % LANES: key for key in (b"%d" % number for number in range(20))}


class _Enough(Exception):
    pass


class _Opening:
    def __init__(self, manager, log, buffers):
        self.manager, self.log, self.close = manager, log, manager.close
        self.buffers = buffers


class ApiUser(LogUser):
    _clock = None
    _READ_BATCH_SIZE = 10_000

    @classmethod
    @contextlib.contextmanager
    def still_world(cls):
        """Time passes, retention runs and writes are confirmed only when a step says so."""
        with (
            freezegun.freeze_time(_START) as cls._clock,
            mock.patch.object(retention, "_INTERVAL", 1e6),
            mock.patch.object(sender, "_CONFIRM_SECONDS", 1e6),
        ):
            yield

    def _moment(self, seconds):
        return _START + datetime.timedelta(seconds=seconds)

    @staticmethod
    def _content(message):
        return message.content

    @property
    def api(self):
        self._clock.move_to(self._moment(self.ledger.now))
        return self.log.log

    @property
    def store(self):
        return store_of(self.api)

    def _open(self, *, create=False, read_only=False):
        delay = [None, 3600, None, 0][len(self.ledger.entries) % 4]
        options = {
            "send_delay": delay,
            "max_write_time": 2,
            "read_batch_size": self._READ_BATCH_SIZE,
        }
        if create:
            options |= {"partitions": LANES, "timeslice": TIMESLICE, **self.ledger.options}
        manager = LogManager(self.location, read_only=read_only)
        try:
            return _Opening(manager, manager.open_log("log", create=create, **options), bool(delay))
        except LogNotFoundError:
            manager.close()
            return None

    def _append(self, lane, frames):
        for frame in frames:
            if future := self._add(lane, *frame):
                future.result()

    def _write(self, lane, frames):
        return [each for f in frames for each in self._unless_buffered(self._add(lane, *f))]

    def _add(self, lane, first, *rest):
        if not rest:
            return self.api.add(first, _KEYS[lane])
        with self.api.transaction(_KEYS[lane]) as transaction:
            for content in (first, *rest):
                transaction.add(content)
        return None

    def _unless_buffered(self, future):
        """It is left to wait, if there is one and its message is stored."""
        if future and self.log.buffers:
            future.result()
        return [future] if future else []

    def _confirm(self, futures):
        return not _failed(futures) and all(future.result() for future in futures)

    def close(self):
        for _, futures in self._unconfirmed:
            _failed(futures)  # or closing would raise the error of an earlier step
        super().close()

    def _look(self, opening, read_only):
        status = opening.log.status()
        self.tell("found", "durable", status.options.durable)
        for name in MARKERS:
            self.tell("found", f"marker {name}", name in status.markers)
        messages = list(opening.log.read())
        for lane in range(LANES):
            contents = [message.content for message in messages if message.partition == lane]
            self.tell("read", lane, contents, read_only)
        assert status.messages == len(messages)
        for message in messages:
            entry = self.ledger.entries[int(message.content.partition(b":")[0])]
            assert message.timestamp == self._moment(entry.time)

    def _drain(self, name, limit):
        self.tell("asking_for_all")
        counter = itertools.count()

        def reader(message):
            if next(counter) == limit:
                raise _Enough
            self.tell("handled", name, message.partition, self._content(message))

        with contextlib.suppress(_Enough):
            self.api.drain(ReadMarker.from_identifier_or_now(name), reader)
        return self.api.status().markers[name].missed

    def _reset(self, name):
        self.api.reset_marker(name, "start")

    def _configure(self, durable):
        self.api.configure(durable=durable)

    def trim(self):
        self.api.trim()


def _failed(futures):
    return [future for future in futures if future.done() and future.exception()]
