"""Random histories, compared with a list for each lane and a dict of each key's newest."""

import contextlib
import random
import shutil
from pathlib import Path

import pytest

import kvlog
from kvlog import ConflictError
from tests.keys.test_compaction import background_pass
from tests.keys.verbs import frozen, open_log

KEYS = [b"k%d" % number for number in range(6)]
TOMBSTONE_TTL = 5000


class Model:
    def __init__(self, location, chance, clock, stack):
        self.location, self.chance, self.clock, self.stack = location, chance, clock, stack
        self.rewrites = not location.startswith("nats")
        self.logs = [self.open(partitions=2, tombstone_ttl=TOMBSTONE_TTL) for _ in range(2)]
        if self.rewrites:
            self.logs[0].configure(compact=True)
        self.kept = []
        """Each message with its idempotency key, in the order of storing."""
        self.firsts = {}
        """The last message that was stored under each key and idempotency key."""
        self.ends = [0, 0]

    def open(self, **options):
        return self.stack.enter_context(open_log(self.location, send_delay=3600, **options))

    @property
    def log(self):
        return self.chance.choice(self.logs)

    def newest(self):
        return {message.key: message for message, _ in self.kept}

    def add(self):
        log, chance, requests = self.log, self.chance, []
        for _ in range(chance.randint(1, 6)):
            key, text = chance.choice(KEYS), chance.choice([None, None, *"abcd"])
            likely = getattr(self.newest().get(key), "offset", -1)
            expected = chance.choice([None, None, likely, likely, -1, chance.choice(self.ends)])
            conditions = {"expected_offset": expected, "idempotency_key": text}
            content = chance.randbytes(3) * chance.choice([1, 100, 3000])
            if chance.random() < 0.2:
                requests.append((log.delete(key, **conditions), key, b"", expected, text))
            else:
                requests.append((log.add(content, key, **conditions), key, content, expected, text))
        for request in requests:
            self.judge(*request)

    def judge(self, future, key, content, expected, text):
        firsts = [m for m, known in self.kept if text and (m.key, known) == (key, text)]
        actual = getattr(self.newest().get(key), "offset", -1)
        first = self.firsts.get((key, text)) if text else None
        if firsts:
            assert future.result() == firsts[0]
        elif first and self.clock().timestamp() - first.timestamp.timestamp() <= 86_400:
            again = future.result()
            assert (again.sender_id, again.id) == (first.sender_id, first.id)
            assert (again.offset, again.timestamp) == (first.offset, first.timestamp)
        elif expected not in (None, actual):
            with pytest.raises(ConflictError) as caught:
                future.result()
            assert caught.value.actual_offset == actual
        else:
            message = future.result()
            assert (message.offset, message.content) == (self.ends[message.lane], content)
            self.ends[message.lane] += 1
            self.kept.append((message, text))
            self.firsts[key, text] = message

    def wait(self):
        self.clock.tick(self.chance.choice([1, 3600, 3600]))

    def must_keep(self):
        now = self.clock().timestamp()
        return [
            message
            for message in self.newest().values()
            if not (message.deleted and now - message.timestamp.timestamp() > TOMBSTONE_TTL)
        ]

    def compact(self):
        needed, before = self.must_keep(), len(self.kept)
        self.kept = [pair for pair in self.kept if pair[0] in needed]
        assert self.log.compact().messages == before - len(self.kept)

    def compact_where_it_pays(self):
        needed, newest = self.must_keep(), self.newest()
        background_pass(self.log)
        found = list(self.log.read())
        self.kept = [pair for pair in self.kept if pair[0] in found]
        assert all(message in found for message in needed)
        assert self.newest().items() <= newest.items()

    def erase(self):
        key, before = self.chance.choice(KEYS), len(self.kept)
        self.kept = [pair for pair in self.kept if pair[0].key != key]
        assert self.log.erase(key) == before - len(self.kept)

    def reopen(self):
        self.logs.pop(0).close()
        self.logs.append(self.open())

    def switch_compression(self):
        self.log.configure(compression=self.chance.choice([None, "zstd"]))

    def lose_index(self):
        shutil.rmtree(Path(self.location, "log.kvlog/index"), ignore_errors=True)

    def look_up(self):
        log, key = self.log, self.chance.choice(KEYS)
        assert list(log.read(key=key)) == [m for m, _ in self.kept if m.key == key]
        newest = self.newest().get(key)
        assert log.get(key) == (None if newest is None or newest.deleted else newest)

    def read_all(self):
        log = self.log
        found = sorted(log.read(), key=lambda message: message.lane)
        assert found == sorted((m for m, _ in self.kept), key=lambda message: message.lane)
        assert log.status().messages == len(found)

    def run(self, steps):
        weights = {self.add: 10, self.look_up: 4, self.wait: 3, self.read_all: 1, self.reopen: 1}
        weights |= {self.switch_compression: 1, self.lose_index: 0.5}
        if self.rewrites:
            weights |= {self.compact: 1, self.compact_where_it_pays: 1.5, self.erase: 0.7}
        for step in self.chance.choices(list(weights), list(weights.values()), k=steps):
            step()
        self.read_all()


@pytest.mark.usefixtures("no_background", "small_runs")
@pytest.mark.parametrize("seed", range(3))
def test_a_random_history_matches_the_model(location, seed, request):
    if seed % 3 == 2:
        request.getfixturevalue("colliding")
    with frozen() as clock, contextlib.ExitStack() as stack:
        Model(location, random.Random(seed), clock, stack).run(50 if "nats" in location else 150)
    [verified] = kvlog.verify(location).logs
    assert (verified.damage, verified.notes) == ((), ())
