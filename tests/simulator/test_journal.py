"""The short run of the journal's plans, in which two users' writes and syncs interleave."""

import contextlib

import pytest

from kvlog_store.build import COMPILED
from kvlog_store.folder.journal import read, sync
from kvlog_store.folder.live import HEAD, SYNCED
from kvlog_store.format import journal
from tests.simulator.drive import EVENTS, SECTOR, Drive, Luck
from tests.simulator.engine import Fact, Scenario, Simulator
from tests.simulator.faults import DEATHS
from tests.simulator.ledger import BrokenPromise

SYNCS = {"sync", "sync_folder"}
uncompiled = pytest.mark.skipif(COMPILED, reason="compiled code takes no patches")


def run(plan, kinds, only, **options):
    with Simulator("brief", **options) as simulator:
        simulator.run(Scenario(plan))
        for scenario in simulator.faults(plan, kinds, only):
            if not scenario.fault.for_good:
                simulator.run(scenario)
    return simulator.counts


SHORT = ["quiet", "past", "close", "shared-half"]
LONG = ["lax-laps", "shared-look"]


@pytest.mark.parametrize(
    "name", [*SHORT, *(pytest.param(name, marks=pytest.mark.long) for name in LONG)]
)
def test_a_power_cut_at_every_operation_and_after_each_failed_sync(name):
    assert run(f"journal:{name}", ["ENOSPC", *DEATHS], SYNCS)["faults: death"]


def test_a_death_between_any_two_stores_into_live():
    assert run("store:write-large", ["death"], {"pwrite"}, copy_on_write=True)["faults: death"] > 20


@pytest.mark.long
def test_the_sync_of_a_close_fails_beside_a_large_commit():
    with Simulator("brief") as simulator:
        for scenario in simulator.faults("journal:shared-lane", ["ENOSPC"], {"sync"}):
            if not scenario.fault.for_good:
                simulator.run(scenario)
    assert simulator.counts["faults: ENOSPC"]


def test_a_seed_repeats_an_interleaving():
    def operations():
        with Simulator("brief") as simulator:
            return simulator.rehearse(Scenario("journal:shared"))

    assert operations() == operations()


class Refilling(Simulator):
    """Of three unconfirmed entries, the first has lost a sector. Once all have been found missing,
    one of its size takes its place and the writer dies."""

    def _cut(self, life, chance, *_):
        drive, facts = Drive(), []
        for item in life.recorder.trace:
            drive.apply(item) if isinstance(item, EVENTS) else facts.append(item)
            if [fact.name for fact in facts].count("written") == 3:
                break
        image = drive.image(Luck("all", chance))
        log = image["app"]["data"]["log.kvlog"]
        log["journal"] = log["journal"][:SECTOR] + bytes(SECTOR) + log["journal"][2 * SECTOR :]
        with self._life(life.plan, image, [*facts, Fact("power_cut")], recorded=True) as later:
            later.do_and_die(["look", "send 0 1000"])
            assert all(entry.dropped for entry in later.ledger.entries[2:5])
            later.do(["verify", "look"])


@pytest.mark.parametrize("has_epochs", [True, pytest.param(False, marks=uncompiled)])
def test_entries_that_landed_out_of_order_come_back_only_without_epochs(monkeypatch, has_epochs):
    if not has_epochs:
        encode = journal.encode_entry
        monkeypatch.setattr(journal, "encode_entry", lambda *a: encode(*a[:3], 1000, *a[4:]))
    with (
        Refilling("full") as simulator,
        contextlib.nullcontext() if has_epochs else pytest.raises(BrokenPromise, match=r"5, 3, 4"),
    ):
        simulator.run(Scenario("journal:disorder"))


def breaks_a_promise(*plans):
    with Simulator("brief") as simulator, pytest.raises(BrokenPromise) as raised:
        list(map(simulator.run, map(Scenario, plans)))
    assert raised.value.__notes__[0].startswith("power cut at")


@uncompiled
def test_a_loss_is_found_if_a_sync_confirms_entries_that_came_during_it(monkeypatch):
    real = sync.Syncer._sync

    def confirm_too_much(syncer, *arguments):
        real(syncer, *arguments)
        syncer._live.store(SYNCED, syncer._live.word(HEAD))

    monkeypatch.setattr(sync.Syncer, "_sync", confirm_too_much)
    breaks_a_promise("journal:shared", *(f"journal:{seed}" for seed in range(20)))


@uncompiled
def test_a_loss_is_found_if_readers_do_not_wait_for_the_sync(monkeypatch):
    monkeypatch.setattr(read.JournalReader, "_confirmed", lambda reader: reader.live.word(HEAD))
    breaks_a_promise("store:unconfirmed")
