"""Power cuts at every operation of an upgrade, a repair and the naming of a shape.

The job runs once undisturbed, and once for each operation at which it can die or fail. Then other
processes carry on with what it left, and the power is cut at every later point too.
"""

import collections
import contextlib
import logging
import os
import pathlib
import random
import shutil
import subprocess
import sys
import tempfile
import weakref
from unittest import mock

import attrs

import kvlog
from kvlog import ConfigError, CorruptionError, LogManager, StoreError
from kvlog_store.folder import presence, reserve
from kvlog_store.folder.settings import read_settings
from kvlog_store.format.frames import ExtendedBody, encode_frame
from tests.simulator.drive import EVENTS, Drive, Luck
from tests.simulator.engine import Fact
from tests.simulator.faults import FAULTS, Fault
from tests.simulator.ledger import require
from tests.simulator.recorder import Recorder, no_syncs, write_image
from tests.support.damage import MINUTE_US, START_US, Victim, at, cut, flip, zero
from tests.support.formats import identity_of, opened, unpack
from tests.support.logs import drained
from tests.support.stores import append_to

UPGRADED = "orders", "orders.billing.dead"
_RELEASE_2 = "a622c87"
_GIT = "git", "-C", pathlib.Path(__file__).parents[2]
LAST_MINUTE_US = START_US + 2 * MINUTE_US


def read_image(folder):
    return {p.name: read_image(p) if p.is_dir() else p.read_bytes() for p in folder.iterdir()}


def read_all(location, name="log", **options):
    with LogManager(location, **options) as manager:
        batches = manager.open_log(name, create=False).read_batches()
        return [content for batch in batches for content in batch.contents]


def write(location, tell, name="log"):
    """Append a message, which upgrades the log."""
    with opened(location, name) as log:
        body = ExtendedBody("later", 0, [b"later"], event_times=[1])
        append_to(log, 0, [encode_frame(body, LAST_MINUTE_US)])
        tell("written", log.identity)


def write_if_possible(location, tell):
    with contextlib.suppress(CorruptionError, StoreError):
        write(location, tell)


def check_messages(location, expected, facts, name="log"):
    found = read_all(location, name)
    require([m for m in found if m != b"later"] == expected, "the log's messages have changed")
    if "written" in facts:
        require(b"later" in found, "a confirmed message is lost")
        require(identity_of(location, name) == facts["written"], "a writer's identity has changed")


def check_sound(location):
    damage = kvlog.verify(location).damage
    require(not damage, f"verify found {damage}")


class Upgrade:
    """Of what a release has stored. The second has left a journal that must be replayed."""

    def __init__(self, location, release):
        unpack(f"release-{release}", location.parent)
        shutil.rmtree(location / "prices.kvlog", ignore_errors=True)
        self.before = [identity_of(location, name) for name in UPGRADED]
        self.messages = read_all(location, "orders", read_only=True)
        self.sequels = [[self.write], [self.run]]

    def write(self, location, tell):
        write(location, tell, "orders")

    def run(self, location, tell):
        with LogManager(location) as manager:
            manager.upgrade_log("orders")
        tell("done", [identity_of(location, name) for name in UPGRADED])

    def check(self, location, facts):
        check_sound(location)
        found = [identity_of(location, name) for name in UPGRADED]
        require(found == facts.get("done", found), "a finished upgrade is undone")
        require(found[0].format >= found[1].format, "the dead-letter log was upgraded first")
        unchanged = read_all(location, "orders", read_only=True)
        require(set(unchanged) >= set(self.messages), "a read-only manager misses messages")
        check_messages(location, self.messages, facts, "orders")
        after = {}
        self.run(location, after.__setitem__)
        for first, old, new in zip(self.before, found, after["done"], strict=True):
            kept = new.id == first.id if first.id else new.upgraded
            require(kept and old in (first, new) and new == new.current(), f"{old} became {new}")


_OLDER_RELEASE = """
import sys, kvlog
for location in map(str.strip, sys.stdin):
    damage = kvlog.verify(location, "orders").damage
    with kvlog.LogManager(location) as manager:
        log = manager.open_log("orders")
        found = [content for batch in log.read_batches() for content in batch.contents]
        log.add(b"later", partition=0).result()
    print(ascii(damage or found), flush=True)
"""


def has_older_release():
    """A checkout may lack its history."""
    return not subprocess.run([*_GIT, "cat-file", "-e", _RELEASE_2], capture_output=True).returncode


