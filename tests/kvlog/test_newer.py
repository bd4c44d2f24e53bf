"""What a newer kvlog has stored is refused, is not damage, and leaves the other logs usable."""

import json

import pytest

import kvlog
from kvlog import LogManager, UnsupportedFormatError
from kvlog_store.folder import tables
from kvlog_store.format import metadata
from kvlog_store.format.frames import Body, ExtendedBody, encode_frame
from tests.support.damage import PER_FRAME, Victim, at, flip, overwrite, snapshot
from tests.support.formats import (
    edit_settings,
    frame_with_a_newer_column,
    frame_with_a_newer_flag,
    opened,
)
from tests.support.logs import numbered
from tests.support.processes import run
from tests.support.stores import append_to

NAME = "Newer/Log"
SETTINGS = {
    "format version 7": {"format": 7},
    "the option 'encryption'": {"options": {"encryption": None}},
    "partitioner='fnv1a'": {"options": {"partitioner": "fnv1a"}},
    "when_full='spill'": {"options": {"when_full": "spill"}},
    "unknown field `replicas`": {"replicas": 3},
}
FRAMES = [frame_with_a_newer_flag, frame_with_a_newer_column]


@pytest.fixture(params=SETTINGS)
def newer(request, folder):
    """A log with newer settings and a damaged frame, beside the log "plain"."""
    victim = Victim(folder, NAME)
    flip(victim.file(2), at(1, 200))
    edit_settings(victim.folder, **SETTINGS[request.param])
    victim.reason = request.param
    with LogManager(folder) as manager:
        manager.open_log("plain").add_many(numbered(3))
    before = snapshot(victim.folder)
    yield victim
    assert snapshot(victim.folder) == before


def test_it_is_listed_and_refused_by_name(newer, folder):
    with LogManager(folder) as manager:
        assert manager.log_names() == [NAME, "plain"]
        for use in (
            lambda: manager.open_log(NAME),
            lambda: manager.upgrade_log(NAME),
            lambda: kvlog.verify(folder, NAME),
            lambda: kvlog.repair(folder, NAME),
            lambda: kvlog.copy(folder, "memory://", NAME),
        ):
            with pytest.raises(UnsupportedFormatError, match=f"{newer.reason}.*upgrade kvlog"):
                use()


def test_work_on_a_whole_location_serves_the_other_logs(newer, folder, tmp_path, caplog):
    verified = kvlog.verify(folder)
    assert (verified.damage, verified.ok) == ((), False)
    for report in (verified, kvlog.repair(folder), kvlog.copy(folder, tmp_path / "copy")):
        left, served = report.logs
        assert (left.name, served.name, served.messages) == (NAME, "plain", 3)
        assert newer.reason in left.unsupported
        assert served.unsupported is None
    assert f"log {NAME!r} was not copied" in caplog.text
    assert [log.name for log in kvlog.verify(tmp_path / "copy").logs] == ["plain"]


def test_a_newer_log_that_hides_its_name_is_listed_under_its_folders(folder):
    victim = Victim(folder, NAME)
    (victim.folder / "log.json").write_text(json.dumps({"format": 7}))
    with LogManager(folder) as manager:
        assert manager.log_names() == [victim.folder.stem]


@pytest.mark.parametrize(
    ("change", "hurt"),
    [
        ({"options": {"encryption": "aes"}}, lambda path: flip(path, 30)),
        ({"format": 7}, lambda path: path.write_bytes(path.read_bytes()[:100])),
    ],
)
def test_a_repair_leaves_newer_settings_even_if_they_are_damaged(victim, change, hurt):
    edit_settings(victim.folder, **change)
    hurt(victim.folder / "log.json")
    before = snapshot(victim.folder)
    with pytest.raises(UnsupportedFormatError):
        kvlog.repair(victim.location)
    assert snapshot(victim.folder) == before


def test_configure_keeps_an_option_that_was_added_while_the_log_was_open(folder):
    code = """
        log = LogManager(sys.argv[1]).open_log("log")
        os.replace(sys.argv[2], sys.argv[1] + "/log.kvlog/log.json")
        try:
            log.configure(ttl=5)
        except UnsupportedFormatError as error:
            print(error)
    """
    with LogManager(folder) as manager:
        manager.open_log("log")
    path, later = folder / "log.kvlog/log.json", folder / "later.json"
    ours = path.read_bytes()
    edit_settings(path.parent, {"encryption": "aes"})
    theirs = path.rename(later).read_bytes()
    path.write_bytes(ours)
    assert "the option 'encryption'" in run(code, folder, later).stdout
    assert path.read_bytes() == theirs


@pytest.mark.parametrize("make", FRAMES)
def test_a_newer_frame_stops_a_reader_but_is_not_damage_and_is_copied(location, make, tmp_path):
    with LogManager(location) as manager:
        manager.open_log("plain")
        log = manager.open_log("log")
        log.add(b"first").result()
        with opened(location) as store:
            append_to(store, 0, [make()])
        with pytest.raises(UnsupportedFormatError, match="position 1"):
            list(log.read())
    kvlog.copy(location, tmp_path / "copy")
    for place in (location, tmp_path / "copy"):
        found, plain = kvlog.verify(place).logs
        assert (found.messages, found.damage, found.ok, plain.ok) == (1, (), False, True)
        assert "position 1" in found.unsupported


@pytest.mark.parametrize("make", FRAMES)
def test_a_repair_keeps_a_newer_frame_in_a_damaged_file(victim, make):
    with opened(victim.location) as log:
        [position] = append_to(log, 0, [make()])
    flip(victim.file(3), at(1, 200))
    (report,) = kvlog.repair(victim.location).logs
    assert (report.lost, report.messages) == (PER_FRAME, len(victim.messages) - PER_FRAME)
    assert f"position {position}" in report.unsupported
    with opened(victim.location) as log:
        assert [bytes(frame.body) for frame in log.cursor(0, position).read()] == [make().body]


def _newer_page_file(victim, monkeypatch):
    page = victim.file(2).read_bytes()
    header, state = metadata.decode_header(page, ""), metadata.decode_state(page, "")
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "PAGE_FILE_VERSION", 2)
        overwrite(victim.file(2), 0, metadata.encode_metadata_page(header, state))


def _newer_marker(victim, _):
    row = tables.encode_row({"progress": {"position": 2, "retries": [3]}, "owner": None})
    overwrite(victim.folder / "markers/m/positions", 0, row)


@pytest.mark.parametrize("change", [_newer_page_file, _newer_marker])
def test_a_repair_leaves_a_log_with_a_newer_file(victim, change, monkeypatch):
    flip(victim.file(1), at(1, 200))
    change(victim, monkeypatch)
    before = snapshot(victim.folder)
    for use in (kvlog.verify, kvlog.repair):
        with pytest.raises(UnsupportedFormatError):
            use(victim.location)
    assert snapshot(victim.folder) == before


def test_verify_counts_messages_and_not_the_holes_between_them(location):
    sparse = ExtendedBody("s", 0, [b"a", b"b"], offsets=[0, 9])
    with LogManager(location) as manager, opened(location, manager.open_log("log").name) as log:
        append_to(log, 0, [encode_frame(sparse, 0), encode_frame(Body("s", 2, [b"c"]), 0)], 0)
        assert log.lane_info(0).end == 11
    assert kvlog.verify(location).logs == (kvlog.VerifiedLog(name="log", messages=3),)
