"""Real FUSE, overlayfs and squashfs mounts."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.hosts.mounts import mounted
from tests.support.processes import run
from tests.support.unsafe import FILL, OVERRIDE, check_refused_but_readable


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def command(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "kvlog", *arguments],
        input="added\n",
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def fuse(folder, tmp_path):
    run(FILL, folder)
    with mounted(tmp_path / "mount", program("bindfs"), folder) as point:
        yield point


def test_fuse_is_read_and_not_written(fuse, tmp_path):
    check_refused_but_readable(fuse, tmp_path / "local", "FUSE")


def test_the_command_line_has_the_same_override(fuse):
    refused = command("append", fuse, "log")
    assert (refused.returncode, OVERRIDE in refused.stderr) == (1, True)
    assert command("status", fuse).returncode == 0
    assert command("append", fuse, "log", **{OVERRIDE: "1"}).returncode == 0
    assert command("read", fuse, "log").stdout == "kept\nadded\n"


def test_a_log_that_is_itself_a_fuse_mount_is_refused(folder, tmp_path):
    run(FILL, folder)
    with mounted(tmp_path / "local" / "log.kvlog", program("bindfs"), folder / "log.kvlog"):
        assert "FUSE" in command("append", tmp_path / "local", "log").stderr
        assert command("append", tmp_path / "local", "other").returncode == 0


@pytest.fixture
def overlay(folder, tmp_path):
    """Its lower layer has a log, as a container's image may."""
    run(FILL, folder)
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    options = f"lowerdir={folder},upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    mount = ["mount", "-t", "overlay", "-o", f"{options},redirect_dir=off", "overlay"]
    with mounted(tmp_path / "merged", *mount) as point:
        yield point


@pytest.mark.parametrize("used", [False, True], ids=["untouched", "written to"])
def test_a_log_of_a_lower_layer_is_deleted(overlay, used):
    code = f"""
        with LogManager(sys.argv[1]) as manager:
            if {used}:
                with manager.open_log("log") as log:
                    log.add(b"more").result()
            watcher = LogManager(sys.argv[1], read_only=True).open_log("log")
            manager.delete_log("log")
            assert manager.log_names() == []
            assert [name for name in os.listdir(sys.argv[1]) if "log.kvlog" in name] == []
            assert list(manager.open_log("log").read()) == []
        try:
            list(watcher.read())
        except LogNotFoundError:
            print("gone")
    """
    assert run(code, overlay).stdout == "gone\n"


def test_the_rest_of_the_upkeep_works_on_a_lower_layer(overlay):
    code = """
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log")
            log.delete_marker("m")
            assert log.marker_names() == []
            assert log.drain(ReadMarker.from_identifier_or_start("m"), id) == 1
            log.configure(ttl=3600)
            log.erase("key")
            assert list(log.read()) == []
        os.truncate(sys.argv[1] + "/log.kvlog/lanes", 0)
        repair(sys.argv[1])
        assert verify(sys.argv[1]).ok
    """
    run(code, overlay)


def test_a_volume_and_a_queue_below_a_squashfs_root_are_written(folder, tmp_path):
    (tmp_path / "root" / "data").mkdir(parents=True)
    (tmp_path / "root" / "queue.dq").touch()
    run("DiskQueue(sys.argv[1]).close()", folder / "queue.dq")
    make = [program("mksquashfs"), tmp_path / "root", tmp_path / "image"]
    subprocess.run(make, check=True, capture_output=True)
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(mounted(tmp_path / "mount", "mount", "-r", tmp_path / "image"))
        stack.enter_context(mounted(root / "data", "mount", "--bind", folder))
        stack.enter_context(mounted(root / "queue.dq", "mount", "--bind", folder / "queue.dq"))
        run(FILL, root / "data")
        run("with DiskQueue(sys.argv[1]) as queue: queue.enqueue(b'a')", root / "queue.dq")
    assert command("read", folder, "log").stdout == "kept\n"
