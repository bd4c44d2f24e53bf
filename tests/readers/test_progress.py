"""The state machine against a model, with its rows stored and loaded as a lane's owner does."""

import random

import pytest

from kvlog_readers.messages import Batch, LaneContext, Origin
from kvlog_readers.progress import Fetched, LaneProgress
from kvlog_store.format.frames import Body
from kvlog_store.records import Progress
from kvlog_store.rows import Row, Rows, RowWriter, decode_rows

CONTEXT = LaneContext(None, 0, 0, 0, None)


class World:
    """One lane, its one owner, and what has really happened to each message."""

    def __init__(self, order, seed):
        self.order, self.chance, self.now = order, random.Random(seed), 1000
        self.keys, self.times, self.erased = [], [], set()
        self.finished, self.failures = set(), {}
        """`failures` has the due time and the attempts of each message that has failed."""
        self.saved, self.row_log, self.epoch = Progress(), b"", 0
        self.at_last_save = set(), {}
        self.start()

    def start(self):
        self.epoch += 1
        self.running = []
        rows, self.writer = decode_rows(self.saved, self.row_log), RowWriter(self.epoch, 40)
        self.machine = LaneProgress(self.order, self.saved.unread, rows, self.order == "lane")
        self.machine.most_kept, self.machine.most_kept_bytes = 4, 10**6

    def add(self):
        for _ in range(self.chance.randrange(1, 9)):
            self.keys.append(self.chance.choice([None, b"a", b"b", b"c"]))
            is_scheduled = self.chance.random() < 0.25
            self.times.append(self.now + self.chance.randrange(-5, 60) if is_scheduled else 0)
        self.machine.has_more = True

    def wait(self):
        self.now += self.chance.randrange(10)

    def fetch(self, start):
        stop = min(len(self.keys), start + self.chance.randrange(1, 12))
        offsets = [offset for offset in range(start, stop) if offset not in self.erased]
        if not self.machine.wants_row:
            self.machine.has_more = stop < len(self.keys)
        if not offsets:
            return Fetched(start, stop)
        origins = [Origin(Body("s", 0, [], self.keys[at]), 0, at, CONTEXT) for at in offsets]
        batch = Batch([b"x"] * len(offsets), origins, offsets)
        return Fetched(start, stop, batch, [self.times[at] for at in offsets], len(offsets))

    def take(self):
        machine, arguments = self.machine, (self.chance.randrange(1, 6), self.chance.random() < 0.5)
        while (run := machine.take(self.now, self.now, *arguments)) is None and machine.wanted >= 0:
            machine.offer(self.fetch(machine.wanted))
        if run is not None:
            for at, offset in enumerate(run.offsets):
                self.check_may_run(offset, run.offsets[:at])
            self.running.append(run)
        return run

    def group_of(self, offset):
        return {"lane": "all", "key": self.keys[offset], "none": None}[self.order]

    def check_may_run(self, offset, before_it):
        assert offset not in self.finished
        due, attempts = self.failures.get(offset, (0, 0))
        assert max(due, self.times[offset]) <= self.now
        assert (self.machine.rows.get(offset) or Row()).attempts == attempts
        running = [at for run in self.running for at in run.offsets]
        assert offset not in running
        if (group := self.group_of(offset)) is None:
            return
        assert group not in map(self.group_of, running)
        for other in set(range(offset)) - self.finished - self.erased - set(before_it):
            is_ahead = not (self.times[other] or self.times[offset])
            assert not (is_ahead and self.group_of(other) == group)

    def finish(self, fails=True):
        if not self.running:
            return
        run = self.running.pop(self.chance.randrange(len(self.running)))
        count = self.chance.choice(
            [len(run), self.chance.randrange(len(run) + 1)] if fails else [len(run)]
        )
        self.machine.done(run, count)
        self.finished.update(run.offsets[:count])
        if count == len(run):
            return
        offset = run.offsets[count]
        if self.chance.random() < 0.3:  # it was interrupted
            self.machine.resume(offset)
            return
        due = self.now + self.chance.randrange(30)
        self.failures[offset] = due, self.failures.get(offset, (0, 0))[1] + 1
        self.machine.retry(offset, Row(*self.failures[offset], "failed"))
        self.machine.resume(offset, due)

    def stall(self):
        if self.running:
            self.machine.stall(self.chance.choice(self.running).offsets[0])

    def erase(self):
        running = {at for run in self.running for at in run.offsets}
        if waiting := [offset for offset in self.machine.rows if offset not in running]:
            self.erased.add(offset := self.chance.choice(waiting))
            self.machine.remove(offset)

    def save(self):
        unread, rows = self.machine.progress(), self.machine.rows
        position = rows.oldest(unread)
        planned, data = self.writer.plan(Progress(position=position, ahead=unread - position), rows)
        if self.chance.random() < 0.1:  # it fails
            return False
        kept = planned.row_log.size - len(data) if planned.row_log else 0
        self.saved, self.row_log = planned, self.row_log[:kept] + data
        self.writer.saved()
        self.at_last_save = set(self.finished), dict(self.failures)
        unfinished = set(range(unread)) - self.finished - self.erased
        assert set(decode_rows(self.saved, self.row_log)) - self.erased == unfinished
        return True

    def kill(self):
        self.finished, self.failures = set(self.at_last_save[0]), dict(self.at_last_save[1])
        self.start()

    def restart(self):
        while self.running:
            self.finish()
        while not self.save():
            pass
        self.start()

    def check_nothing_is_held_up(self):
        """Whatever the machine keeps back must wait for its time, or for its group."""
        while self.take() is not None or self.running:
            self.finish(fails=False)
        left = set(range(len(self.keys))) - self.finished - self.erased
        pausing = {at for at in left if self.failures.get(at, (0,))[0] > self.now}
        held = set(map(self.group_of, pausing)) - {None}
        for offset in left - pausing:
            assert self.times[offset] > self.now or self.group_of(offset) in held
        assert left == set() or self.machine.wait_us(self.now, self.now) is not None


@pytest.mark.parametrize("order", ["lane", "key", "none"])
def test_it_agrees_with_a_model(order):
    for seed in range(60):
        world = World(order, seed)
        weights = {"add": 3, "wait": 4, "take": 20, "finish": 16, "save": 4, "erase": 1}
        weights |= {"stall": 1, "kill": 0.5, "restart": 0.5, "check_nothing_is_held_up": 0.5}
        for step in world.chance.choices(list(weights), list(weights.values()), k=400):
            getattr(world, step)()
        world.now += 1000
        world.check_nothing_is_held_up()
        assert world.finished >= set(range(len(world.keys))) - world.erased
        world.restart()
        assert (world.saved.position, world.saved.row_log) == (len(world.keys), None)


def test_a_save_costs_as_much_as_has_changed():
    rows, writer, written = Rows(), RowWriter(1, 280), []
    for offset in range(100_000):
        rows.put(offset, 10**15 + offset)
    for offset in range(0, 100_000, 100):
        written.append(len(writer.plan(Progress(), rows)[1]))
        writer.saved()
        rows.remove(offset)
    assert written[0] > 10**6
    assert max(written[1:]) < 400
    assert written.count(0) > 900
