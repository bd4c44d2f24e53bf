"""The simulator can fail: without any one kind of sync, it finds a loss."""

import contextlib
from unittest import mock

import pytest

from kvlog_store.errors import CorruptionError, StoreError
from kvlog_store.fs import disk
from tests.simulator.engine import Scenario, Simulator
from tests.simulator.faults import DEATHS
from tests.simulator.ledger import BrokenPromise, DamageReported
from tests.simulator.plans import journal_plans, plans_with_keys, written_plans
from tests.simulator.sites import uncompiled

pytestmark = uncompiled
DEATH, FAILURE = DEATHS
FULL = "ENOSPC"

# For each kind of sync, a plan that needs it, and the fault without which it does not.
NEEDED = {
    "DurableFile._checkpoint > sync": ("queue:queue-turn", None),
    "DurableFile > msync": ("queue:queue-turn", None),
    "Tail > msync": ("api:roll", None),
    "DurableFile.sync > sync_folder": ("queue:queue-create", None),
    "create_if_missing > make_folders > sync_folder": ("queue:queue-create", None),
    "create_if_missing > write_file > sync": ("queue:queue-create", None),
    "FolderStore.open_log > make_folders > sync_folder": ("api:create", None),
    "FolderStore.open_log > sync_folder": ("api:create", DEATH),
    "FolderStore._create > sync_folder": ("api:create", None),
    "FolderStore._create > write_file > sync": ("api:create", None),
    "FolderStore.delete_log > discard_folder > sync_folder": ("store:forget", None),
    "save_settings > replace_file > sync": ("api:configure", None),
    "save_settings > replace_file > sync_folder": ("api:configure", None),
    "save_settings > overwrite_file > sync": ("store:configure", FULL),
    "create_file > replace_file > sync": ("api:create", None),
    "create_file > replace_file > sync_folder": ("api:create", None),
    "Tail.append > sync": ("api:append", None),
    "Journal._sync > sync": ("journal:lanes", None),
    "Journal._start_round > sync": ("journal:round", None),
    "Journal._start_round > sync_folder": ("journal:lanes", None),
    "Journal.remove > sync_folder": ("keys:erase", None),
    "LaneWriter.sync_in_lock.<locals>.sync > _sync_tail > sync": ("journal:round", None),
    "LaneWriter._append > _sync_tail > sync": ("journal:lanes", FULL),
    "Tail.seal > sync": ("api:lax-roll", None),
    "Tail.seal > sync 2": ("api:roll", None),
    "Tail._settle > sync": ("store:lax-drain", FAILURE),
    "Tail._sync_again > sync": ("store:unsure-roll", FAILURE),
    "LaneWriter._open_tail > sync_folder": ("store:roll", DEATH),
    "LaneWriter._sync_in_turn > sync": ("api:lax-drain", None),
    "LaneWriter._drop_before > save_ends > sync": ("api:trim", None),
    "LaneWriter._skip_to > save_ends > sync": ("store:skip", None),
    "LaneWriter._skip_to > save_gaps > sync": ("store:skip", None),
    "LaneWriter._skip_to > save_gaps > sync_folder": ("store:skip", None),
    "LaneWriter.sync_ends > save_ends > sync": ("store:skip", DEATH),
    "LaneReader._survey > sync": ("api:append-alone", DEATH),
    "FolderMarkers.create > write_file > sync": ("store:new-marker", None),
    "FolderMarkers.create > sync_folder": ("store:new-marker", None),
    "FolderMarkers.create > building > sync_folder": ("store:new-marker", None),
    "FolderMarkers.join > sync_folder": ("api:new-marker", DEATH),
    "FolderMarkers.join > sync_folder 2": ("api:reset", DEATH),
    "FolderMarkers.reset > replace_file > sync": ("store:reset", None),
    "FolderMarkers.reset > replace_file > sync_folder": ("api:reset", None),
    "FolderMarkers.reset > overwrite_file > sync": ("store:reset", FULL),
    "FolderMarkers.delete > discard_folder > sync_folder": ("store:forget", None),
    "FolderMarkers._sync_row > sync": ("api:trim", DEATH),
    "Lease.save > write > sync": ("api:lax-drain", None),
    "LaneWriter._list_holes > save_holes > sync": ("store:holes", None),
    "LaneWriter._list_holes > save_holes > sync_folder": ("store:holes", None),
    "write_sealed > sync": ("keys:compact", None),
    "LaneRewriter._replace.<locals>.replace > save_holes > sync": ("keys:merge", None),
    "LaneRewriter._replace.<locals>.replace > save_holes > sync_folder": ("keys:merge", None),
    "settle > sync_folder": ("keys:merge", None),
    "settle > save_ends > sync": ("keys:merge", None),
    "settle > save_holes > sync": ("keys:compact", None),
    "remove_given_up > save_ends > sync": ("keys:erase-trimmed", FAILURE),
    "remove_temporaries > sync_folder": ("keys:erase-trimmed", None),
    "_remove_under > sync_folder": ("keys:erase-original", None),
}

