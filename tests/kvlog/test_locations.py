"""Folders that are someone else's."""

import os
import pathlib
import stat
import tempfile

import pytest

from tests.support.processes import run

SERVICE = 54321

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="giving files away needs root")


@pytest.fixture
def reachable():
    """A folder that other users can get into, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o755)
        yield pathlib.Path(path)


def owners_and_modes(folder):
    statuses = [path.stat() for path in folder.rglob("*")]
    return {(status.st_uid, status.st_gid, stat.filemode(status.st_mode)) for status in statuses}


@needs_root
@pytest.mark.parametrize(
    ("owner", "mode", "modes"),
    [(SERVICE, 0o750, ["drwxr-x---", "-rw-r-----"]), (0, 0o2770, ["drwxrws---", "-rw-rw----"])],
    ids=["a user's", "a group's"],
)
def test_what_root_creates_takes_the_folders_owner_and_mode(reachable, owner, mode, modes):
    as_root = """
        os.umask(0o077)
        marker = ReadMarker.from_identifier_or_start("Workers")
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log", partitions=2)
            log.add_many([b"a", b"b"]).result()
            log.drain(marker, id)
            log.reset_marker("Workers", "start")
            log.configure(ttl=3600)
        os.truncate(sys.argv[1] + "/log.kvlog/lanes", 0)
        assert repair(sys.argv[1]).logs[0].originals
        DiskQueue(sys.argv[1] + "/queues/jobs.dq").close()
    """
    as_service = f"""
        with LogManager("memory://") as manager:  # imports what this user may not be able to read
            manager.open_log("log").drain(ReadMarker.from_identifier_or_start("m"), id)
        os.setgroups([]), os.setgid({SERVICE}), os.setuid({SERVICE})
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log")
            log.add(b"c").result()
            assert log.drain(ReadMarker.from_identifier_or_start("Workers"), id) == 3
        with DiskQueue(sys.argv[1] + "/queues/jobs.dq") as queue:
            queue.enqueue(b"job")
    """
    os.chown(reachable, owner, SERVICE)
    os.chmod(reachable, mode)
    run(as_root, reachable)
    assert owners_and_modes(reachable) == {(owner, SERVICE, mode) for mode in modes}
    run(as_service, reachable)


@needs_root
@pytest.mark.parametrize(("owner", "mode"), [(0, 0o777), (SERVICE, 0o1777)])
def test_root_keeps_its_umask_in_its_own_folder_or_everyones(reachable, owner, mode):
    os.chown(reachable, owner, owner)
    os.chmod(reachable, mode)
    run("os.umask(0o077); LogManager(sys.argv[1]).open_log('log').add(b'a').result()", reachable)
    assert owners_and_modes(reachable) == {(0, 0, "drwx------"), (0, 0, "-rw-------")}


@needs_root
def test_root_gives_away_no_file_that_a_link_points_to(tmp_path, folder):
    folder.mkdir()
    os.chown(folder, SERVICE, SERVICE)
    run("LogManager(sys.argv[1]).open_log('log')", folder)
    (target := tmp_path / "target").write_text("root's own")
    (folder / "log.kvlog" / "live").unlink()
    (folder / "log.kvlog" / "live").symlink_to(target)
    assert "StoreError" in run("LogManager(sys.argv[1]).open_log('log')", folder, status=1).stderr
    assert (target.stat().st_uid, target.read_text()) == (0, "root's own")
