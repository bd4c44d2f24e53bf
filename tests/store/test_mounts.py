"""Unusual file systems, pretended. tests/hosts/test_mounts.py has real ones."""

import errno
import os
from unittest import mock

import pytest

import kvlog
from kvlog import ConfigError, LogManager
from kvlog_store.fs import disk, libc, mounts
from tests.support.processes import run
from tests.support.unsafe import FILL, OVERRIDE, check_refused_but_readable


def test_writing_is_refused_and_reading_is_not(folder, tmp_path):
    pretend = """
        from kvlog_store.fs import libc
        libc.file_system = lambda fd: "nfs" if sys.argv[1] in os.readlink(f"/dev/fd/{fd}") else None
    """
    run(FILL, folder)
    check_refused_but_readable(folder, tmp_path / "local", "NFS", pretend)


@pytest.mark.parametrize(
    "name",
    ["nfs", "smbfs", "afpfs", "webdav", "macfuse", "osxfuse", "fusefs", "AppleVirtIOFS"],
)
def test_only_the_override_lets_a_manager_write(folder, monkeypatch, name):
    monkeypatch.setattr(libc, "file_system", lambda fd: name)
    for value in ("", "0"):
        monkeypatch.setenv(OVERRIDE, value)
        with pytest.raises(ConfigError, match=name):
            LogManager(folder)
    monkeypatch.setenv(OVERRIDE, "1")
    with LogManager(folder) as manager:
        assert manager.open_log("log").add(b"a").result().offset == 0


@pytest.mark.parametrize(
    ("name", "refused"),
    [(name, True) for name in ("9p", "virtiofs", "fuse.sshfs", "nfs4", "cifs", "fakeowner")]
    + [(name, False) for name in ("overlay", "tmpfs", "btrfs", "zfs")],
)
def test_the_mount_table_names_what_statfs_does_not(tmp_path, monkeypatch, name, refused):
    (table := tmp_path / "mountinfo").write_bytes(
        b"30 1 0:412 / /other rw - nfs server:/ rw\n"
        + b"31 1 0:41 / /fuse\\040-\\040\xff rw shared:1 - %s fuse rw\n" % name.encode()
    )
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", str(table))
    monkeypatch.setattr(disk, "identity", lambda path: (os.makedev(0, 41), 1))
    if refused:
        with pytest.raises(ConfigError, match=rf"\({name}\)"):
            LogManager(tmp_path)
    else:
        LogManager(tmp_path).close()


def test_a_log_that_is_a_link_to_such_a_place_is_refused(folder, tmp_path, monkeypatch):
    run(FILL, remote := tmp_path / "remote")
    folder.mkdir()
    (folder / "log.kvlog").symlink_to(remote / "log.kvlog")
    monkeypatch.setattr(
        libc, "file_system", lambda fd: "9p" if "/remote/" in os.readlink(f"/dev/fd/{fd}") else None
    )
    with LogManager(folder) as manager:
        manager.open_log("local").close()
        for write in (manager.open_log, manager.delete_log, lambda _: kvlog.repair(folder)):
            with pytest.raises(ConfigError, match=r"log\.kvlog: it is on 9p"):
                write("log")


@pytest.mark.parametrize(
    ("number", "falls_back"),
    [(name, True) for name in ("ENOTSUP", "ENOTTY", "EINVAL")]
    + [(name, False) for name in ("EIO", "ENOSPC")],
)
def test_macos_uses_fsync_only_where_there_is_no_full_sync(monkeypatch, number, falls_back):
    failing = mock.Mock(side_effect=OSError(getattr(errno, number), number))
    monkeypatch.setattr(disk, "sys", mock.Mock(platform="darwin"))
    monkeypatch.setattr(disk, "fcntl", mock.Mock(fcntl=failing))
    monkeypatch.setattr(os, "fsync", fsync := mock.Mock())
    if falls_back:
        disk.sync(7, "test")
    else:
        with pytest.raises(OSError, match=number):
            disk.sync(7, "test")
    assert fsync.call_args_list == [mock.call(7)] * falls_back


@pytest.mark.parametrize(("number", "flags"), [("EINVAL", 0), ("EROFS", os.ST_RDONLY)])
def test_a_folders_failed_sync_is_an_error_unless_there_is_nothing_to_sync(
    tmp_path, monkeypatch, number, flags
):
    """EROFS is how a disk fails that was remounted after an I/O error."""
    monkeypatch.setattr(os, "fstatvfs", lambda fd: mock.Mock(f_flag=flags))
    failure = OSError(getattr(errno, number), number)
    monkeypatch.setattr(disk, "_flush", mock.Mock(side_effect=failure))
    with pytest.raises(OSError, match=number):
        disk.sync_folder(str(tmp_path), "test")
