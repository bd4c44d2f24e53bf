"""The short run of plans with keys. `torture` has them all, and fails each of their operations."""

from unittest.mock import ANY

import pytest

from tests.simulator.engine import Fact, Scenario, Simulator
from tests.simulator.key_user import KeyUser


@pytest.mark.parametrize(
    "plan",
    [
        "lax-lookup",
        "expect",
        "repeat",
        "receipt",
        "cut",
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
    """Each image has its power cut once more, when its check has ended."""

    def check(self, plan, image, facts, chance, recoveries):
        super().check(plan, image, facts, chance, recoveries=Fact("erased", ANY) not in facts)

    def _points(self, recorder, chance, cuts):
        if Fact("erased", ANY) in recorder.trace:
            return {len(recorder.trace)}
        return super()._points(recorder, chance, cuts)


def test_an_erase_leaves_nothing_of_a_message_that_an_earlier_power_cut_took(monkeypatch):
    monkeypatch.setattr(KeyUser, "check_steps", staticmethod(lambda *_: ["search", "erase a"]))
    with CuttingAgain("full") as simulator:
        simulator.run(Scenario("keys:lost"))
    assert simulator.counts["images: cut again in recovery"]
