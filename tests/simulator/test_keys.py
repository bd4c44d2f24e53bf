"""The short run of plans with keys. `torture` has them all, and fails each of their operations."""

import random

import pytest

from kvlog_store.format.pages import page_offset
from tests.simulator.drive import Drive, Luck
from tests.simulator.engine import EFFORTS, Fact, Scenario, Simulator
from tests.simulator.plans import make_plan


@pytest.mark.parametrize(
    "plan",
    [
        "lax-lookup",
        "expect",
        "repeat",
        pytest.param("cut", marks=pytest.mark.long),
        "zstd",
        "lax-compact",
        "merge",
        "erase-lanes",
    ],
)
def test_a_power_cut_at_every_operation(plan):
    with Simulator("brief") as simulator:
        simulator.run(Scenario(f"keys:{plan}"))
    assert simulator.counts["images: keys"] > 20


@pytest.mark.parametrize(
    ("plan", "kind"),
    [
        ("repeat", "failed sync, then death"),
        ("merge-repair", "failed sync, then death"),
        ("erase-error", "EIO"),
    ],
)
def test_each_sync_of_a_file_fails(plan, kind):
    with Simulator("brief") as simulator:
        for scenario in simulator.faults(f"keys:{plan}", [kind], only={"sync"}):
            if not scenario.fault.for_good:
                simulator.run(scenario)
    assert simulator.counts[f"faults: {kind}"]


class CuttingAgain(Simulator):
    """An image that has a message only in a write page is erased, and has its power cut again."""

    def check(self, plan, image, facts, chance, recoveries):
        lane = image["app"]["data"]["log.kvlog"]["0-0"]
        file, name = lane.get("000000000001.dq", b""), b"<message 1>"
        if name in file[: page_offset(1)] and name not in file[page_offset(1) :]:
            with self._life(plan, image, [*facts, Fact("power_cut")], recorded=True) as life:
                life.do(["erase a"])
                drive = Drive()
                for event in life.recorder.trace:
                    drive.apply(event)
                erased = repr(drive.image(Luck("none", chance)))
                self.counts["remains" if name.decode() in erased else "gone"] += 1

    def _points(self, recorder, chance, cuts):
        return set(range(recorder.start, len(recorder.trace)))


@pytest.mark.parametrize("without", [None, "sync: erased write page"])
def test_an_erase_leaves_a_message_that_an_earlier_power_cut_took_only_without(without):
    with CuttingAgain("every", without) as simulator:
        life, *_ = simulator._live(make_plan("keys:lost"), None, chance := random.Random(0))
        simulator._cut(life, chance, EFFORTS["every"], "images")
    assert simulator.counts["remains" if without else "gone"]
    assert without or not simulator.counts["remains"]
