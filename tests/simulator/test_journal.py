"""The short run of the journal's plans, in which two users' writes and syncs interleave."""

from unittest import mock

import pytest

from kvlog_store.folder.journal import Journal
from kvlog_store.folder.reader import LaneReader
from kvlog_store.folder.tail import Tail
from tests.simulator.engine import Scenario, Simulator
from tests.simulator.faults import DEATHS
from tests.simulator.ledger import BrokenPromise
from tests.simulator.sites import uncompiled

SYNCS = {"sync", "sync_folder"}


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
