"""The simulator can fail: without any one kind of sync, it finds a loss."""

import contextlib
from unittest import mock

import pytest

from kvlog_store.errors import CorruptionError, StoreError
from kvlog_store.fs import disk
from tests.simulator.engine import Scenario, Simulator
from tests.simulator.faults import DEATHS
from tests.simulator.ledger import BrokenPromise, DamageReported
from tests.simulator.plans import journal_plans, plans_with_jobs, plans_with_keys, written_plans

DEATH, FAILURE = DEATHS
FULL = "ENOSPC"

# For each kind of sync, a plan that needs it, and the fault without which it does not.
NEEDED = {
    "msync: queue": ("queue:queue-turn", None),
    "sync: queue": ("queue:queue-turn", None),
    "sync: new queue": ("queue:queue-create", None),
    "sync_folder: queue's folder": ("queue:queue-create", None),
    "sync_folder: queue's name": ("queue:queue-create", None),
    "sync_folder: location": ("api:create", None),
    "sync: log's files": ("api:create", None),
    "sync_folder: log's files": ("api:create", None),
    "sync_folder: opened log": ("store:create", DEATH),
    "sync_folder: deleted log": ("store:forget", None),
    "sync: settings": ("api:configure", None),
    "sync_folder: settings": ("api:configure", None),
    "sync: settings in place": ("store:configure", FULL),
    "sync: commit": ("journal:lanes", None),
    "sync: entries again": ("api:create", None),
    "sync: entries before a save": ("store:lax-small", None),
    "sync: entries at closing": ("store:lax-kept", None),
    "sync: checkpoint": ("journal:quiet", None),
    "sync: start": ("journal:lax-laps", None),
    "sync: emptied journal": ("keys:erase", None),
    "sync: recovered journal": ("store:write-alone", DEATH),
    "sync: surveyed journal": ("journal:inherit", DEATH),
    "sync: large commit": ("api:append", None),
    "sync: new file": ("api:append", None),
    "sync_folder: new file": ("api:append", None),
    "sync_folder: found file": ("store:roll", DEATH),
    "sync: frames before a seal": ("api:lax-roll", None),
    "sync: seal": ("api:roll", None),
    "sync: lane": ("store:lax-mixed", None),
    "sync: lane before a save": ("api:lax-drain", None),
    "sync: recovered lane": ("store:append", FAILURE),
    "sync: frames again": ("store:unsure-roll", FAILURE),
    "sync: surveyed file": ("api:append-alone", DEATH),
    "sync: removal": ("api:trim", None),
    "sync: skip": ("store:skip", None),
    "sync: skipped lane": ("store:skip", DEATH),
    "sync: gap": ("store:lax-skip", None),
    "sync: list of gaps": ("store:skip", None),
    "sync_folder: list of gaps": ("store:skip", None),
    "sync: marker's files": ("store:new-marker", None),
    "sync_folder: marker's files": ("store:new-marker", None),
    "sync_folder: new marker": ("store:new-marker", None),
    "sync_folder: joined marker": ("store:new-marker", DEATH),
    "sync_folder: joined reset": ("api:reset", DEATH),
    "sync: reset": ("store:reset", None),
    "sync_folder: reset": ("api:reset", None),
    "sync: reset in place": ("store:reset", FULL),
    "sync_folder: deleted marker": ("store:forget", None),
    "sync: markers before removal": ("api:trim", DEATH),
    "sync: save": ("api:lax-drain", None),
    "sync: rows": ("jobs:spill", None),
    "sync_folder: new row log": ("jobs:spill", None),
    "sync_folder: erased row logs": ("jobs:erase", None),
    "sync: frames with holes": ("store:holes", None),
    "sync: list of holes": ("store:holes", None),
    "sync_folder: list of holes": ("store:holes", None),
    "sync: whole file": ("keys:compact", None),
    "sync: pending rewrite": ("keys:merge", None),
    "sync_folder: pending rewrite": ("keys:cut", None),
    "sync_folder: rewritten file": ("keys:merge", None),
    "sync: ends after a rewrite": ("keys:merge", None),
    "sync: settled rewrite": ("keys:compact", None),
    "sync: files given up": ("keys:erase-trimmed", FAILURE),
    "sync_folder: erased temporaries": ("keys:erase-trimmed", None),
    "sync_folder: erased remnants": ("keys:erase-original", None),
}

# The loss comes only this many operations after the sync.
FAR = {"sync: start": 40, "sync: skipped lane": 40}

