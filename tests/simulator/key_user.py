"""Steps that use keys: lookups, conditions, compaction and erasing, through the public API.

A step names a key by a letter. Most are checked against a scan of the log, and each scan by the
ledger.
"""

import contextlib
import itertools
import os
import pathlib
import re
from unittest import mock

import kvlog
from kvlog import ConflictError, ReadMarker
from kvlog.keys import index, index_state
from kvlog.producer import conditions
from kvlog_store.folder import layout
from kvlog_store.format.partitioners import hash_key
from kvlog_store.fs import disk
from tests.simulator.api_user import ApiUser
from tests.simulator.key_ledger import KeyLedger, Row
from tests.simulator.ledger import SAFE, require
from tests.simulator.logs import LANES, MARKERS

TOMBSTONE_TTL = 100

_HOMES = {"a": 0, "b": 0, "c": 0, "d": 1, "s": 0, "y": 0, "z": 1}
"""Each key's lane. Plans put s into either lane, and leave y and z to the checks."""
_MESSAGE = re.compile(r"(?P<minus>-?)(?P<letter>[a-z])(@(?P<lane>\d))?(:(?P<size>\d+))?")


def _key_in(letter, lane):
    keys = (b"[key %s %d]" % (letter.encode(), number) for number in itertools.count())
    return next(key for key in keys if hash_key(key) % LANES == lane)


KEYS = {letter: _key_in(letter, lane) for letter, lane in _HOMES.items()}
LETTERS = {key: letter for letter, key in KEYS.items()}


@contextlib.contextmanager
def small_indexes():
    """Three frames make a stored run, and what an opening does after a rewrite needs no clock."""
    with (
        mock.patch.object(index_state, "FRAME_COST", 700),
        mock.patch.object(conditions, "_TAILS", 0),
        mock.patch.object(index, "_REBUILD_PAUSE_FACTOR", 1e9),
    ):
        yield


