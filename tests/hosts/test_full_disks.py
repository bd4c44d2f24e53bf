"""Real file systems with no space or no inodes left. Most steps are a program started afresh."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess

import pytest

from kvlog import LogManager, StoreError
from kvlog_store.format.journal import HEADER_BYTES
from tests.hosts.mounts import mounted
from tests.support.formats import identity_of, unpack
from tests.support.logs import contents, drained
from tests.support.processes import run, running

# The smallest image that each takes, in MiB, and how it is made.
IMAGES = {
    "ext4": (16, ["mkfs.ext4", "-q", "-m0", "-N512", "-b4096"]),
    "xfs": (300, ["mkfs.xfs", "-q", "-i", "maxpct=1"]),
    "btrfs": (120, ["mkfs.btrfs", "-q"]),
}
SHORTAGES = [
    *itertools.product(["ext4", "xfs", "btrfs", "tmpfs"], ["space"]),
    *itertools.product(["ext4", "xfs", "tmpfs"], ["inodes"]),  # btrfs has no fixed number
]

OPEN = """
        manager = LogManager(sys.argv[1])
        log = manager.open_log("log", send_delay=0)
        marker = ReadMarker.from_identifier_or_start
"""


class Disk:
    def __init__(self, root, kind, shortage):
        self.root, self.kind, self.shortage = root, kind, shortage
        self.location = root / "data"
        self._names = itertools.count()

    def prepare(self, **options):
        """A log with 60 messages of 50 kB in several files, and two markers at its start."""
        code = f"""
        with LogManager(sys.argv[1]) as manager:
            log = manager.open_log("log", partitions=2, max_bytes=8_000_000, **{options})
            for name in ("m", "other"):
                log.drain(ReadMarker.from_identifier_or_start(name), id)
            for n in range(60):
                log.add(os.urandom(50_000), str(n)).result()
        """
        run(code, self.location)

    def run(self, code):
        """Fill the disk, as other programs would again and again, and run `code`."""
        self.fill()
        return run(OPEN + code, self.location)

    def fill(self):
        if self.shortage == "inodes":
            with no_space():
                while True:
                    (self.root / f"{next(self._names)}").touch()
            return
        with open(self.root / "ballast", "ab", buffering=0) as ballast:
            for size in (2**20, 2**16, 2**12, 2**12):
                with no_space():
                    while True:
                        ballast.write(b"x" * size)
                os.fsync(ballast.fileno())

    def sync(self):
        subprocess.run(["sync", "-f", self.root], check=True)

    def files(self):
        return len(list(self.location.rglob("*.dq")))

    def lose_reserve(self):
        """As if the disk had filled up at once, while no program had the log open."""
        if self.kind == "btrfs":
            pytest.skip("on btrfs the reserve is always kept")
        for piece in (self.location / ".kvlog-reserve").iterdir():
            os.truncate(piece, 0)
        shutil.rmtree(self.location / ".kvlog-reserve")
        self.fill()


@contextlib.contextmanager
def no_space():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


@pytest.fixture(params=SHORTAGES, ids="-".join)
def disk(request, tmp_path):
    kind, shortage = request.param
    root, image = tmp_path / "disk", tmp_path / "image"
    source = ["-t", "tmpfs", "-o", "size=16m,nr_inodes=512", "tmpfs"]
    if kind in IMAGES:
        megabytes, mkfs = IMAGES[kind]
        if shutil.which(mkfs[0]) is None:
            pytest.skip(f"{mkfs[0]} is not installed")
        image.touch()
        os.truncate(image, megabytes * 2**20)
        subprocess.run([*mkfs, image], check=True, capture_output=True)
        source = ["-o", "loop", image]
    with mounted(root, "mount", *source):
        (root / "ballast").touch()
        yield Disk(root, kind, shortage)
    image.unlink(missing_ok=True)


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path / "disk", "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs") as root:
        yield root


@pytest.mark.parametrize("durable", [True, False])
def test_a_full_disk_is_an_error_that_passes(small_disk, durable):
    ballast = small_disk / "ballast"
    with LogManager(small_disk) as manager:
        log = manager.open_log("log", send_delay=0, durable=durable)
        sent = [log.add(b"first").result().content]
        assert drained(log) == sent
        with contextlib.suppress(OSError):
            ballast.write_bytes(bytes(2**21))

        def fill():
            while True:
                sent.append(log.add(bytes(1000)).result().content)

        with pytest.raises(StoreError, match="No space"):
            fill()
        with pytest.raises(StoreError, match="No space"):
            manager.open_log("another")
    with LogManager(small_disk) as manager:
        log = manager.open_log("log")
        assert drained(log) == sent[1:]
        ballast.unlink()
        log.add(bytes(100_000)).result()
        assert contents(log.read()) == [*sent, bytes(100_000)]
        assert manager.log_names() == ["log"]


@pytest.mark.parametrize("durable", [True, False])
def test_a_producer_gets_an_error_and_loses_nothing(disk, durable):
    producer = """
        log.add(b"first").result()
        print("ready", flush=True)
        input()
        confirmed, errors = 1, 0
        while errors < 20:
            os.system("sync -f " + sys.argv[1])  # so that the next store into a mapping faults
            try:
                log.add(bytes(50_000), "key").result()
                confirmed += 1
            except StoreError as error:
                assert "No space" in str(error)
                errors += 1
        print(confirmed, flush=True)
        input()
        log.add(b"last").result()
        manager.close()
        assert verify(sys.argv[1]).ok
        with LogManager(sys.argv[1]) as manager:
            assert 0 <= len(list(manager.open_log("log").read())) - (60 + confirmed + 1) <= errors
    """
    disk.prepare(durable=durable)
    with running(OPEN + producer, disk.location) as process:
        process.stdout.readline()
        disk.fill()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline().strip().isdigit(), process.wait()
        for path in disk.root.iterdir():
            if path.is_file():
                os.truncate(path, 0)
                path.unlink()
        disk.sync()
        process.communicate("\n", timeout=60)
        assert process.returncode == 0


@pytest.mark.parametrize("reserve", [True, False], ids=["reserve", "no reserve"])
def test_restarted_readers_drain_and_that_frees_space(disk, reserve):
    disk.prepare(delete_when_read=True)
    if not reserve:
        disk.lose_reserve()
    disk.run("""
        got = []
        subscription = log.register_reader(marker("m"), got.append)
        subscription.wait_until_caught_up(60)
        assert len(got) == 60
        try:
            LogManager(sys.argv[1]).open_log("log").delete_marker("m")
        except IncompatibleMarkerError:
            pass
        else:
            raise AssertionError("the marker was not in use")
        manager.close()
    """)
    disk.run("""
        assert [log.drain(marker(name), id) for name in ("m", "other")] == [0, 60]
        log.trim()
        manager.close()
    """)
    assert disk.files() == 0
    run(OPEN + '        log.add(b"room").result()', disk.location)


@pytest.mark.parametrize("reserve", [True, False], ids=["reserve", "no reserve"])
def test_every_way_of_freeing_space_works(disk, reserve):
    disk.prepare()
    if not reserve:
        disk.lose_reserve()
    for ttl in (86_400, 3_600.5, None):
        disk.run(f"        log.configure(ttl={ttl}, delete_when_read=True); manager.close()")
        disk.run(f"        assert log.status().options.ttl == {ttl}")
    disk.run("""
        log.reset_marker("m", "end")
        assert log.status().markers["m"].lag == 0
        manager.close()
    """)
    assert disk.files() > 4
    disk.run("""
        log.delete_marker("other")
        log.trim()
        assert log.status().messages == 0
        manager.close()
        assert verify(sys.argv[1]).ok
    """)
    assert disk.files() == 0
    disk.run("""
        manager.delete_log("log")
        assert manager.log_names() == []
    """)


@pytest.mark.parametrize("reserve", [True, False], ids=["reserve", "no reserve"])
@pytest.mark.parametrize("filed", [0, 60], ids=["no page files", "page files"])
def test_messages_that_wait_in_the_journal_bar_no_way_out(disk, reserve, filed):
    """The disk is full before the checkpoint, so the journal has more than the reserve holds."""
    producer = f"""
        log = LogManager(sys.argv[1]).open_log("log", partitions=2, delete_when_read=True)
        log.drain(ReadMarker.from_identifier_or_start("m"), id)
        for n in range({filed}):
            log.add(os.urandom(100_000), str(n)).result()

        def refuse(path, *_):
            raise OSError(28, "No space left on device")

        sys.modules["kvlog_store.folder.tail"].append = refuse
        sys.modules["kvlog_store.folder.tail"].create = refuse
        for n in range(36):
            log.add(os.urandom(50_000), str(n)).result()
        os._exit(0)
    """
    run(producer, disk.location)
    if not reserve:
        disk.lose_reserve()
    disk.run(f"""
        assert len(list(log.read())) == {filed} + 36
        manager.close()
    """)
    disk.run(f"""
        assert log.drain(marker("m"), id) == {filed} + 36
        log.trim()
        assert log.status().messages == 0
        manager.close()
        assert verify(sys.argv[1]).ok
    """)
    assert disk.files() == 0
    assert (disk.location / "log.kvlog" / "journal").stat().st_size == HEADER_BYTES


@pytest.mark.parametrize("release", [1, 2])
def test_an_older_log_is_upgraded_from_the_reserve(disk, release):
    unpack(f"release-{release}", disk.root)
    disk.prepare()
    disk.run("""
        assert manager.open_log("orders").drain(marker("stuck"), id) > 0
        manager.close()
    """)
    assert identity_of(disk.location, "orders").format == 3


def test_a_dead_letter_lets_its_reader_go_on(disk):
    disk.prepare()
    disk.run("""
        got = []

        def reader(message):
            if message.key in (b"7", b"31"):
                raise ValueError
            got.append(message)

        log.register_reader(marker("m"), reader, max_attempts=2).wait_until_caught_up(60)
        letters = manager.open_log("log.m.dead", create=False).read()
        assert (len(got), sorted(letter.key for letter in letters)) == (58, [b"31", b"7"])
        manager.close()
    """)


def test_a_reader_drains_beside_a_producer_that_keeps_trying(disk):
    producer = """
        import logging
        logging.disable()
        told = False
        while True:
            try:
                log.add(bytes(20_000), "key").result()
            except KvlogError:
                if not told:
                    told = True
                    print("full", flush=True)
    """
    disk.prepare()
    disk.fill()
    with running(OPEN + producer, disk.location) as process:
        process.stdout.readline()
        code = """
        for _ in range(25):
            log.reset_marker("m", "start")
            assert log.drain(marker("m"), id) >= 60
        """
        run(OPEN + code, disk.location)
        assert process.poll() is None


def test_a_producer_does_not_take_what_the_reserve_has_freed(disk):
    if disk.shortage == "inodes":
        pytest.skip("appending to a file needs no inode")
    disk.prepare()
    disk.run("""
        def fits():
            try:
                return log.add(bytes(20_000), "key").result()
            except StoreError:
                return False

        while fits():
            pass
        for piece in range(8):
            os.truncate(f"{sys.argv[1]}/.kvlog-reserve/{piece}", 0)
        assert not fits()
        os._exit(0)
    """)


def test_a_queue_raises_and_loses_nothing(disk):
    code = """
        queue, count = DiskQueue(sys.argv[1]), 0
        print("ready", flush=True)
        input()
        try:
            for count in range(20_000):
                queue.enqueue(b"%4000d" % count)
                queue.sync()
        except StoreError as error:
            assert "No space" in str(error)
            print("full", flush=True)
        input()
        records = [int(record) for record in queue.dequeue_many(99_999)]
        assert records in (list(range(count)), list(range(count + 1)))
    """
    if disk.shortage == "inodes":
        pytest.skip("an open queue needs no inode")
    with running(code, disk.root / "queue.dq") as process:
        process.stdout.readline()
        disk.fill()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "full\n", process.wait()
        os.truncate(disk.root / "ballast", 0)
        disk.sync()
        process.communicate("\n", timeout=60)
        assert process.returncode == 0


def test_a_copy_that_shares_blocks_kills_no_producer(disk):
    if (disk.kind, disk.shortage) not in [("xfs", "space"), ("btrfs", "space")]:
        pytest.skip("only XFS and btrfs share blocks")
    disk.prepare()
    copy = ["cp", "-a", "--reflink=always", disk.location / "log.kvlog", disk.root / "copy"]
    subprocess.run(copy, check=True)
    producer = """
        print("open", flush=True)
        input()
        try:
            for _ in range(20):
                log.add(bytes(50_000)).result()
        except StoreError as error:
            print(error, flush=True)
        os._exit(0)
    """
    with running(OPEN + producer, disk.location) as process:
        process.stdout.readline()
        disk.fill()
        assert "No space" in process.communicate("\n", timeout=60)[0], process.returncode
