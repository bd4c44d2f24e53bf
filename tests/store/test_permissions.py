"""What kvlog puts into a log is open to those to whom the log is, and to nobody else."""

import os
import stat
import struct
import textwrap

import pytest

from kvlog import LogManager
from tests.support.processes import run

SERVICE, GROUP = 54321, 54322
LOCKS = 0o622
"""The bits of a file's mode that a lock keeps."""
ACL = "system.posix_acl_access"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="giving files away needs root")

# Prints the permissions of everything new, just after its creation and after each change to them.
WATCHED = """
    import stat
    def watch(name):
        def call(file, *arguments, real=getattr(os, name)):
            new = name != "open" or arguments[0] & os.O_CREAT
            result = real(file, *arguments)
            if new:
                status = os.stat(file)
                print(status.st_gid, stat.S_IMODE(status.st_mode), flush=True)
            return result
        setattr(os, name, call)
    for name in ("open", "mkdir", "fchmod", "fchown"):
        watch(name)
"""

EVERYTHING = """
    def fail(message):
        raise ValueError
    os.umask(int(sys.argv[2]))
    with LogManager(sys.argv[1]) as manager:
        log = manager.open_log("a.log")
        log.erase("0")
        for n in range(3):
            log.add(b"again", "1").result()
        log.compact()
        log.configure(ttl=3600)
        marker = ReadMarker.from_identifier_or_start("New")
        log.register_reader(marker, fail, max_attempts=1).wait_until_caught_up()
        log.reset_marker("old", "start")
    with open(sys.argv[1] + "/a.log.kvlog/lanes", "r+b") as file:
        file.truncate(0)
    assert repair(sys.argv[1], "a.log").logs[0].originals
    log = LogManager(sys.argv[1]).open_log("a.log")
    assert log.get("1")
    log.add(b"in the journal", "2").result()
    os._exit(0)
"""

# It leaves two page files: one that is rewritten, and a new one.
ERASE_AND_ADD = """
    os.umask(0o022)
    log = LogManager(sys.argv[1]).open_log("a.log")
    log.erase("0")
    log.add(b"more", "3").result()
    log.close()
"""


def fill(location):
    code = """
        os.umask(0o022)
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("a.log", compact=True)
            for n in range(3):
                log.add(b"secret", str(n)).result()
            log.drain(ReadMarker.from_identifier_or_start("old"), id)
    """
    run(code, location)


def inside(location):
    logs = list(location.glob("*.kvlog"))
    return logs + [path for log in logs for path in log.rglob("*")]


def set_permissions(location, files, folders, owner=-1, group=-1):
    for path in inside(location):
        os.chown(path, owner, group)
        path.chmod(folders if path.is_dir() else files)


def permissions(location):
    statuses = map(os.stat, inside(location))
    return {(each.st_uid, each.st_gid, stat.S_IMODE(each.st_mode)) for each in statuses}


def instants(done):
    return {tuple(map(int, line.split())) for line in done.stdout.splitlines()}


@pytest.mark.parametrize(
    ("files", "folders", "umask"), [(0o600, 0o700, 0), (0o640, 0o755, 0o022), (0o660, 0o770, 0o077)]
)
def test_everything_new_has_the_logs_modes_whatever_the_umask(folder, files, folders, umask):
    fill(folder)
    (folder / ".kvlog-reserve").touch()  # it is no part of the log, so keep it from being made
    set_permissions(folder, files, folders)
    before = permissions(folder)
    before |= {(owner, group, files & LOCKS) for owner, group, _ in before}
    done = run(WATCHED + EVERYTHING, folder, umask)
    assert permissions(folder) == before
    assert {mode & ~folders for _, mode in instants(done)} == {0}
    names = {path.name for path in inside(folder)}
    assert {"journal", "damaged", "holes", "name"} <= names
    assert any(name.endswith(".dead.kvlog") or "_dead~" in name for name in names)


