"""DiskQueue with one user: the API, the crate's bytes, and bad input."""

import collections
import errno
import gc
import json
import os
import pathlib
import resource
import shutil
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlog_store.errors import (
    ConfigError,
    CorruptionError,
    LogClosedError,
    MessageTooLargeError,
    StoreError,
)
from kvlog_store.folder.store import FolderStore
from kvlog_store.format.frames import Frame
from kvlog_store.queue import DiskQueue
from kvlog_store.records import StoredOptions
from tests.support.damage import overwrite
from tests.support.stores import append_to

TESTS = pathlib.Path(__file__).resolve().parents[1]
# The crate's own files are not in the repository. They are checked too where they lie beside it.
SAMPLES = [TESTS / "data" / "disk-queue", TESTS.parents[1] / "shared" / "disk-queue"]
samples = pytest.mark.parametrize(
    "sample",
    [file for folder in SAMPLES for file in sorted(folder.glob("*.dq"))],
    ids=lambda file: file.stem,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "queue.dq"


def case_of(sample):
    case = json.loads(sample.with_suffix(".json").read_text())
    operations = [None if step is None else bytes.fromhex(step) for step in case["operations"]]
    return case, operations


def numbered(count, size=100):
    return [(b"%d." % number).ljust(size, b"x") for number in range(count)]


def make_file(path, records):
    with DiskQueue(path) as queue:
        queue.enqueue_many(records)


@samples
def test_reads_a_sample(sample, path):
    case, operations = case_of(sample)
    records = [step for step in operations if step is not None]
    shutil.copyfile(sample, path)
    with DiskQueue(path) as queue:
        assert (queue.num_items, len(queue)) == (case["num_items"], case["unread"])
        assert list(iter(queue.dequeue, None)) == records[len(records) - case["unread"] :]


@samples
@pytest.mark.parametrize("between", ["nothing", "sync", "reopen"])
def test_writes_the_bytes_of_a_sample(sample, between, path):
    queue = DiskQueue(path)
    for index, step in enumerate(case_of(sample)[1]):
        queue.dequeue() if step is None else queue.enqueue(step)
        if between == "sync" and index % 7 == 0:
            queue.sync()
        if between == "reopen" and index % 7 == 0:
            queue.close()
            queue = DiskQueue(path)
    queue.close()
    assert path.read_bytes() == sample.read_bytes()


SIZES = st.sampled_from([0, 1, 6, 2042, 2043, 4084, 4085, 4088, 4089]) | st.integers(0, 1500)


@settings(max_examples=60)
@given(st.lists(st.lists(SIZES, max_size=12) | st.integers(0, 15), max_size=15))
def test_batches_act_as_single_calls_and_as_a_deque(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("queues")
    model = collections.deque()
    with DiskQueue(folder / "single") as single, DiskQueue(folder / "many") as many:
        for step in steps:
            if isinstance(step, list):
                records = [bytes([len(model) + i + 1]) * size for i, size in enumerate(step)]
                model.extend(records)
                many.enqueue_many(iter(records))
                for record in records:
                    single.enqueue(record)
            else:
                expected = [model.popleft() for _ in range(min(step, len(model)))]
                assert many.dequeue_many(step) == expected
                assert [single.dequeue() for _ in expected] == expected
            assert len(single) == len(many) == len(model)
            assert single.peek() == many.peek() == (model[0] if model else None)
    assert (folder / "single").read_bytes() == (folder / "many").read_bytes()


def test_a_page_holds_1023_empty_records(path):
    make_file(path, [b""] * 1024)
    assert path.stat().st_size == 3 * 4096
    with DiskQueue(path) as queue:
        assert queue.dequeue_many(2000) == [b""] * 1024


def test_takes_anything_bytes_like_and_returns_bytes(path):
    with DiskQueue(path) as queue:
        queue.enqueue(bytearray(b"a"))
        queue.enqueue_many([memoryview(b"bxcx")[::2], memoryview(b"defg").cast("H")])
        records = queue.dequeue_many(3)
    assert records == [b"a", b"bc", b"defg"]
    assert {type(record) for record in records} == {bytes}


@pytest.mark.parametrize(
    ("method", "argument", "error", "cause"),
    [
        ("enqueue", "text", TypeError, "not str; encode it"),
        ("enqueue", 5, TypeError, "not int"),
        ("enqueue", bytes(4090), MessageTooLargeError, "4,090 bytes"),
        ("enqueue_many", b"one", TypeError, "not one bytes"),
        ("enqueue_many", [b"fine", "YWJj"], TypeError, "not str"),
        ("enqueue_many", [b"fine", None], TypeError, "not NoneType"),
        ("enqueue_many", [b"fine", bytes(4090)], MessageTooLargeError, "limit of 4,089"),
        ("dequeue_many", -1, ConfigError, "-1 records"),
        ("dequeue_many", 1.5, TypeError, "float"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_argument_changes_nothing(path, method, argument, error, cause):
    with DiskQueue(path) as queue:
        queue.enqueue(b"kept")
        with pytest.raises(error, match=cause):
            getattr(queue, method)(argument)
        assert queue.dequeue_many(9) == [b"kept"]


def test_use_after_close_is_refused(path):
    queue = DiskQueue(path)
    queue.close()
    queue.close()
    for call in (queue.dequeue, queue.peek, queue.sync, lambda: queue.enqueue_many([])):
        with pytest.raises(LogClosedError, match=r"queue\.dq"):
            call()


def test_creates_missing_folders_and_leaves_only_its_file(tmp_path):
    DiskQueue(tmp_path / "a" / "b" / "queue").close()
    assert os.listdir(tmp_path / "a" / "b") == ["queue"]


def test_a_path_that_cannot_be_a_queue(tmp_path):
    with pytest.raises(ConfigError, match="ordinary file"):
        DiskQueue(tmp_path)
    with pytest.raises(ConfigError, match="1 to 4096 characters"):
        DiskQueue("")
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Not a directory"):
        DiskQueue(tmp_path / "file" / "queue")


@pytest.mark.parametrize(
    "content", [b"", b"notes", b"notes\n" * 4000, bytes(8192), b"\xd7" * 8192], ids=len
)
def test_a_file_that_is_no_page_file_is_left_unchanged(path, content):
    path.write_bytes(content)
    with pytest.raises(CorruptionError, match=r"queue\.dq.*not .*(page file|queue)"):
        DiskQueue(path)
    assert path.read_bytes() == content


def test_a_cut_file_is_reported(path):
    make_file(path, numbered(200))
    os.truncate(path, 4 * 4096 + 100)
    with pytest.raises(CorruptionError, match="page 3: the file ends"):
        DiskQueue(path)


def test_records_before_a_damaged_page_are_delivered_and_none_is_skipped(path):
    records = numbered(200)
    make_file(path, records)
    overwrite(path, 3 * 4096, bytes(4096))
    with DiskQueue(path) as queue:
        assert queue.dequeue_many(200) == records[:39]
        for call in (queue.dequeue, queue.peek, lambda: queue.dequeue_many(1)):
            with pytest.raises(CorruptionError, match=r"queue\.dq, page 2"):
                call()


OFFSETS = st.integers(0, 200) | st.builds(
    lambda page, offset: page * 4096 + offset % 4096, st.integers(1, 4), st.integers(-60, 2)
)


@settings(max_examples=400)
@given(st.lists(st.tuples(OFFSETS, st.binary(min_size=1, max_size=8)), max_size=3), st.booleans())
def test_arbitrary_bytes_give_a_value_or_corruption_error(tmp_path_factory, edits, left_open):
    folder = tmp_path_factory.mktemp("damaged")
    with DiskQueue(folder / "sound") as queue:
        queue.enqueue_many(numbered(35, size=400))
        queue.dequeue_many(12)
        while_open = (folder / "sound").read_bytes()
    path = folder / "damaged"
    path.write_bytes(while_open if left_open else (folder / "sound").read_bytes())
    for offset, data in edits:
        overwrite(path, offset, data)
    try:
        with DiskQueue(path) as queue:
            assert len(queue) >= 0
            assert queue.peek() == queue.dequeue()
            queue.enqueue_many(numbered(12, size=400))
            assert queue.dequeue_many(1000)
    except CorruptionError as error:
        assert edits
        assert error.file == os.path.realpath(path)  # noqa: PT017 - either outcome is right


def test_bytes_past_the_last_page_are_ignored_and_removed(path):
    make_file(path, numbered(50))
    overwrite(path, 3 * 4096, b"\xff" * 5000)
    with DiskQueue(path) as queue:
        assert queue.dequeue_many(99) == numbered(50)
    assert path.stat().st_size == 3 * 4096


def test_a_queue_that_was_never_closed_keeps_its_records_and_frees_its_descriptors(path):
    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    DiskQueue(path).enqueue_many(numbered(100))
    assert len(os.listdir("/dev/fd")) <= descriptors
    with DiskQueue(path) as queue:
        assert queue.dequeue_many(200) == numbered(100)
    assert struct.unpack_from("<BQQ", path.read_bytes()) == (0xD7, 3, 100)
    assert not any(path.read_bytes()[37:4096])


def test_no_room_is_an_error_that_passes(path):
    records = numbered(500)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with DiskQueue(path) as queue:
        queue.enqueue_many(records[:100])
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 4096 + 100, limits[1]))
        try:
            with pytest.raises(StoreError) as raised:
                queue.enqueue_many(records[100:])
            assert queue.dequeue_many(999) == records[:100]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert raised.value.__cause__.errno == errno.EFBIG
        queue.enqueue_many(records[100:])
        assert queue.dequeue_many(999) == records[100:]


def test_a_file_of_a_log_is_read_as_fragments_and_never_changed(tmp_path):
    store = FolderStore(str(tmp_path), read_only=False)
    log = store.open_log("log", StoredOptions(), store.timeouts)
    append_to(log, 0, [Frame(1, 0, b"s" * 10), Frame(1, 0, b"L" * 9000)])
    log.close()
    [path] = tmp_path.rglob("*.dq")
    before = path.read_bytes()
    with DiskQueue(path) as queue:
        for call in (lambda: queue.enqueue(b"x"), lambda: queue.enqueue_many([b"x"])):
            with pytest.raises(ConfigError, match="belongs to a log"):
                call()
        fragments = queue.dequeue_many(9)
    assert [fragment[0] for fragment in fragments] == [1, 2, 3, 4]  # whole, first, middle, last
    assert fragments[0].endswith(b"s" * 10)
    assert path.read_bytes() == before