class KeyUser(ApiUser):
    Ledger = KeyLedger

    @property
    def _folder(self):
        return pathlib.Path(layout.log_folder(self.location, "log"))

    @staticmethod
    def _content(message):
        return message.headers["name"].encode() if message.deleted else message.content

    def _row(self, message):
        # A few microseconds may be added, to order a key's messages between lanes.
        seconds = round((message.timestamp - self._moment(0)).total_seconds(), 3)
        place = message.lane, message.offset, seconds, message.sender_id, message.id
        return Row(self._content(message), message.key, message.deleted, *place)

    def _offer(self, letter, sizes, *, lane=None, deleted=False, idempotency_key=None):
        numbers = range(len(self.ledger.entries), len(self.ledger.entries) + len(sizes))
        names = [b"<message %d>" % number for number in numbers]
        contents = [name * (1 + size // len(name)) for name, size in zip(names, sizes, strict=True)]
        lane = _HOMES[letter] if lane is None else lane
        self.tell("offered_under", KEYS[letter], lane, contents, deleted, idempotency_key)
        return numbers, contents

    def _later(self):
        """The log, a second later, so that time alone orders a key's messages between lanes."""
        assert self.log
        self.wait(1)
        return self.api

    def _scan(self, log, read_only=False):
        if not read_only:
            self.tell("asking_for_all")
        messages = list(log.read())
        self.tell("scanned", list(map(self._row, messages)), read_only)
        return messages

    # Writing.

    def put(self, *messages):
        """One batch. `a:300` has that size, `-a` is a tombstone, and `s@1` goes to that lane."""
        futures = []
        try:
            futures.extend(future for _, future in self._adding(messages))
        finally:
            for future in sorted(futures, key=lambda future: future.exception() is not None):
                self._show(future.result())

    def write(self, *messages):
        for numbers, future in self._adding(messages):
            self._wrote(numbers, self._unless_buffered(future))

    def _adding(self, messages):
        log = self._later()
        for found in map(_MESSAGE.fullmatch, messages):
            key, lane = KEYS[found["letter"]], found["lane"] and int(found["lane"])
            sizes, deleted = [int(found["size"] or 0)], bool(found["minus"])
            numbers, [content] = self._offer(found["letter"], sizes, lane=lane, deleted=deleted)
            if deleted:
                yield numbers, log.delete(key, headers={"name": content.decode()}, partition=lane)
            else:
                yield numbers, log.add(content, key, partition=lane)

    def _show(self, message):
        self.tell("shown", row := self._row(message))
        self._sent.append(int(re.search(rb"\d+", row.content)[0]))

    def expect(self, letter, back="0"):
        """Add on the condition that the key's newest is the last one seen, or so many before it."""
        log, key = self._later(), KEYS[letter]
        seen = [-1, *(e.row.offset for e in self.ledger.entries if e.key == key and e.row)]
        actual = expected = seen[max(0, len(seen) - 1 - int(back))]
        numbers, [content] = self._offer(letter, [40])
        try:
            self._show(log.add(content, key, expected_offset=expected).result())
        except ConflictError as conflict:
            actual = conflict.actual_offset
            require(actual != expected, "a conflict with what was expected")
            self.tell("refused", numbers)
        offsets = [m.offset for m in self._scan(log) if m.key == key and m.content != content]
        require([-1, *offsets][-1] == actual, f"{letter} is at {offsets}, and not at {actual}")

    def once(self, letter, text, count="1"):
        """Add with an idempotency key: one message, or a transaction of several."""
        log, key = self._later(), KEYS[letter]
        earlier = [e for e in self.ledger.entries if (e.key, e.idempotency_key) == (key, text)]
        # On a full disk, retention stores the receipts only after it has made room.
        was_safe = any(
            e.level == SAFE and not (e.removable and self.ledger.may_be_full) for e in earlier
        )
        numbers, contents = self._offer(letter, [1500] * int(count), idempotency_key=text)
        with log.transaction(key, idempotency_key=text) as transaction:
            for content in contents:
                transaction.add(content)
        attempts = {contents[-1], *(entry.content for entry in earlier)}
        stored = [m for m in self._scan(log) if m.key == key and m.content in attempts]
        if stored:
            require([m.offset for m in stored] == [transaction.last_offset], f"{text} is elsewhere")
        else:
            require(any(e.may_go or e.removable for e in earlier), f"nothing is under {text}")
        if stored and stored[0].content == contents[-1]:
            require(not was_safe, f"{text} was forgotten when its message was removed")
            self._sent += numbers
        else:
            self.tell("refused", numbers)

    # Removing.

    def compact(self):
        log = self.api
        self.tell("compacting")
        log.compact()
        self.tell("compacted")

    def erase(self, letter):
        log = self.api
        self.tell("erasing", KEYS[letter])
        log.erase(KEYS[letter])
        self.tell("erased", KEYS[letter])

    def repair(self):
        """Of a log that nobody has open."""
        require(not kvlog.repair(self.location).lost, "a repair has lost messages")

    # Leaving copies of messages for an erase to find.

    def bury(self, letter):
        """Make a dead letter of the key's newest message."""
        message = self.api.get(KEYS[letter])
        with self.log.manager.open_log(kvlog.dead_letter_log("log", MARKERS[0])) as letters:
            letters.add(message.content, message.key).result()

    def choke(self, letter):
        """Have a marker fail on the key's first message, with an error that quotes it."""

        def reader(message):
            if message.key == KEYS[letter]:
                raise ValueError(message.content)

        with contextlib.suppress(ValueError):
            self.api.drain(ReadMarker.from_identifier_or_start("choking"), reader)

    def forget(self):
        """Delete the marker that has failed."""
        self.api.delete_marker("choking")

    def keep(self):
        """Keep a copy of the oldest page file where a repair would."""
        oldest = min(self._folder.glob("0-0/*.dq"))
        disk.make_folders(
            folder := str(self._folder / layout.ORIGINALS / "1" / "0-0"), "by the plan"
        )
        disk.write_file(
            f"{folder}/{oldest.name}{layout.ORIGINAL_SUFFIX}", oldest.read_bytes(), "by the plan"
        )
        disk.sync_folder(folder, "by the plan")

    # Upsetting the index.

    def write_back(self):
        """Put the index on disk ahead of the messages, as the kernel may."""
        with contextlib.suppress(OSError):
            for path in [self._folder, *sorted(self._folder.glob(f"{layout.INDEX}/**/"))]:
                disk.sync_folder(str(path), "by the plan")
            for path in sorted(self._folder.glob(f"{layout.INDEX}/*-*/*")):
                with disk.opened(str(path)) as fd:
                    disk.sync(fd, "by the plan")

    def spoil(self):
        """Change a byte in each stored part of the index."""
        for path in sorted(self._folder.glob(f"{layout.INDEX}/*-*/*")):
            if data := path.read_bytes():
                at = 13 * len(self.ledger.entries) % len(data)
                with contextlib.suppress(OSError), disk.opened(str(path), os.O_WRONLY) as fd:
                    disk.pwrite(fd, bytes([data[at] ^ 0x40]), at)

    # Checking.

    def get(self, letter):
        log, key = self.api, KEYS[letter]
        self._compare({key: _look_up(log, key)}, self._scan(log))

    def _look(self, opening, read_only):
        log, keys = opening.log, dict.fromkeys(entry.key for entry in self.ledger.entries)
        self._compare({key: _look_up(log, key) for key in keys}, self._scan(log, read_only))

    def _compare(self, lookups, everything):
        for key, (newest, messages) in lookups.items():
            scanned = [message for message in everything if message.key == key]
            require(messages == scanned, f"read(key={key}) differs from a scan")
            living = scanned[-1] if scanned and not scanned[-1].deleted else None
            require(newest == living, f"get({key}) differs from a scan")

    def count(self):
        status, messages = self.api.status(), self._scan(self.api)
        require(status.messages == len(messages), f"{status.messages} of {len(messages)} counted")
        for name in MARKERS:
            self.tell("found", f"marker {name}", name in status.markers)

    def search(self):
        """Nothing that was erased is in any file."""
        secrets = self.ledger.secrets()
        for path in pathlib.Path(self.location).rglob("*") if secrets else ():
            if path.is_file():
                data = path.read_bytes()
                for secret in secrets:
                    require(secret not in data, f"{path} still holds {secret}")

    @staticmethod
    def random_options(chance):
        return {
            "durable": chance.random() < 0.5,
            "compact": chance.random() < 0.7,
            "tombstone_ttl": TOMBSTONE_TTL,
            "compression": chance.choice([None, None, "zstd"]),
            **chance.choice([{}, {}, {}, {"ttl": 300}]),
        }

    @classmethod
    def random_step(cls, chance, options):
        def message():
            name = chance.choice([*"aabcd", "s@0", "s@1"])
            size = chance.choice([0, 30, 400, 1500, 3990, 9000])
            return f"-{name}" if chance.random() < 0.2 else f"{name}:{size}"

        letter, name = chance.choice("aabd"), chance.choice(MARKERS)
        steps = {
            f"put {message()}": 3,
            f"write {message()}": 2,
            "tidy 2": 1.5,
            f"put {message()} {message()} {message()}": 6,
            f"expect {letter} {chance.choice([0, 0, 1])}": 2,
            f"once {letter} {letter}{chance.randrange(2)} {chance.choice([1, 1, 3])}": 3,
            "compact": 4 * options["compact"],
            f"erase {chance.choice('abds')}": 1.5,
            f"get {letter}": 2,
            f"drain {name}": 1.5,
            f"drain {name} 2": 0.5,
            f"wait {chance.choice([70, 130])}": 4,
            "trim": 2 * ("ttl" in options),
            "spoil": 0.5,
            "write_back": 1,
            "close": 1,
            "switch": 2,
            "inspect": 0.5,
        }
        return chance.choices(list(steps), list(steps.values()))[0]

    @staticmethod
    def check_steps(chance, ledger):
        """Any kind of call may be the first. What was cut short is run again, to its end."""
        entries = ledger.entries
        drains = [f"drain {name}" for name in ledger.markers]
        terms = dict.fromkeys((e.key, e.idempotency_key) for e in entries if e.idempotency_key)
        repeats = [f"once {LETTERS[key]} {text}" for key, text in terms][-2:]
        again = [f"erase {LETTERS[key]}" for key in ledger.unfinished_erasures]
        again += ["compact"] * ledger.options["compact"]
        # They take the offsets of lost messages, for which the index may still have a run.
        puts = [["put y z"], *[["put y", "put y y y y"]] * (1 if ledger.options["durable"] else 6)]
        others = [["inspect"], ["count"], ["expect a"], ["erase a"], repeats, drains, again]
        first = chance.choice([[], *puts, *others])
        steps = ["search", "verify", *first, "look", *repeats, *again, "put y z", "close"]
        return [*steps, "search", chance.choice(["count", "look", "verify"]), *drains, "close"]


def _look_up(log, key):
    return log.get(key), list(log.read(key=key))