def test_page_files_keep_a_mode_that_only_they_have(folder):
    fill(folder)
    [page] = folder.rglob("*.dq")
    page.chmod(0o600)
    run(ERASE_AND_ADD, folder)
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*.dq")] == [0o600] * 2


def test_a_merged_page_file_is_as_private_as_any_of_its_parts(folder):
    fill(folder)
    run(ERASE_AND_ADD, folder)
    first, _ = sorted(folder.rglob("*.dq"))
    first.chmod(0o600)
    with LogManager(folder) as manager:
        log = manager.open_log("a.log")
        for key in "13":
            log.add(b"newer", key).result()
        log.compact()
    [merged] = [path for path in folder.rglob("*.dq") if b"secret" in path.read_bytes()]
    assert (merged != first, stat.S_IMODE(merged.stat().st_mode)) == (True, 0o600)


@needs_root
def test_root_keeps_the_owner_and_the_group(folder):
    fill(folder)
    (folder / ".kvlog-reserve").touch()
    set_permissions(folder, 0o640, 0o750, SERVICE, GROUP)
    done = run(WATCHED + EVERYTHING, folder, 0)
    assert permissions(folder) == {(SERVICE, GROUP, mode) for mode in (0o640, 0o600, 0o750)}
    assert {mode & 0o077 for group, mode in instants(done) if group != GROUP} == {0}


@needs_root
@pytest.mark.parametrize(
    ("groups", "expected"), [([GROUP], (GROUP, 0o660)), ([], (SERVICE, 0o600))], ids=["in", "out"]
)
def test_a_groups_rights_go_to_no_other_group(reachable, groups, expected):
    code = f"""
        LogManager("memory://").open_log("log")  # imports what this user may not be able to read
        os.setgroups({groups}), os.setgid({SERVICE}), os.setuid({SERVICE})
    """
    fill(reachable)
    set_permissions(reachable, 0o660, 0o770, SERVICE, GROUP)
    run(textwrap.dedent(code) + textwrap.dedent(ERASE_AND_ADD), reachable)
    pages = [path.stat() for path in reachable.rglob("*.dq")]
    assert [(each.st_gid, stat.S_IMODE(each.st_mode)) for each in pages] == [expected] * 2


def set_acl(path, name):
    """As `setfacl -m u:SERVICE:r` does to a file of mode 0600, which then shows as 0640."""
    entries = [(1, 6, -1), (2, 4, SERVICE), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, name, acl)
    except (AttributeError, OSError):
        pytest.skip("there are no POSIX ACLs here")
    return acl


@pytest.mark.parametrize("on", ["file", "folder"])
def test_an_acl_is_kept_and_none_is_gained(folder, on):
    fill(folder)
    [page] = folder.rglob("*.dq")
    if on == "file":
        expected = set_acl(page, ACL)
    else:
        expected = set_acl(page.parent, "system.posix_acl_default") and False
    run(ERASE_AND_ADD, folder)
    acls = [ACL in os.listxattr(path) and os.getxattr(path, ACL) for path in folder.rglob("*.dq")]
    assert acls == [expected] * 2


def owners_and_modes(folder):
    """Without the locks."""
    statuses = [path.stat() for path in folder.rglob("*") if path.suffix != ".lock"]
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
    locks = {
        (each.st_uid, each.st_mode & 0o777) for each in map(os.stat, reachable.rglob("*.lock"))
    }
    assert locks == {(owner, mode & LOCKS)}
    run(as_service, reachable)


@needs_root
@pytest.mark.parametrize(("owner", "mode"), [(0, 0o777), (SERVICE, 0o1777)])
def test_root_keeps_its_umask_in_its_own_folder_or_everyones(reachable, owner, mode):
    os.chown(reachable, owner, owner)
    os.chmod(reachable, mode)
    run("os.umask(0o077); LogManager(sys.argv[1]).open_log('log').add(b'a').result()", reachable)
    assert owners_and_modes(reachable) == {(0, 0, "drwx------"), (0, 0, "-rw-------")}
    assert {path.stat().st_mode & 0o777 for path in reachable.glob("*/*/*.lock")} == {0o600}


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
