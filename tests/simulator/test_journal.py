"""The short run of the journal's plans, in which two users' writes and syncs interleave."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest

from kvlog_store.folder.journal import Journal
from kvlog_store.folder.reader import LaneReader
from kvlog_store.folder.tail import Tail
from kvlog_store.format.pages import EMPTY_PAGE, page_offset
from tests.simulator.drive import EVENTS, Drive, Luck
from tests.simulator.engine import EFFORTS, Fact, Scenario, Simulator
from tests.simulator.faults import DEATHS
from tests.simulator.ledger import BrokenPromise
from tests.simulator.plans import make_plan
from tests.simulator.sites import uncompiled

SYNCS = {"sync", "sync_folder"}
FIRST_FILE = "000000000001.dq"


@pytest.mark.parametrize("name", ["past", "close", "inherit", "shared-round", "shared-close"])
def test_a_power_cut_at_every_operation_and_after_each_failed_sync(name):
    plan = f"journal:{name}"
    with Simulator("brief") as simulator:
        for scenario in [Scenario(plan), *simulator.faults(plan, ["ENOSPC", *DEATHS], SYNCS)]:
            simulator.run(scenario)
    assert simulator.counts["faults: death"]


class CuttingAReplay(Simulator):
    """Cuts the power again in the recovery of the first image that has frames to replay."""

    def check(self, plan, image, facts, chance, recoveries):
        with mock.patch.object(Tail, "_replay", autospec=True, side_effect=Tail._replay) as replay:
            super().check(plan, image, facts, chance, 0)
        if replay.call_count == 2 and not self.counts["replays"]:
            self.counts["replays"] += 1
            super().check(plan, image, facts, chance, 1)


@uncompiled
def test_a_power_cut_at_every_operation_of_a_replay():
    with CuttingAReplay("brief") as simulator:
        simulator.run(Scenario("journal:lanes"))
    assert simulator.counts["images: cut again in recovery"] > 50


class CuttingAfterABreak(Simulator):
    """A lane has lost its first page, and kept a later frame that the journal lacks. A read-only
    user finds that frame missing, and then the power is cut at every operation of the replay."""

    def _cut(self, life, chance, *_):
        drive, facts = Drive(), []
        for item in life.recorder.trace:
            drive.apply(item) if isinstance(item, EVENTS) else facts.append(item)
            image = drive.image(Luck("all", chance))
            lane = image.get("app", {}).get("data", {}).get("log.kvlog", {}).get("0-0", {})
            if b"<draft 1>" in (file := lane.get(FIRST_FILE, b"")):
                break
        lane[FIRST_FILE] = file[: page_offset(1)] + EMPTY_PAGE + file[page_offset(2) :]
        with self._life(life.plan, image, [*facts, Fact("power_cut")], recorded=True) as recovery:
            recovery.do(["inspect", "look"])
        assert recovery.ledger.entries[1].dropped
        super()._cut(recovery, chance, EFFORTS["every"], "images")


@uncompiled
@pytest.mark.parametrize("without", [None, "Tail._cut > sync"])
def test_a_replay_that_is_cut_short_brings_a_frame_back_only_without(without):
    with CuttingAfterABreak("every", without) as simulator:
        life, *_ = simulator._live(make_plan("journal:break"), None, chance := random.Random(0))
        with pytest.raises(BrokenPromise, match="came back") if without else nullcontext():
            simulator._cut(life, chance)


def test_a_seed_repeats_an_interleaving():
    def operations():
        with Simulator("brief") as simulator:
            return simulator.rehearse(Scenario("journal:shared"))

    assert operations() == operations()


def breaks_a_promise(*plans):
    with Simulator("brief") as simulator, pytest.raises(BrokenPromise) as raised:
        list(map(simulator.run, map(Scenario, plans)))
    assert raised.value.__notes__[0].startswith("power cut at")


@uncompiled
def test_a_loss_is_found_if_a_sync_confirms_entries_that_came_during_it(monkeypatch):
    sync = Journal._sync

    def confirm_too_much(journal, *arguments):
        sync(journal, *arguments)
        live = journal._live
        live.hints[live.journaled_at : live.entered_at] = live.words[live.entered_at :]

    monkeypatch.setattr(Journal, "_sync", confirm_too_much)
    breaks_a_promise(*(f"journal:{seed}" for seed in range(20)))


@uncompiled
def test_a_loss_is_found_if_readers_do_not_wait_for_the_sync(monkeypatch):
    monkeypatch.setattr(LaneReader, "end_of", lambda _, file: file.watermark.position)
    breaks_a_promise("journal:shared-read")
