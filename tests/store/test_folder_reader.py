"""What seeks and readers cost in a folder, and that the index of files never misleads them."""

import random
import tracemalloc
import weakref

import pytest

import kvlog
from kvlog_store.format import fragments
from kvlog_store.format.frames import Body, Frame, encode_frame
from kvlog_store.fs import disk
from kvlog_store.records import StoredOptions
from tests.support.damage import at, flip
from tests.support.formats import opened
from tests.support.stores import append_to_files

SECOND = 10**6
MIB = 1024 * 1024


@pytest.fixture
def log(folder, monkeypatch):
    monkeypatch.setattr(disk, "_flush", lambda fd, folder: None)
    with opened(folder, create=StoredOptions(timeslice=1.0)) as log:
        yield log


@pytest.fixture
def files_opened(monkeypatch):
    paths, real = set(), disk.open_file

    def open_file(path, *arguments):
        if path.endswith(".dq"):
            paths.add(path)
        return real(path, *arguments)

    monkeypatch.setattr(disk, "open_file", open_file)
    return paths


def fill(log, seconds, size=50):
    """A file for each second, with two frames of one message."""
    times = [second * SECOND + n for second in seconds for n in range(2)]
    append_to_files(log, 0, [encode_frame(Body("s", 0, [bytes(size)]), time) for time in times])


def check_seeks(log, chance):
    """Each must agree with a reader that goes through the whole lane."""
    cursor, frames = log.cursor(0, 0), []
    while more := cursor.read():
        frames += more
    end = cursor.position
    for position in chance.sample(range(end + 1), min(end, 12)):
        wanted = [frame.position for frame in frames if frame.end > position][:1]
        assert [frame.position for frame in log.cursor(0, position).read()[:1]] == wanted
    for frame in chance.sample(frames, min(len(frames), 12)):
        assert log.cursor(0, log.seek_time(0, frame.timestamp_us)).peek()[0] == frame.position


def test_a_seek_opens_few_files_at_first_and_then_only_its_own(log, folder, files_opened):
    fill(log, range(256))
    files_opened.clear()
    with opened(folder, read_only=True) as reader:
        assert not files_opened
        assert reader.cursor(0, 201).read()[0].position == 201
        assert len(files_opened) <= 9
        for position in range(0, 512, 2):
            reader.cursor(0, position).read()
        for second in (3, 100, 254):
            files_opened.clear()
            assert reader.cursor(0, 2 * second + 1).read()[0].position == 2 * second + 1
            assert len(files_opened) == 1
            assert reader.seek_time(0, second * SECOND + 1) == 2 * second + 1
            assert len(files_opened) == 2  # the newest too, for the lane's end


def test_seeks_stay_right_beside_appends_retention_and_skips(log, folder):
    chance, second = random.Random(1), 0
    with opened(folder, read_only=True) as reader:
        for _ in range(60):
            end = log.lane_info(0).end
            match chance.randrange(6):
                case 0:
                    log.drop_before(0, chance.choice([end, chance.randint(0, end)]))
                case 1:
                    log.skip_to(0, end + 5)
                case _:
                    fill(log, range(second, second := second + 4))
            check_seeks(reader, chance)


def test_seeks_and_readers_stay_right_beside_a_repair(folder):
    with opened(folder, create=StoredOptions(timeslice=1.0)) as log:
        fill(log, range(12), 5000)
    files, chance = sorted(folder.glob("*/*/*.dq")), random.Random(1)
    with opened(folder, read_only=True) as reader:
        for position in range(24):
            reader.cursor(0, position).read()
        paused = reader.cursor(0, 18)
        paused.read()
        paused.close()
        for path in files[3:7]:  # their stand-ins start at other positions and times
            path.unlink()
        flip(files[9], at(1, 60))
        assert kvlog.repair(folder).lost == 9
        assert paused.read()[0].position == 19
        assert [reader.cursor(0, position).peek()[0] for position in range(6, 15)] == [14] * 9
        check_seeks(reader, chance)


@pytest.mark.parametrize("seconds", [sorted([*range(100, 108)] * 3), range(8)])
def test_seeks_follow_files_that_took_the_place_of_others(log, folder, tmp_path, seconds):
    fill(log, range(100, 108))
    with opened(tmp_path / "other", create=StoredOptions(timeslice=1.0)) as other:
        fill(other, seconds)
        goals = [second * SECOND for second in reversed(seconds)]
        expected = [other.seek_time(0, goal) for goal in goals]
    with opened(folder, read_only=True) as reader:
        for position in range(16):
            reader.cursor(0, position).read()
        for path in (tmp_path / "other").glob("*/*/*.dq"):
            (folder / path.relative_to(tmp_path / "other")).write_bytes(path.read_bytes())
        assert [reader.cursor(0, n).read()[0].position for n in range(16)] == [*range(16)]
        assert [reader.seek_time(0, goal) for goal in goals] == expected


@pytest.fixture
def allocated():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_a_large_frame_is_held_once_and_only_by_the_caller(log, allocated):
    body = random.Random(1).randbytes(16 * MIB)
    append_to_files(log, 0, [Frame(1, 7, body), Frame(1, 8, body)])
    cursor, before = log.cursor(0, 0), allocated()[0]
    tracemalloc.reset_peak()
    assert cursor.peek() == (0, 7)
    assert allocated()[1] - before < MIB
    found = cursor.read()[0].body
    assert found == body
    mapping = weakref.ref(found.obj)  # tracemalloc does not see it
    del found
    assert mapping() is None
    held, peak = allocated()
    assert held - before < MIB
    assert peak - before < len(body) / 4


def test_a_closed_reader_holds_no_pages(log, allocated):
    append_to_files(log, 0, [Frame(1, 0, bytes(1000))] * 2000)
    cursors, before = [log.cursor(0, 0) for _ in range(20)], allocated()[0]
    for cursor in cursors:
        while cursor.position < 500:
            cursor.read()
        cursor.close()
    assert allocated()[0] - before < 4096 * len(cursors)


def test_an_interrupted_read_skips_nothing(log, monkeypatch):
    append_to_files(log, 0, [Frame(1, 0, bytes(100))] * 50)
    cursor, real, calls = log.cursor(0, 0), fragments._hash, iter(range(10**6))

    def interrupted(*arguments):
        if next(calls) == 21:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(fragments, "_hash", interrupted)
    positions = []
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        while frames := cursor.read():
            positions += [frame.position for frame in frames]
    while frames := cursor.read():
        positions += [frame.position for frame in frames]
    assert positions == [*range(50)]