class Rollback(Upgrade):
    """Until `log.json` has changed, the release of format 2 can still read and write the log."""

    def __init__(self, location, release):
        super().__init__(location, release)
        self.sequels = [[]]
        (source := location.parent / "older").mkdir()
        tar = subprocess.check_output([*_GIT, "archive", _RELEASE_2, "kvlog", "store", "readers"])
        subprocess.run(["tar", "x"], input=tar, cwd=source, check=True)
        self._older = subprocess.Popen(
            [sys.executable, "-c", _OLDER_RELEASE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=source,
            env=os.environ | {"PYTHONPATH": "store:readers", "KVLOG_COMPILE": "0"},
        )
        weakref.finalize(self, self._older.communicate)

    def check(self, location, facts):
        if identity_of(location, "orders").format == 2:
            print(location, file=self._older.stdin, flush=True)
            found = self._older.stdout.readline().strip()
            require(found == ascii(self.messages), f"the older release has {found or 'failed'}")
            check_messages(location, self.messages, {}, "orders")
            check_sound(location)


def _frame(victim):
    flip(victim.file(1), at(2, 200))


def _newest_file(victim):
    cut(victim.file(3), at(3))
    zero(victim.file(3), at(0))


def _missing_files(victim):
    victim.file(1).unlink()
    victim.file(2).unlink()


def _lane_folder(victim):
    shutil.rmtree(victim.folder / "0-0")


def _tables(victim):
    (victim.folder / "lanes").unlink()
    zero(victim.folder / "markers/m/positions", 0, 1024)
    (victim.folder / "markers/notes.txt").write_text("mine")


def _settings(victim):
    cut(victim.folder / "log.json", 200)


def _everything(victim):
    for hurt in (_frame, _newest_file, _tables, _settings):
        hurt(victim)
    victim.file(2).unlink()


INJURIES = {
    hurt.__name__.strip("_"): hurt
    for hurt in (
        _frame,
        _newest_file,
        _missing_files,
        _lane_folder,
        _tables,
        _settings,
        _everything,
    )
}


class Repair:
    def __init__(self, location, injury):
        victim = Victim(location)
        self.identity = read_settings(victim.folder).identity
        INJURIES[injury](victim)
        self.sequels = [[self.run, write], [write_if_possible]]
        with tempfile.TemporaryDirectory(dir=location.parent) as scratch:
            undisturbed = shutil.copytree(location, pathlib.Path(scratch, "data"))
            kvlog.repair(undisturbed)
            self.originals = self._originals(undisturbed)
            self.messages = read_all(undisturbed)
            self.unread = self._unread(undisturbed)

    def run(self, location, tell):
        kvlog.repair(location)
        tell("done", True)

    def check(self, location, facts):
        if "done" not in facts:
            with contextlib.suppress(CorruptionError, StoreError), self._spare(location) as spare:
                check_messages(spare, self.messages, facts)  # an error, or all that is intact
            kvlog.repair(location)
        check_sound(location)
        check_messages(location, self.messages, facts)
        same = self.identity, attrs.evolve(self.identity, has_strays=True)
        require(identity_of(location) in same, "the log has another identity")
        require(self._unread(location) >= self.unread, "a marker skips messages")
        require(self._originals(location) >= self.originals, "an original was not kept")

    @contextlib.contextmanager
    def _spare(self, location):
        with tempfile.TemporaryDirectory(dir=location.parent) as scratch:
            yield shutil.copytree(location, pathlib.Path(scratch, "data"))

    def _originals(self, location):
        return {path.read_bytes() for path in location.glob("*/damaged/**/*.damaged")}

    def _unread(self, location):
        with LogManager(location) as manager:
            return set(drained(manager.open_log("log")))


class Shape:
    """Of a log that only a worker has opened. Others then add to it, or name another shape."""

    def __init__(self, location, partitions):
        self.partitions = int(partitions)
        with LogManager(location) as manager:
            drained(manager.open_log("log"))
        self.identity = identity_of(location)
        self.sequels = [[self.add], [self.name_another, self.add]]

    def run(self, location, tell, partitions=None):
        with LogManager(location) as manager, contextlib.suppress(ConfigError):
            manager.open_log("log", partitions=partitions or self.partitions)
            tell("partitions", partitions or self.partitions)

    def name_another(self, location, tell):
        self.run(location, tell, 2)

    def add(self, location, tell):
        with (
            contextlib.closing(presence.Presence(str(location / "log.kvlog"), 0)),  # a worker's
            LogManager(location) as manager,
        ):
            log = manager.open_log("log")
            partitions = log.status().options.partitions
            log.add(b"later", partition=partitions - 1).result()
            tell("written", partitions)

    def check(self, location, facts):
        check_sound(location)
        stored = read_all(location, read_only=True)
        require(not kvlog.repair(location).logs[0].actions, "a repair has changed something")
        require(stored or "written" not in facts, "a confirmed message is lost")
        self.run(location, lambda *_: None, 4)
        with LogManager(location) as manager:
            log = manager.open_log("log")
            partitions = log.status().options.partitions
            require(set(facts.values()) <= {partitions}, "a fixed shape has changed")
            require(log.marker_names() == ["m"], "the marker is gone")
            log.add(b"last", partition=partitions - 1)
            require(drained(log) == [*stored, b"last"], "the marker misses messages")
        require(identity_of(location) == self.identity, "the log has another identity")
        check_sound(location)


_KINDS = {"upgrade": Upgrade, "rollback": Rollback, "repair": Repair, "shape": Shape}
JOBS = [
    "upgrade:1",
    "upgrade:2",
    "shape:1",
    "shape:3",
    *(f"repair:{injury}" for injury in INJURIES),
]


def simulate(job_name, kinds=("death", "EIO", "ENOSPC"), only=None, images=3, without=None):
    """Returns counts, or raises what broke. Faults of `kinds` hit all changes, or `only` those.

    Each cut gets up to `images`. `without` takes away one kind of sync.
    """
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory("-kvlog", dir=memory) as scratch,
        no_syncs(),
        mock.patch.object(reserve, "PIECES", 0),  # it looks by the clock, which shifts operations
        mock.patch.object(logging.getLogger("kvlog"), "disabled", True),
    ):
        simulation = _Simulation(pathlib.Path(scratch).resolve(), job_name, images, without)
        operations = simulation.run(None, [])
        for kind in kinds:
            for index, operation in enumerate(operations):
                if operation in FAULTS[kind] & (only or FAULTS["death"]):
                    for sequel in simulation.job.sequels:
                        simulation.run(Fault(kind, index), sequel)
        return simulation.counts


