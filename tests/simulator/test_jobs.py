"""The short run of plans with waiting messages. `torture` has them all, with every fault."""

import random

import pytest

from kvlog_store.folder import leases
from kvlog_store.rows import Rows
from tests.simulator.engine import Fact, Scenario, Simulator
from tests.simulator.faults import FAULTS
from tests.simulator.ledger import BrokenPromise
from tests.simulator.plans import WITH_JOBS
from tests.simulator.test_keys import image_of

SHORT = ["rows", "trim", "erase"]


@pytest.mark.parametrize(
    "plan", [pytest.param(p, marks=[pytest.mark.long] * (p not in SHORT)) for p in WITH_JOBS]
)
def test_a_power_cut_at_every_operation(plan):
    with Simulator("brief") as simulator:
        simulator.run(Scenario(f"jobs:{plan}"))
    assert simulator.counts["images: jobs"] > 20


def test_each_plan_keeps_its_promises_without_a_power_cut():
    with Simulator("brief") as simulator:
        for plan in WITH_JOBS:
            simulator.rehearse(Scenario(f"jobs:{plan}"))


@pytest.mark.parametrize("kind", ["ENOSPC", "EIO"])
def test_each_sync_of_a_save_fails(kind):
    with Simulator("brief") as simulator:
        for scenario in simulator.faults("jobs:spill", [kind], only={"sync", "sync_folder"}):
            simulator.run(scenario)
    assert simulator.counts[f"faults: {kind}"]


@pytest.mark.long
@pytest.mark.parametrize("plan", ["rows", "erase-finished", "copy"])
def test_operations_fail_in_every_way(plan):
    with Simulator("brief") as simulator:
        for kind in FAULTS:
            scenarios = list(simulator.faults(f"jobs:{plan}", [kind]))
            for scenario in random.Random(plan).sample(scenarios, min(len(scenarios), 8)):
                simulator.run(scenario)
    assert all(simulator.counts[f"faults: {kind}"] for kind in FAULTS)


class CuttingAfterACopy(Simulator):
    """The power is cut only once, as the copy returns, and nothing unsynced has landed."""

    def _cut(self, life, chance, *_):
        trace = life.recorder.trace[: life.recorder.trace.index(Fact("moved")) + 1]
        facts = [item for item in trace if type(item) is Fact]
        self.check(life.plan, image_of(trace, "none"), facts, chance, 0)


@pytest.mark.parametrize("plan", ["copy-idle", "copy-again"])
@pytest.mark.parametrize("kind", ["death", "EIO"])
def test_a_second_copy_puts_on_disk_the_marker_that_the_first_left(plan, kind):
    with CuttingAfterACopy("brief") as simulator:
        found = simulator.faults(f"jobs:{plan}", [kind], only={"sync", "sync_folder"})
        for scenario in [each for each in found if not each.fault.for_good][-9:]:
            simulator.run(scenario)


@pytest.mark.parametrize("plan", ["rows", "scheduled"])
def test_a_row_log_goes_through_every_change(monkeypatch, plan):
    changes, save = set(), leases.save

    def watched(lanes, saves):
        for lease, progress, appended in saves:
            old, new = lease.record.progress.row_log, progress.row_log
            if appended and old:
                changes.add("appended" if old.generation == new.generation else "replaced")
            elif bool(old) != bool(new):
                changes.add("begun" if new else "given up")
            if new and progress.recent_rows:
                changes.add("amended inline")
        save(lanes, saves)

    monkeypatch.setattr(leases, "save", watched)
    with Simulator("brief") as simulator:
        simulator.rehearse(Scenario(f"jobs:{plan}"))
    assert changes == {"begun", "appended", "amended inline", "replaced", "given up"}


@pytest.mark.parametrize(
    ("spoiled", "problem"),
    [
        (lambda due_us, attempts, error: (max(0, due_us - 10**9), attempts, error), "came at"),
        (lambda due_us, attempts, error: (due_us, 0, error), "came as attempt"),
        (lambda due_us, attempts, error: (2**63 - 1, 0, None), "jobs wait"),
    ],
    ids=["times", "attempts", "rows"],
)
def test_a_save_is_found_out_that_forgets(monkeypatch, spoiled, problem):
    def encode(rows, offsets=None):
        copy = Rows()
        for offset, *row in rows.items():
            copy.put(offset, *spoiled(*row))
        return real(copy, offsets)

    real = Rows.encode
    monkeypatch.setattr(Rows, "encode", encode)
    with Simulator("brief") as simulator, pytest.raises(BrokenPromise, match=problem):
        simulator.rehearse(Scenario("jobs:spill"))