# A repair needs these when a compaction has died amid a merge. Its others are in test_upkeep.py.
NEEDED_IN_REPAIR = ["sync_folder: merge before a repair", "sync: repaired holes"]

# A power cut alone loses nothing without these. They let a file that goes missing later be noticed.
NEEDED_FOR_DAMAGE = ["sync: newest file", "sync: found file"]

STAYING = {
    "sync: erased write page": "for what a power cut has taken; see test_keys.py",
    "sync_folder: settings in place": "for a folder's sync that failed",
    "sync_folder: reset in place": "the same",
    "sync: state at closing": "for disk-queue readers, and to tell damage from an unfinished write",
    "sync: erasures": "for a copy that is made after the power cut, which no plan has",
    "sync_folder: erasures": "the same",
    "sync_folder: found marker": "for a copy after one that has died, before a reader has joined",
    "sync_folder: new log": "opening repeats it; the helper is shared",
    "sync: found queue": "for a closed file that another program wrote or copied",
    "msync: found queue": "the same",
    "sync_folder: settled rewrite": "a lost list is settled again; the helper is shared",
}


def at_each_sync(simulator, plan, kinds):
    found = simulator.faults(plan, kinds, only={"sync", "sync_folder"})
    return [scenario for scenario in found if not scenario.fault.for_good]


def run_all(simulator, scenarios):
    for scenario in scenarios:
        simulator.run(scenario)


@pytest.mark.parametrize(
    "site",
    [pytest.param(s, marks=[pytest.mark.long] * (f == DEATH)) for s, (_, f) in NEEDED.items()],
)
def test_a_loss_is_found_without(site):
    plan, fault = NEEDED[site]
    with Simulator("every", site, reach=FAR.get(site, 8)) as simulator:
        scenarios = at_each_sync(simulator, plan, [fault]) if fault else [Scenario(plan)]
        with pytest.raises((BrokenPromise, CorruptionError, StoreError)) as raised:
            run_all(simulator, scenarios)
    assert raised.value.__notes__[0].startswith("power cut at")


@pytest.mark.parametrize("site", NEEDED_IN_REPAIR)
def test_a_repair_after_a_merge_leaves_damage_without(site):
    with Simulator("every", site, reach=30) as simulator:
        deaths = simulator.faults("keys:merge-repair", [DEATH], only={"sync_folder"})
        with pytest.raises(DamageReported):
            simulator.run(list(deaths)[-2])  # just after the merged file has got its name


class LosingAFile(Simulator):
    """The first lane's newest file is missing from each image, which must be reported."""

    def check(self, plan, image, *arguments):
        with contextlib.suppress(KeyError, ValueError):
            lane = image["app"]["data"]["log.kvlog"]["0-0"]
            del lane[max(name for name in lane if name.endswith(".dq"))]
        with contextlib.suppress(CorruptionError, DamageReported):
            super().check(plan, image, *arguments)


@pytest.mark.parametrize("without", [None, *NEEDED_FOR_DAMAGE])
def test_a_missing_file_goes_unnoticed_only_without(without):
    with LosingAFile("every" if without else "full", without, reach=20) as simulator:
        deaths = simulator.faults("store:roll", [DEATH], only={"sync_folder"})
        scenarios = [Scenario("store:roll"), *deaths]
        with pytest.raises(BrokenPromise) if without else contextlib.nullcontext():
            run_all(simulator, scenarios)


@pytest.mark.parametrize(("platform", "calls"), [("darwin", 1), ("linux", 0)])
def test_msync_is_left_out_only_on_linux(monkeypatch, platform, calls):
    mapping = mock.Mock()
    monkeypatch.setattr(disk, "sys", mock.Mock(platform=platform))
    disk.msync(mapping, "test")
    assert mapping.flush.call_count == calls


@pytest.mark.long
def test_every_kind_of_sync_is_listed():
    with Simulator("quick") as simulator:
        others = [*journal_plans(), *plans_with_keys(), *plans_with_jobs()]
        others.remove("jobs:repair")  # a repair's syncs are in test_upkeep.py
        for plan in [*written_plans(["store"]), *others]:
            simulator.rehearse(Scenario(plan))
        for plan, fault in {*NEEDED.values(), ("store:roll", DEATH)}:
            for scenario in at_each_sync(simulator, plan, [fault] if fault else []):
                simulator.rehearse(scenario)
    sites = {site for site in simulator.sites if not site.endswith("by the plan")}
    assert sites - STAYING.keys() == {*NEEDED, *NEEDED_FOR_DAMAGE}
