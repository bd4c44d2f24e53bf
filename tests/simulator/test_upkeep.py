"""The short run of power cuts in upgrades and repairs. `torture` has every job and fault."""

import pytest

from tests.simulator.ledger import BrokenPromise
from tests.simulator.upkeep import has_older_release, simulate

SYNCS = {"sync", "sync_folder"}


@pytest.mark.parametrize("job", ["upgrade:1", "upgrade:2"])
def test_an_upgrade_survives_a_cut_at_every_operation_and_a_fault_in_each_sync(job):
    counts = simulate(job, only=SYNCS, images=2)
    assert all(counts[f"faults: {kind}"] for kind in ("death", "EIO", "ENOSPC"))


@pytest.mark.skipif(not has_older_release(), reason="the checkout lacks that commit")
def test_the_older_release_opens_a_log_whose_upgrade_was_cut_short():
    assert simulate("rollback:2", kinds=(), images=2)["images: rollback"] > 10


@pytest.mark.parametrize(
    "sync", ["sync: upgraded lane", "sync: upgraded journal", "sync_folder: upgraded journal"]
)
@pytest.mark.long
def test_an_upgrade_loses_a_journal_without(sync):
    with pytest.raises(BrokenPromise):
        simulate("upgrade:2", kinds=(), images=5, without=sync)


def test_the_naming_of_a_shape_survives_a_cut_or_a_fault():
    counts = simulate("shape:3", ["death", "EIO"], SYNCS, images=2)
    assert all(counts[f"faults: {kind}"] for kind in ("death", "EIO"))


def test_a_repair_survives_a_cut_at_every_operation():
    assert simulate("repair:everything", kinds=(), images=2)["images: repair"] > 20


def test_a_second_repair_puts_on_disk_what_the_first_left():
    assert simulate("repair:missing_files", ["death", "EIO"], SYNCS, images=1)["faults: death"]


@pytest.mark.parametrize(
    ("job", "sync"),
    [
        ("upgrade:1", "sync: settings"),
        ("upgrade:1", "sync_folder: opened log"),
        ("shape:3", "sync: grown table"),
        ("repair:tables", "sync_folder: earlier repair"),
        ("repair:missing_files", "sync: repaired header"),
    ],
)
def test_a_loss_is_found_without(job, sync):
    with pytest.raises(BrokenPromise):
        simulate(job, ["death"], SYNCS, images=1, without=sync)
