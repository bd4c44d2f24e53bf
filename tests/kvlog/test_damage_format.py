"""A log that format version 1 stored opens whole, in this release and in every later one."""

import json
import re
import tarfile
from pathlib import Path

import pytest

import kvlog
from kvlog import LogManager
from kvlog_store.clock import to_us
from tests.support.logs import drained

ROOT = Path(__file__).parents[2]
NAME = "Orders/Zürich"


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(ROOT / "tests/data/format-1.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path / "data"


@pytest.fixture
def expected(stored):
    return json.loads(stored.with_name("expected.json").read_text())


def row(message):
    origin = [message.partition, message.bucket, to_us(message.timestamp), message.sender_id]
    key = message.key and message.key.decode()
    return [*origin, message.id, key, dict(message.headers), message.content.decode()]


def test_its_messages_and_options_are_all_there(stored, expected):
    assert kvlog.verify(stored).logs == (kvlog.VerifiedLog(name=NAME, messages=9),)
    with LogManager(stored) as manager:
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


def test_the_reader_on_the_format_page_reads_it(stored, expected):
    page = (ROOT / "docs/format.md").read_text()
    names = {}
    exec(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0], names)
    (folder,) = stored.iterdir()
    contents = [content.decode() for content in names["read_log"](folder)]
    contents.remove("redriven")
    assert contents == [message[-1] for message in expected]