# The loss comes only this many operations after the sync.
FAR = {"Journal._start_round > sync": 40, "LaneWriter.sync_ends > save_ends > sync": 40}

# A repair needs these when a compaction has died amid a merge. Its others are in test_upkeep.py.
NEEDED_IN_REPAIR = [
    "_LogRepair._repair_lane > sync_folder",
    "_LogRepair._list_holes > save_holes > sync",
]

# A power cut alone loses nothing without these. They let a file that goes missing later be noticed.
NEEDED_FOR_DAMAGE = [
    "LaneWriter._roll > save_ends > sync",
    "LaneWriter._open_tail > save_ends > sync",
]

STAYING = {
    "Live._map_for_writing > sync_folder": "for a log that has grown; see test_upkeep.py",
    "save_settings > overwrite_file > sync_folder": "for a folder's sync that failed",
    "FolderMarkers.reset > overwrite_file > sync_folder": "the same",
    "LaneWriter > msync": "for the write page, which only disk-queue readers use",
    "FolderStore._create > building > sync_folder": "open_log repeats it; the helper is shared",
    "DurableFile.sync > sync": "for a closed file that another program wrote or copied",
    "settle > save_holes > sync_folder": "a lost list is settled again; the helper is shared",
}


def at_each_sync(simulator, plan, kinds):
    return list(simulator.faults(plan, kinds, only={"sync", "sync_folder"}))


def run_all(simulator, scenarios):
    for scenario in scenarios:
        simulator.run(scenario)


@pytest.mark.parametrize("site", NEEDED)
def test_a_loss_is_found_without(site):
    plan, fault = NEEDED[site]
    with Simulator("every", site, reach=FAR.get(site, 8)) as simulator:
        scenarios = at_each_sync(simulator, plan, [fault])[::-1] if fault else [Scenario(plan)]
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


class DroppingMappedWrites(Simulator):
    """A system that ignores `msync`. Files then look damaged, but never merely shorter."""

    def check(self, *arguments):
        try:
            super().check(*arguments)
        except (CorruptionError, DamageReported) as error:
            self.counts["unsealed"] += "not sealed" in str(error)


@pytest.mark.parametrize("plan", ["api:roll", "store:roll", "api:trim"])
def test_dropped_mapped_writes_never_make_a_silent_loss(plan):
    with DroppingMappedWrites("full", "Tail > msync") as simulator:
        simulator.run(Scenario(plan))
    assert simulator.counts["unsealed"]


@pytest.mark.parametrize(("platform", "calls"), [("darwin", 1), ("linux", 0)])
def test_msync_is_left_out_only_on_linux(monkeypatch, platform, calls):
    mapping = mock.Mock()
    monkeypatch.setattr(disk, "sys", mock.Mock(platform=platform))
    disk.msync(mapping)
    assert mapping.flush.call_count == calls


def test_every_kind_of_sync_is_listed():
    with Simulator("quick") as simulator:
        for plan in written_plans(["store"]):
            for scenario in [Scenario(plan), *at_each_sync(simulator, plan, [*DEATHS, FULL])]:
                simulator.rehearse(scenario)
        for scenario in at_each_sync(simulator, "keys:erase-trimmed", [FAILURE]):
            simulator.rehearse(scenario)
        for plan in [*journal_plans(), *plans_with_keys()]:
            simulator.rehearse(Scenario(plan))
    sites = {site for site in simulator.sites if not site.startswith("KeyUser.")}
    assert sites - STAYING.keys() == {*NEEDED, *NEEDED_FOR_DAMAGE}
