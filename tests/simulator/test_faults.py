"""The simulator's short run. `torture` has every plan through both users, and many more."""

import itertools
import random
import shlex

import pytest

from tests.simulator import torture
from tests.simulator.drive import (
    Drive,
    Found,
    Luck,
    Msynced,
    Named,
    Stored,
    Synced,
    SyncFailed,
    Wrote,
)
from tests.simulator.engine import Fact, Scenario, Simulator
from tests.simulator.faults import FAULTS
from tests.simulator.kills import kill_round
from tests.simulator.ledger import BrokenPromise
from tests.simulator.recorder import Recorder


def run(scenarios_of, **options):
    with Simulator("brief", **options) as simulator:
        for scenario in scenarios_of(simulator):
            simulator.run(scenario)
    return simulator.counts


@pytest.mark.parametrize("user", ["api", "store", "queue"])
def test_a_power_cut_at_every_operation(user):
    def scenarios(simulator):
        for seed in itertools.count():
            if simulator.counts[f"images: {user}"] >= 300:
                return
            yield Scenario(f"{user}:{seed}")

    assert run(scenarios)["plans"]


class CuttingARecovery(Simulator):
    """Only that of the first image in which a message is confirmed."""

    def check(self, plan, image, facts, chance, recoveries):
        if self.counts["recoveries"]:
            if Fact("power_cut") in facts:
                super().check(plan, image, facts, chance, 0)
        elif any(fact.name == "confirmed" for fact in facts):
            self.counts["recoveries"] += 1
            super().check(plan, image, facts, chance, 1)


@pytest.mark.parametrize("plan", ["store:write-large", "api:append"])
def test_a_recovery_is_cut_at_every_operation_and_meets_faults(plan):
    with CuttingARecovery("brief") as simulator:
        simulator.run(Scenario(plan))
    assert simulator.counts["images: cut again in recovery"]
    assert simulator.counts["images: after a fault in recovery"]


@pytest.mark.parametrize(
    "plan",
    ["api:write-large", "store:lax-mixed", "queue:queue-turn"],
)
@pytest.mark.long
def test_operations_fail_in_every_way(plan):
    def some_of_each_kind(simulator):
        for kind in FAULTS:
            scenarios = list(simulator.faults(plan, [kind]))
            yield from random.Random(plan).sample(scenarios, min(len(scenarios), 8))

    counts = run(some_of_each_kind)
    assert all(counts[f"faults: {kind}"] for kind in FAULTS)


@pytest.mark.parametrize("plan", ["store:append", "store:configure", "queue:queue-turn"])
def test_the_disk_fills_where_overwriting_takes_space(plan):
    counts = run(lambda simulator: simulator.faults(plan, ["ENOSPC"]), copy_on_write=True)
    assert counts["faults: ENOSPC"]


@pytest.mark.parametrize("seed", [0, 1])
def test_real_sigkills(tmp_path, seed):
    counts = kill_round(tmp_path, seed, kills=12)
    assert counts["SIGKILLs of producers"]
    assert counts["SIGKILLs of readers"]
    assert counts["messages confirmed amid SIGKILLs"]


def test_a_failure_says_how_to_replay_it(monkeypatch):
    def all_but_commits(recorder, fd, why, sync=Recorder._sync):
        if why != "commit":
            sync(recorder, fd, why)

    monkeypatch.setattr(Recorder, "_sync", all_but_commits)
    with pytest.raises(BrokenPromise) as first:
        run(lambda _: [Scenario("journal:lanes")])
    with pytest.raises(BrokenPromise) as again:
        torture.main(shlex.split(first.value.__notes__[-1].partition("torture")[2]))
    assert again.value.__notes__ == first.value.__notes__


def images_after(*events):
    drive, chance = Drive(), random.Random(0)
    start = [Found(1, None), Found(2, b"a" * 1024), Named(1, {"file": 2}), Synced(1)]
    for event in (*start, *events):
        drive.apply(event)
    images = (drive.image(Luck(style, chance)) for style in Luck.STYLES * 40)
    return {image.get("file", b"")[::512] for image in images}


def test_sectors_sizes_and_names_land_each_by_itself():
    write = Wrote(2, 512, b"b" * 1024)
    assert images_after(write) == {b"aa", b"ab", b"aa\0", b"ab\0", b"aab", b"abb"}
    assert images_after(write, Synced(2)) == {b"abb"}
    assert images_after(Named(1, {"file": None}), Synced(2)) == {b"aa", b""}


def test_a_sync_passes_by_mapped_writes_without_msync():
    store = Stored(2, 0, b"b" * 512)
    assert images_after(store, Synced(2)) == images_after(store, Msynced(2)) == {b"aa", b"ba"}
    assert images_after(store, Msynced(2), Synced(2)) == {b"ba"}


def test_a_sync_passes_by_what_a_failed_one_dropped():
    write = Wrote(2, 0, b"b" * 512)
    assert images_after(write, SyncFailed(2), Synced(2)) == {b"aa", b"ba"}
    assert images_after(write, SyncFailed(2), write, Synced(2)) == {b"ba"}
