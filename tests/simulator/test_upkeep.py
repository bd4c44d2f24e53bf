"""The short run of power cuts in upgrades and repairs. `torture` has every job and fault."""

import pytest

from tests.simulator.ledger import BrokenPromise
from tests.simulator.sites import uncompiled
from tests.simulator.upkeep import simulate

SYNCS = {"sync", "sync_folder"}


@pytest.mark.parametrize("job", ["upgrade:1", "upgrade:2"])
def test_an_upgrade_survives_a_cut_or_a_fault_at_every_operation(job):
    counts = simulate(job, images=2)
    assert all(counts[f"faults: {kind}"] for kind in ("death", "EIO", "ENOSPC"))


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
        ("upgrade:1", "save_settings > replace_file > sync"),
        ("upgrade:1", "FolderStore.open_log > sync_folder"),
        ("shape:3", "_resize > sync"),
        ("shape:3", "Live._map_for_writing > sync_folder"),
        ("repair:tables", "_sync_earlier_steps > sync_folder"),
        ("repair:missing_files", "write_header > sync"),
    ],
)
@uncompiled
def test_a_loss_is_found_without(job, sync):
    with pytest.raises(BrokenPromise):
        simulate(job, ["death"], SYNCS, images=1, without=sync)