class _Simulation:
    def __init__(self, scratch, job_name, images, without):
        self._location = scratch / "data"
        self._name, self._images, self._without = job_name, images, without
        kind, _, variant = job_name.partition(":")
        self.job = _KINDS[kind](self._location, variant)
        self._start = read_image(self._location)
        self._counter = f"images: {kind}"
        self.counts = collections.Counter()

    def run(self, fault, sequel):
        """Returns the operations so far."""
        self._restore(self._start)
        recorder = Recorder(str(self._location), self._without)
        recorder.fault = fault

        def tell(name, value):
            recorder.note([Fact(name, value)])

        try:
            with recorder.installed():
                if fault and fault.kind == "death":
                    recorder.in_child(lambda: self.job.run(self._location, tell))
                else:
                    with contextlib.suppress(*[StoreError] if fault else []):
                        self.job.run(self._location, tell)
                assert not fault or recorder.hit_at, "the fault met no operation"
                recorder.fault = None
                for step in sequel:
                    step(self._location, tell)
            self._cut(recorder, random.Random(f"{self._name} {fault}"))
        except Exception as error:
            error.add_note(f"in {self._name}, with {fault} and then {[s.__name__ for s in sequel]}")
            raise
        self.counts[f"faults: {fault.kind}" if fault else "plans"] += 1
        return recorder.operations

    def _cut(self, recorder, chance):
        """After a fault, only just after each call has returned: then the most is promised."""
        drive, facts, seen = Drive(), {}, []
        for index, item in enumerate(recorder.trace):
            if isinstance(item, EVENTS):
                drive.apply(item)
            else:
                facts[item.name] = item.arguments
            if index < recorder.start - 1 or (recorder.hit_at and isinstance(item, EVENTS)):
                continue
            others = chance.sample(Luck.STYLES[1:], self._images - 1)
            for style in ("none", *others):
                if (key := (len(facts), drive.image(Luck(style, chance)))) not in seen:
                    seen.append(key)
                    self._restore(key[1])
                    try:
                        self.job.check(self._location, facts)
                    except Exception as error:
                        error.add_note(f"power cut after event {index}, with {style!r} landed")
                        raise
                    self.counts[self._counter] += 1

    def _restore(self, image):
        shutil.rmtree(self._location)
        write_image(self._location, image)
