"""The steps of a log's workload through the Store protocol, which has a few of its own."""

import contextlib
import random

import attrs

from kvlog_store.errors import LogNotFoundError
from kvlog_store.folder.markers import DAMAGED
from kvlog_store.folder.store import FolderStore
from kvlog_store.format.frames import Body, decode_body, empty_frame, encode_frame
from kvlog_store.protocol import AppendRequest, Save
from kvlog_store.records import Member, Progress, StoredOptions, Timeouts
from tests.simulator.ledger import CONFIRMED, require
from tests.simulator.logs import LANES, MARKERS, TIMESLICE, LogUser
from tests.support.stores import append_to

_TIMEOUTS = Timeouts(write=2, read=2)  # nobody else is at work, so a wait is a leaked lock
_MEMBER = Member(id="simulated", partitions=frozenset(range(LANES)))
_offers = {}
"""For the tag of each message that `spread` has on its way: what tells the ledger of it."""


def offer_those_in(data):
    """The ledger must learn of messages in their lane's order, which two users race for. So it is
    told of each just before its first write."""
    for tag in [tag for tag in _offers if tag in data]:
        _offers.pop(tag)()


def messages(log, lane, position):
    """Yield each message from `position` on, after its own position."""
    with contextlib.closing(log.cursor(lane, position)) as cursor:
        while frames := cursor.read():
            for frame in frames:
                for at, content in enumerate(decode_body(frame).contents, frame.position):
                    if at >= position:
                        yield at, content


