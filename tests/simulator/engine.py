"""Runs a scenario under the recorder, cuts its power, and checks each image in a fresh folder.

A scenario is a plan and at most one fault. Its name is all that is needed to run it again.
"""

import collections
import contextlib
import functools
import itertools
import logging
import os
import pathlib
import random
import shutil
import tempfile
from typing import NamedTuple
from unittest import mock

from kvlog_readers import drain
from kvlog_store import rows
from kvlog_store.errors import StoreError
from kvlog_store.folder import lanes, live, reserve, writer
from kvlog_store.folder.journal import file, sync
from kvlog_store.fs import descriptors, disk
from tests.simulator.api_user import ApiUser
from tests.simulator.drive import EVENTS, Drive, Luck, SyncFailed
from tests.simulator.faults import CHANGES, DEATHS, FAULTS, Fault
from tests.simulator.interleaving import interleave
from tests.simulator.key_user import small_indexes
from tests.simulator.ledger import DamageReported
from tests.simulator.plans import make_plan
from tests.simulator.recorder import Recorder, no_syncs, write_image
from tests.simulator.store_user import offer_those_in

_STEPS_UNDER_A_LASTING_FAULT = 3
_FAULTS_A_RECOVERY = 6
# Files and laps of a few commits, and no choice that depends on the clock.
_CONSTANTS = {
    writer: {"MAX_FILE_BYTES": 8 * 4096},
    file: {"LEAST_RING_BYTES": 24 * 1024, "BYTES_A_LANE": 0},
    lanes: {
        "LARGE_BYTES": 6000,
        "LARGE_UNSYNCED_BYTES": 4500,
        "_SMALL_AFTER_UNSYNCED": 1,
        "STEP_SECONDS": 0,
    },
    sync: {"PATIENCE_SECONDS": 60},
    live: {"BUSY_SECONDS": 0},
    rows: {"_SPARE_ROWS": 2},
    drain: {"REBALANCE_INTERVAL": 1e6},
    reserve: {"PIECES": 0},  # it holds no data
}


class Fact(NamedTuple):
    name: str
    arguments: tuple = ()


class Scenario(NamedTuple):
    plan: str
    fault: Fault | None = None

    def __str__(self):
        if self.fault is None:
            return self.plan
        kind, operation, for_good = self.fault
        return f"{self.plan}/{kind}/{operation}" + "/for good" * for_good

    @classmethod
    def parse(cls, text):
        plan, *fault = text.split("/")
        return cls(plan, Fault(fault[0], int(fault[1]), len(fault) > 2) if fault else None)


class Effort(NamedTuple):
    cuts: int | None
    """Power cuts in a scenario with a fault, or None for one at every later operation."""
    images: int
    """At most, at each cut of a scenario without a fault."""
    recoveries: float
    """The share of those images whose recovery is cut at every operation, and meets faults."""


EFFORTS = {
    "brief": Effort(3, 1, 0),
    "quick": Effort(3, 1, 0.01),
    "full": Effort(9, 4, 0.01),
    "every": Effort(None, len(Luck.STYLES), 0),
    "replay": Effort(1, 2, 0.2),
}


class Life:
    """The time from one power cut to the next."""

    def __init__(self, plan, folder, facts, recorder=None):
        self.plan = plan
        self.recorder = recorder
        self.ledger = plan.user.Ledger(plan.options)
        self.earlier = facts
        self._folder = folder
        self._told = 0
        self._learn(facts)
        self._new_users()

    def _new_users(self):
        self._users = [self.plan.user(self._folder, self.ledger, self._tell) for _ in range(2)]

    def _learn(self, facts):
        for name, arguments in facts:
            getattr(self.ledger, name)(*arguments)

    def _tell(self, name, *arguments):
        facts = [Fact(name, arguments)]
        if self.recorder:
            if self.recorder.hit_at and self.recorder.hit_at[-1] >= self._told:
                has_failed = SyncFailed in map(type, self.recorder.trace[self._told :])
                facts.insert(0, Fact("struck", (has_failed,)))
            self.recorder.note(facts)
            self._told = len(self.recorder.trace)
        self._learn(facts)

    def do(self, steps):
        troubled = 0
        for step in steps:
            troubled += self._do(step) or bool(troubled)
            if troubled == _STEPS_UNDER_A_LASTING_FAULT:
                self.recorder.fault = None

    def _do(self, step):
        """True if the fault struck. Two steps joined by & are done by both users at once."""
        if "&" not in step:
            return self._do_as(self._users[0], step)
        chance = random.Random(f"{step} {len(self.ledger.entries)}")
        parts = zip(self._users, step.split("&"), strict=True)
        steps = [functools.partial(self._do_as, *part) for part in parts]
        return any(interleave(self.recorder, chance, steps))

    def _do_as(self, user, step):
        """Only if the fault strikes may the step fail, and only with `StoreError`."""
        name, *arguments = step.split()
        fault = self.recorder and self.recorder.fault
        hits = len(self.recorder.hit_at) if fault else 0
        try:
            if name == "switch":
                self._users.reverse()
            else:
                getattr(user, name)(*arguments)
        except StoreError:
            if not fault or len(self.recorder.hit_at) == hits or fault.kind == "short write":
                raise
            if (name, fault.kind) == ("inspect", "ENOSPC"):
                raise  # a full disk can be read
            self._tell("failed")
        except DamageReported:  # a page that cannot be read is damage
            if not (fault and fault.kind == "EIO" and len(self.recorder.hit_at) > hits):
                raise
        return bool(fault and len(self.recorder.hit_at) > hits)

    def do_and_die(self, steps):
        def work():
            inherited = self._users  # noqa: F841 - held, so that no finalizer runs here
            self._new_users()
            self.do(steps)

        self._learn(item for item in self.recorder.in_child(work) if isinstance(item, Fact))
        self._tell("died")

    def release(self):
        for user in self._users:
            with contextlib.suppress(Exception):
                user.close()


