"""A stored sample of each format opens whole, in this release and in every later one."""

import json
import re
from pathlib import Path

import pytest

import kvlog
from kvlog import LogManager
from kvlog_store.clock import to_us
from kvlog_store.folder.settings import read_settings
from kvlog_store.format.frames import Body, ExtendedBody, decode_body
from kvlog_store.records import LogIdentity, StoredOptions
from kvlog_store.scan import frames_between
from tests.support.formats import opened, unpack
from tests.support.logs import drained

ROOT = Path(__file__).parents[2]
NAME = "Orders/Zürich"
OPTIONS = StoredOptions(partitions=4, partitioner="murmur2")
IDENTITY = LogIdentity(format=2, id="5f0c1e7a9b3d4c2e8a6f1d0b7c9e3a42", upgraded=True)
RAW = [("via", b"a"), ("via", b"\xff"), ("empty", None)]
BODIES = [
    Body("s", 0, [b"plain"], b"a", headers=[{"trace": "é"}]),
    ExtendedBody("s", 1, [b"raw", b"none"], b"a", raw_headers=[RAW, None]),
    ExtendedBody("s", 3, [b"1970", b"now"], b"a", event_times=[1, None]),
    ExtendedBody("s", 5, [b"sparse", b"x" * 9000], b"a", offsets=[1, 4]),
    ExtendedBody(
        "s", 7, [b"once", b""], b"a", tombstones=[False, True], idempotency_keys=["i", None]
    ),
]
"""What the sample of format 2 holds."""


@pytest.fixture
def stored(tmp_path):
    return unpack("format-1", tmp_path)


@pytest.fixture
def stored_2(tmp_path):
    return unpack("format-2", tmp_path)


@pytest.fixture
def expected(stored):
    return json.loads(stored.with_name("expected.json").read_text())


def row(message):
    origin = [message.partition, message.bucket, to_us(message.timestamp), message.sender_id]
    key = message.key and message.key.decode()
    return [*origin, message.id, key, dict(message.headers), message.content.decode()]


@pytest.mark.parametrize("read_only", [False, True])
def test_its_messages_and_options_are_all_there(stored, expected, read_only):
    assert kvlog.verify(stored).logs == (kvlog.VerifiedLog(name=NAME, messages=9),)
    with LogManager(stored, read_only=read_only) as manager:
        assert manager.log_names() == [NAME]
        shape = {"partitions": 2, "buckets": 2, "timeslice": 60}
        log = manager.open_log(NAME, max_bytes=10**7, when_full="drop_oldest", **shape)
        assert sorted(map(row, log.read()), key=lambda found: found[:2]) == expected


def test_its_markers_resume_and_it_takes_more(stored):
    with LogManager(stored) as manager:
        log = manager.open_log(NAME)
        assert log.marker_names() == ["Billing", "audit"]
        billing = log.status().markers["Billing"]
        assert (billing.lag, billing.missed, billing.attempts) == (6, 5, 2)
        assert billing.last_error == "KeyError: 7"
        unread = [b"", b"unread", b"0123456789" * 1300, b"late", b"later", b"redriven"]
        assert drained(log, "Billing") == unread
        log.add(b"more").result()
        assert drained(log, "Billing") == [b"more"]
    assert kvlog.verify(stored).ok


def on_the_format_page(language):
    page = (ROOT / "docs/internals/format.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)[0]


def read_as_the_format_page_does(location):
    names = {}
    exec(on_the_format_page("python"), names)
    (folder,) = location.iterdir()
    return list(names["read_log"](folder))


def test_the_reader_on_the_format_page_reads_it(stored, expected):
    contents = [content.decode() for _, content in read_as_the_format_page_does(stored)]
    contents.remove("redriven")
    assert contents == [message[-1] for message in expected]


def test_the_settings_on_the_format_page_are_valid(tmp_path):
    (tmp_path / "log.json").write_text(on_the_format_page("json"))
    assert read_settings(str(tmp_path)).options == OPTIONS


OFFSETS_2 = [0, 1, 2, 3, 4, 6, 9, 10, 11]


def test_the_sample_of_format_2_has_its_id_options_and_columns(stored_2):
    [verified] = kvlog.verify(stored_2).logs
    assert (verified.ok, verified.messages) == (True, 9)
    with opened(stored_2, NAME, read_only=True) as log:
        assert (log.identity, log.options()) == (IDENTITY, OPTIONS)
        assert list(map(decode_body, frames_between(log, 0, 0, 12))) == BODIES
    contents = [content for body in BODIES for content in body.contents]
    assert read_as_the_format_page_does(stored_2) == list(zip(OFFSETS_2, contents, strict=True))


def test_the_sample_of_format_2_reads_and_resumes_through_the_api(stored_2):
    with LogManager(stored_2) as manager:
        log = manager.open_log(NAME, partitioner="murmur2")
        messages = list(log.read())
        assert [message.offset for message in messages] == OFFSETS_2
        assert (messages[0].headers, messages[1].raw_headers) == ({"trace": "é"}, RAW)
        assert [to_us(m.event_time) for m in messages[3:5]] == [1, to_us(messages[4].timestamp)]
        assert [message.offset for message in messages if message.deleted] == [11]
        assert drained(log, "Billing") == [b"x" * 9000, b"once", b""]
        assert log.add(b"more", key="a").result().offset == 12


@pytest.mark.parametrize("partitioner", ["xxh3", "murmur2", "crc32"])
def test_keys_go_where_the_format_page_says(partitioner):
    page = (ROOT / "docs/internals/format.md").read_text().replace("(empty)", "``")
    rows = re.findall(r"^\| `(.*?)` " + r"\| `0x\w+`, (\d) " * 3, page, re.M)
    column = ["xxh3", "murmur2", "crc32"].index(partitioner)
    assert len(rows) == 3
    with LogManager("memory://") as manager:
        log = manager.open_log("log", partitions=4, partitioner=partitioner)
        for key, *partitions in rows:
            assert log.add(b"", key=key).result().partition == int(partitions[column])