class StoreUser(LogUser):
    @property
    def store(self):
        return self.log

    def _location(self, read_only=False):
        return FolderStore(self.location, read_only=read_only)

    def _open(self, *, create=False, read_only=False):
        options = StoredOptions(partitions=LANES, timeslice=TIMESLICE, **self.ledger.options)
        try:
            location = self._location(read_only)
            return location.open_log("log", options if create else None, _TIMEOUTS)
        except LogNotFoundError:
            return None

    def _frames(self, batches):
        return [encode_frame(Body("s", 0, batch), self.ledger.now * 10**6) for batch in batches]

    def _append(self, lane, frames):
        append_to(self.log, lane, self._frames(frames))

    def _write(self, lane, frames):
        if len(frames) == 1:
            self.log.short_way().put(lane, *self._frames(frames))
        else:
            self.log.write([AppendRequest(lane, self._frames(frames))])[0].confirmed()
        return self.log.unconfirmed()

    def _confirm(self, mark):
        self.log.confirm(mark)
        return True

    def spread(self, *sizes):
        """One commit, with a message of each size in lanes 0 and 1, or none for "-"."""
        log, requests, tags, numbers = self.log, [], [], {}
        for lane, size in enumerate(sizes):
            if size != "-":
                tag = b"<draft %d>" % self.ledger.drafts  # a page's edge can cut only one of two
                self.tell("drafted")
                tags.append(tag)
                content = tag * 2 + random.Random(tag).randbytes(int(size))
                requests.append(AppendRequest(lane, self._frames([[content]])))

                def offer(lane=lane, content=content):
                    numbers[lane] = len(self.ledger.entries)
                    self.tell("offered", lane, [content])

                _offers[tag] = offer
        try:
            results = log.append(requests)
        finally:
            for tag in tags:
                _offers.pop(tag, None)
        outcomes = zip(requests, results, strict=True)
        stored = [numbers[request.lane] for request, result in outcomes if not result.error]
        self._sent += stored
        self.tell("confirmed", stored)
        for result in results:
            result.confirmed()

    def glance(self):
        """Read through an opening that is read-only, beside a step of the other user."""
        earlier = [entry.number for entry in self.ledger.entries if entry.level >= CONFIRMED]
        if log := self._open(read_only=True):
            with contextlib.closing(log):
                for lane in range(LANES):
                    self.tell("glimpsed", lane, [c for _, c in messages(log, lane, 0)], earlier)

    def _look(self, log, read_only):
        if not read_only:
            log.confirm()
        self.tell("found", "durable", log.options().durable)
        self.tell("found", "other log", "other" in self._location().log_names())
        names = log.markers.names()
        for name in MARKERS:
            self.tell("found", f"marker {name}", name in names)
        for lane in range(LANES):
            contents = [content for _, content in messages(log, lane, 0)]
            self.tell("read", lane, contents, read_only)
            info = log.lane_info(lane)
            self.tell("measured", lane, info.start, info.end, info.gaps, len(contents))
            self.tell("found", f"holes in lane {lane}", bool(info.sparse))
            require(len(contents) <= info.count_from(0), "holes are listed in place of messages")

    def mark(self, name):
        """Create a marker at the log's end, if it is missing."""
        log = self.log
        if log.markers.load(name) is None:
            self.tell("draining", name)
            ends = [Progress(position=log.lane_info(lane).end) for lane in range(LANES)]
            log.markers.create(name, ends)
            self.tell("drained", name, False, 0)

    def _drain(self, name, limit):
        self.mark(name)
        with contextlib.closing(self.log.markers.join(name, _MEMBER)):
            return sum(self._drain_lane(name, lane, limit) for lane in range(LANES))

    def _drain_lane(self, name, lane, limit):
        with contextlib.closing(self.log.markers.claim(name, lane, _MEMBER.id)) as lease:
            before = lease.found.progress
            require(before.error != DAMAGED, f"the record of {name} is damaged")
            position = max(before.position, self.log.lane_info(lane).start)
            missed = before.missed + position - before.position
            for at, content in list(messages(self.log, lane, position))[:limit]:
                self.tell("handled", name, lane, content)
                position = at + 1
            if position != before.position:
                self.log.markers.save([Save(lease, Progress(position=position, missed=missed))])
            return missed

    def trim(self):
        log = self.log
        options = log.options()
        markers = [log.markers.load(name) for name in log.markers.names()]
        for lane in range(LANES):
            passed = min((records[lane].progress.position for records in markers), default=-1)
            while (oldest := log.oldest_segment(lane)) and (
                (options.ttl and oldest.newest_us <= (self.ledger.now - options.ttl) * 10**6)
                or (options.delete_when_read and oldest.end <= passed)
                or (options.max_bytes and log.lane_info(lane).bytes > options.max_bytes * 0.75)
            ):
                log.drop_before(lane, oldest.end)

    def _configure(self, durable):
        self.log.configure(lambda options: attrs.evolve(options, durable=durable))

    def resize(self):
        """Set or lift a limit that no plan reaches, which gives the journal another size."""
        limit = None if self.log.options().max_bytes else 320 * 1024
        self.log.configure(lambda options: attrs.evolve(options, max_bytes=limit))

    def skip(self, lane):
        if not self.ledger.options.get("delete_when_read"):  # this reader counts a gap as missed
            append_to(self.log, int(lane), [])  # so that the end is not that of a dead writer
            end = self.log.lane_info(int(lane)).end
            self.log.skip_to(int(lane), end + 5)
            self.tell("skipped", int(lane), end, end + 5)

    def holes(self, lane):
        """Append a frame without messages, as a copy of a compacted log does."""
        end = self.log.lane_info(int(lane)).end
        frame = empty_frame(end, 5, self.ledger.now * 10**6)
        self.tell("changing", f"holes in lane {lane}", True)
        self.log.append([AppendRequest(int(lane), [frame], end)])[0].confirmed()
        self.tell("changed", f"holes in lane {lane}", True)

    def _reset(self, name):
        starts = [Progress(position=self.log.lane_info(lane).start) for lane in range(LANES)]
        self.log.markers.reset(name, starts)

    def forget(self, name):
        if name in self.log.markers.names():
            self.tell("unsettling", name)
            self.tell("changing", f"marker {name}", False)
            self.log.markers.delete(name)
            self.tell("changed", f"marker {name}", False)

    def other(self):
        """Create a second log, or delete it if it is there."""
        store = self._location()
        wanted = "other" not in store.log_names()
        self.tell("changing", "other log", wanted)
        if wanted:
            store.open_log("other", StoredOptions(), _TIMEOUTS).close()
        else:
            store.delete_log("other")
        self.tell("changed", "other log", wanted)

    @classmethod
    def _weighted_steps(cls, chance):
        name = chance.choice(MARKERS)
        own = ["skip 0", "skip 1", f"forget {name}", "other"]
        return super()._weighted_steps(chance) | dict.fromkeys(own, 0.4)


class ContendingUser(StoreUser):
    """Its random plans are mostly commits to both lanes, beside a step of the other user."""

    @classmethod
    def random_options(cls, chance):
        return super().random_options(chance) | {"durable": chance.random() < 0.8}

    @classmethod
    def _weighted_steps(cls, chance):
        def spread():
            sizes = chance.choices(["-", 0, 30, 30, 400, 1500, 3990, 5000, 9000], k=LANES)
            return " ".join(map(str, ["spread", *sizes]))

        name = chance.choice(MARKERS)
        other = chance.choice(["glance", "verify", "close", f"drain {name} 9"])
        return {
            spread(): 2,
            f"{spread()} & {spread()}": 10,
            f"{spread()} & drain {name} 9": 3,
            f"{spread()} & close": 2,
            f"{spread()} & trim": 1,
            f"{spread()} & tidy 2": 2,
            f"{spread()} & {chance.choice(['glance', 'glance', 'verify'])}": 2,
            f"{chance.choice(['tidy 2', 'close', 'trim'])} & {other}": 2,
            f"write {chance.randrange(LANES)} {chance.choice([30, 1500, 3990])}": 2,
            f"drain {name}": 1,
            f"wait {chance.choice([-70, 5, 70, 130])}": 2,
            "switch": 2,
        }
