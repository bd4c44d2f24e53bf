"""The short run of plans with keys. `torture` has them all, and fails each of their operations."""

import random

import pytest

from kvlog_store.format.pages import page_offset
from tests.simulator.drive import Drive, Luck
from tests.simulator.engine import Fact, Scenario, Simulator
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


def image_of(events, style):
    drive = Drive()
    for event in events:
        drive.apply(event)
    return drive.image(Luck(style, random.Random(0)))


class ErasingALostMessage(Simulator):
    """The second message has landed only in the write page. After its erase, nothing more lands."""

    def _cut(self, life, *_):
        trace = life.recorder.trace
        shown = [at for at, item in enumerate(trace) if type(item) is Fact and item.name == "shown"]
        trace = trace[: shown[1]]
        image, safe = image_of(trace, "all"), image_of(trace, "none")
        lane, old = (each["app"]["data"]["log.kvlog"]["0-0"] for each in (image, safe))
        [name] = lane
        lane[name] = lane[name][: page_offset(1)] + old[name][page_offset(1) :]
        facts = [item for item in trace if type(item) is Fact]
        with self._life(life.plan, image, [*facts, Fact("power_cut")], recorded=True) as later:
            later.do(["erase a"])
            self.remains = "<message 1>" in repr(image_of(later.recorder.trace, "none"))


@pytest.mark.parametrize("without", [None, "sync: erased write page"])
def test_an_erase_leaves_a_message_that_an_earlier_power_cut_took_only_without(without):
    with ErasingALostMessage("brief", without) as simulator:
        simulator._cut(simulator._live(make_plan("keys:lost"), None, random.Random(0))[0])
    assert simulator.remains == bool(without)
