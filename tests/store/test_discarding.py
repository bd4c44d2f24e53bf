"""Deleting a log or a marker whose folder cannot be renamed, as in overlayfs's lower layer."""

import errno
import os
import random
import shutil

import pytest

import kvlog
from kvlog import LogManager
from kvlog_store.fs import disk
from tests.simulator.drive import Drive, Luck
from tests.simulator.recorder import Recorder, no_syncs, write_image
from tests.support.logs import contents, drained

DELETIONS = {
    "log": lambda manager: manager.delete_log("log"),
    "marker": lambda manager: manager.open_log("log").delete_marker("m"),
}


def fill(folder):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"old").result()
        assert drained(log) == [b"old"]


def without_folder_renames(patch):
    rename = disk.rename

    def refuse(old, new):
        if os.path.isdir(old):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(old, new)

    patch.setattr(disk, "rename", refuse)


def is_there(folder, what):
    """It is whole, or else it is gone and can be made anew."""
    with LogManager(folder, read_only=True) as manager:
        names = manager.log_names()
        assert not names or kvlog.verify(folder).ok
        there = bool(manager.open_log("log").marker_names() if what == "marker" else names)
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"new").result()
        old = [b"old"] * (there or what == "marker")
        assert contents(log.read()) == [*old, b"new"]
        assert drained(log) == ([b"new"] if there else [*old, b"new"])
    assert there or not list(folder.rglob(".kvlog-*discard*"))
    return there


@pytest.mark.parametrize("what", DELETIONS)
def test_a_power_cut_leaves_it_whole_or_gone(folder, tmp_path, what):
    fill(folder)
    recorder = Recorder(str(folder))
    with recorder.installed(), pytest.MonkeyPatch.context() as patch, LogManager(folder) as manager:
        without_folder_renames(patch)
        DELETIONS[what](manager)
    assert not list(folder.rglob(".kvlog-*discard*"))
    drive, images, chance = Drive(), {}, random.Random(1)
    for index, event in enumerate(recorder.trace):
        drive.apply(event)
        for style in Luck.STYLES if index >= recorder.start else ():
            image = drive.image(Luck(style, chance))
            images[repr(image)] = image, index == len(recorder.trace) - 1
    outcomes = set()
    with no_syncs():
        for number, (image, returned) in enumerate(images.values()):
            write_image(cut := tmp_path / str(number), image)
            outcomes.add((is_there(cut, what), returned))
    assert outcomes == {(True, False), (False, False), (False, True)}


def test_a_log_that_is_restored_after_an_unfinished_deletion_is_kept(folder, tmp_path, monkeypatch):
    fill(folder)
    shutil.copytree(folder / "log.kvlog", tmp_path / "backup")
    with monkeypatch.context() as patch, LogManager(folder) as manager:
        without_folder_renames(patch)
        patch.setattr(disk, "rmdir", lambda path: os.rmdir(path + "-missing"))
        with pytest.raises(kvlog.StoreError):
            manager.delete_log("log")
    shutil.rmtree(folder / "log.kvlog")
    shutil.copytree(tmp_path / "backup", folder / "log.kvlog")
    with LogManager(folder) as manager:
        manager.open_log("other")
    assert is_there(folder, "log")