class Simulator:
    """A context manager. `without` takes away one kind of sync, and the power is then cut only
    at the next `reach` events and returns.

    With `copy_on_write`, stores into mappings are writes that can fail, as they are on btrfs.
    A process can then also die, or the other take over, between any two stores into `live`.
    """

    def __init__(self, effort, without=None, *, copy_on_write=False, reach=8):
        self._reach = reach
        self._copying = copy_on_write
        self._effort = effort
        self.counts = collections.Counter()
        self.sites = set()
        self._without = without
        self._numbers = itertools.count()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            base = stack.enter_context(tempfile.TemporaryDirectory("-kvlog", dir=memory))
            self._base = pathlib.Path(base).resolve()
            stack.enter_context(no_syncs())
            stack.enter_context(ApiUser.still_world())
            stack.enter_context(small_indexes())
            for module, constants in _CONSTANTS.items():
                stack.enter_context(mock.patch.multiple(module, **constants))
            stack.enter_context(mock.patch.object(descriptors, "keep", self._keep))
            stack.enter_context(mock.patch.object(disk, "copies_on_write", self._copies_on_write))
            stack.enter_context(mock.patch.object(logging.getLogger("kvlog"), "disabled", True))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _keep(self, holder):
        """Whatever the machine's limit is, one of a log's locks goes without descriptors."""
        return not holder.path.endswith("checkpoint.lock")

    def _copies_on_write(self, fd):
        return self._copying

    def faults(self, plan_name, kinds=tuple(FAULTS), only=None):
        """A scenario for each operation of a plan, or `only` those, and each way it can fail."""
        plan = make_plan(plan_name)
        for kind in kinds:
            life, first, last = self._live(plan, Fault(kind, -1), random.Random(0))
            for index in range(first, last):
                if life.recorder.operations[index] in FAULTS[kind] & (only or FAULTS[kind]):
                    for for_good in [False] if kind in DEATHS else [False, True]:
                        yield Scenario(plan_name, Fault(kind, index, for_good))

    def run(self, scenario):
        """Raises what broke, with a note on how to see it again."""
        chance, effort = random.Random(str(scenario)), EFFORTS[self._effort]
        if scenario.fault is None:
            effort = effort._replace(cuts=None)
        elif effort.cuts:
            effort = effort._replace(images=1, recoveries=0)
        try:
            life, *_ = self._live(make_plan(scenario.plan), scenario.fault, chance)
            self.counts[f"faults: {scenario.fault.kind}" if scenario.fault else "plans"] += 1
            if not self._without or life.recorder.left_out_at:
                self._cut(life, chance, effort, f"images: {scenario.plan.partition(':')[0]}")
        except Exception as error:
            options = f"--replay '{scenario}' --effort {self._effort}"
            options += " --copy-on-write" * self._copying
            error.add_note(f"to see it again: python -m tests.simulator.torture {options}")
            raise

    def rehearse(self, scenario):
        """Run a scenario without a power cut, and return its operations."""
        life, *_ = self._live(make_plan(scenario.plan), scenario.fault, random.Random(0))
        return life.recorder.operations

    def _live(self, plan, fault, chance, image=None, facts=()):
        """The plan's one life, and the span of operations in which faults strike."""
        with self._life(plan, image or {}, facts, recorded=True) as life:
            recorder = life.recorder
            life.do(plan.before)
            if not plan.cuts_before:
                recorder.start = len(recorder.trace)
            first = len(recorder.operations)
            recorder.fault = fault
            if fault and fault.kind == "ENOSPC":
                life._tell("filling")
            if fault and fault.kind in DEATHS:
                life.do_and_die(plan.during)
            else:
                life.do(plan.during)
            recorder.fault, last = None, len(recorder.operations)
            life.do(plan.after)
            if fault:
                life.do(plan.user.check_steps(chance, life.ledger))
            life.do(["close", "switch", "close"])
        return life, first, last

    @contextlib.contextmanager
    def _life(self, plan, image, facts, *, recorded):
        folder = self._base / str(next(self._numbers))
        write_image(folder, image)
        recorder = Recorder(str(folder), self._without, offer_those_in) if recorded else None
        life = Life(plan, folder, facts, recorder)
        try:
            with recorder.installed() if recorder else contextlib.nullcontext():
                yield life
        finally:
            life.release()
            shutil.rmtree(folder)
        if recorder:
            self.sites |= recorder.sites

    def _cut(self, life, chance, effort, counter):
        recorder = life.recorder
        trace = [*recorder.trace, None]
        points = self._points(recorder, chance, effort.cuts)
        drive, facts, seen = Drive(), list(life.earlier), set()
        for index, item in enumerate(trace[: max(points, default=-1) + 1]):
            styles = chance.sample(Luck.STYLES, len(Luck.STYLES)) if index in points else []
            built = 0
            for style in styles:
                image = drive.image(Luck(style, chance))
                if (key := (len(facts), _fingerprint(image))) in seen:
                    continue
                seen.add(key)
                try:
                    self.check(life.plan, image, facts, chance, effort.recoveries)
                except Exception as error:
                    error.add_note(f"power cut at {index} of {len(trace)}, with {style!r} landed")
                    raise
                self.counts[counter] += 1
                if (built := built + 1) == effort.images:
                    break
            if isinstance(item, EVENTS):
                drive.apply(item)
            elif item:
                facts.append(item)

    def _points(self, recorder, chance, cuts):
        """Places in the trace: before each event but the many in `live`, and at the end."""
        trace = recorder.trace
        left_out_at = [at for at in recorder.left_out_at if at >= recorder.start]
        start = max([recorder.start, *recorder.hit_at[:1], *left_out_at[:1]])
        events = [i for i in range(start, len(trace)) if isinstance(trace[i], EVENTS)]
        points = [i for i in events if trace[i].inode not in recorder.live_inodes] + [len(trace)]
        if cuts is None and not self._without:
            return set(points)
        # Right after a call has returned, the most is promised for the least that was synced.
        spans = itertools.pairwise([start - 1, *points])
        returns = [i for last, i in spans if Fact in map(type, trace[last + 1 : i])] or points
        if cuts is None:
            return {*points[: self._reach], *returns[: self._reach]}
        soon = chance.choices(returns[:6], k=cuts // 3)
        return {*soon, *chance.choices(returns, k=cuts // 3), *chance.choices(points, k=cuts // 3)}

    def check(self, plan, image, facts, chance, recoveries):
        again, facts = chance.random() < recoveries, [*facts, Fact("power_cut")]
        with self._life(plan, image, facts, recorded=again) as life:
            life.do(steps := plan.user.check_steps(chance, life.ledger))
        if again:
            self._cut(life, chance, Effort(None, 1, 0), "images: cut again in recovery")
            # The status counts what an unfinished rewrite has removed, while a fault keeps it so.
            first = [step for step in steps if step not in ("verify", "search", "count")][:2]
            self._fail(plan._replace(before=[], during=first, after=[]), image, facts, chance)

    def _fail(self, recovery, image, facts, chance):
        life, _, last = self._live(recovery, None, chance, image, facts)
        operations = list(enumerate(life.recorder.operations[:last]))
        faults = [
            Fault(k, i) for i, name in operations for k in FAULTS if name in FAULTS[k] & CHANGES
        ]
        for fault in chance.sample(faults, min(len(faults), _FAULTS_A_RECOVERY)):
            try:
                life, *_ = self._live(recovery, fault, chance, image, facts)
                self._cut(life, chance, Effort(3, 1, 0), "images: after a fault in recovery")
            except Exception as error:
                error.add_note(f"with {fault} in the recovery by {recovery.during}")
                raise


def _fingerprint(image):
    if isinstance(image, bytes):
        return hash(image)
    return hash(frozenset((name, _fingerprint(content)) for name, content in image.items()))
