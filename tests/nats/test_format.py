"""What version 1 stores, written here by hand. It must open in every later release."""

import base64
import hashlib
import json

import attrs
import pytest
import xxhash

from kvlog import LogManager
from kvlog_store.errors import ConfigError, UnsupportedFormatError
from kvlog_store.format.frames import Frame
from kvlog_store.records import LaneInfo, Member, StoredOptions
from kvlog_store.rows import decode_rows
from tests.nats.verbs import Operator, bodies
from tests.support.stores import append_to
from tests.support.waiting import wait_for

OPTIONS = {
    "partitions": 1,
    "buckets": 1,
    "timeslice": 60.0,
    "durable": False,
    "ttl": 9.5,
    "max_bytes": 4096,
    "when_full": "drop_oldest",
    "delete_when_read": True,
}
# The batch [[2, 7, b"ab"], [1, 5, b"c"]] in two parts, then a gap, then a new start.
AFTER = {"bytes": 4, "newest_us": 7, "disorder_us": 2}
BEFORE = {"position": 1, "bytes_before": 1, "newest_before_us": 3}
SETTLED = {**AFTER, "bytes_before": 4, "newest_before_us": 7, "end": 9, "gaps": [[4, 9]]}
LANE = [
    ({"end": 1, "bytes": 1, "newest_us": 3}, b"\x91\x93\x01\x03\xc4\x01z"),
    ({**BEFORE, "parts": 2, "end": 1, "bytes": 1, "newest_us": 3}, b"\x92\x93\x02\x07\xc4\x02a"),
    ({**BEFORE, **AFTER, "part": 1, "parts": 2, "end": 4}, b"b\x93\x01\x05\xc4\x01c"),
    ({**SETTLED, "position": 4}, b""),
    ({**SETTLED, "position": 9, "start": 1, "start_bytes": 1, "start_seq": 2}, b""),
]
PROGRESS = {"position": 3, "attempts": 2, "last_error": "no", "missed": 1}


def key(name):
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def write_by_hand(location, entry_format=1, lane_format=1, marker_format=1, **entry):
    operator = Operator(location)
    prefix = operator.prefix

    def stream(name, *subjects):
        subjects = [f"{prefix}.{subject}" for subject in subjects]
        operator.api(f"CREATE.{prefix}_{name}", name=f"{prefix}_{name}", subjects=subjects)

    def record(subject, **value):
        operator.request(f"{prefix}.{subject}", json.dumps(value).encode())

    stream("logs", "logs.*")
    stream("1d_0", "1d.lane.0")
    stream("1d_markers", "1d.marker.*", "1d.progress.*.*")
    entry = {"name": "log", "id": "1d", "state": "ready", "options": OPTIONS, **entry}
    record(f"logs.{key('log')}", format=entry_format, **entry)
    for seq, (head, payload) in enumerate(LANE, 1):
        own = {"seq": seq, "token": "t", "checksum": xxhash.xxh3_64_intdigest(payload)}
        text = json.dumps({**head, **own})
        header = f"{lane_format} {xxhash.xxh3_64_hexdigest(text.encode())} {text}"
        operator.request(f"{prefix}.1d.lane.0", payload, {"Kvlog-Head": header})
    start = [{"progress": {**PROGRESS, "position": 1}, "owner": None, "epoch": 0}]
    seats = {"w": {"partitions": [0], "lease_us": 10**9, "renewed_us": None}}
    for name, generation in [("moved", "g"), ("reset", "former")]:
        marker = {"name": name, "generation": "g", "lanes": start, "seats": seats, "deleted": False}
        record(f"1d.marker.{key(name)}", format=marker_format, **marker)
        lane = {"progress": PROGRESS, "owner": "w", "epoch": 4}
        record(
            f"1d.progress.{key(name)}.0", format=1, generation=generation, claim="c", record=lane
        )


def test_version_1_opens(nats_location, open_at):
    write_by_hand(nats_location)
    log = open_at(nats_location)
    assert log.options() == StoredOptions(**OPTIONS)
    assert log.lane_info(0) == LaneInfo(
        start=1, end=9, bytes=3, newest_us=7, disorder_us=2, gaps=((4, 9),)
    )
    assert log.cursor(0, 0).read() == [Frame(2, 7, b"ab", 1), Frame(1, 5, b"c", 3)]
    [moved] = log.markers.load("moved")
    assert (moved.owner, moved.epoch, moved.progress.position, moved.progress.missed) == (
        "w",
        4,
        3,
        1,
    )
    assert list(decode_rows(moved.progress, b"").items()) == [(3, 0, 2, "no")]
    assert log.markers.load("reset")[0].progress.position == 1
    assert log.markers.members("moved") == [Member(id="w", partitions=frozenset({0}))]
    append_to(log, 0, [Frame(1, 8, b"new")])
    assert bodies(log, 4) == [b"new"]


@pytest.mark.parametrize("newer", ["entry_format", "lane_format", "marker_format"])
def test_a_newer_version_is_refused_by_name(nats_location, open_at, newer):
    def use():
        log = open_at(nats_location)
        return bodies(log), log.markers.load("moved")

    write_by_hand(nats_location, **{newer: 4})
    with pytest.raises(ConfigError, match=r"format version 4.*upgrade kvlog"):
        use()


def stored_entry(location):
    operator = Operator(location)
    subject = f"{operator.prefix}.logs.{key('log')}"
    message = operator.api(f"MSG.GET.{operator.prefix}_logs", last_by_subj=subject)["message"]
    return json.loads(base64.b64decode(message["data"]))


@pytest.mark.parametrize(
    ("newer", "named"),
    [
        ({"entry_format": 4, "options": ["of another kind"]}, "format version 4"),
        ({"entry_format": 2, "options": {**OPTIONS, "colour": "red"}}, "the option 'colour'"),
        ({"entry_format": 2, "options": {**OPTIONS, "when_full": "spill"}}, "when_full='spill'"),
        ({"entry_format": 2, "tier": "cold"}, "the setting 'tier'"),
    ],
)
def test_a_newer_log_is_refused_alone_and_left_as_it_is(nats_location, newer, named):
    write_by_hand(nats_location, **newer)
    before = stored_entry(nats_location)
    with LogManager(nats_location) as manager:
        for use in (manager.open_log, manager.upgrade_log, manager.delete_log):
            with pytest.raises(UnsupportedFormatError, match=f"log 'log' has {named}"):
                use("log")
        manager.open_log("other").add(b"a").result()
        assert manager.log_names() == ["log", "other"]
    assert stored_entry(nats_location) == before


def test_an_option_that_a_newer_kvlog_sets_stops_an_open_log(nats_location, open_at):
    log, operator = open_at(nats_location), Operator(nats_location)
    entry = stored_entry(nats_location)
    entry["options"]["colour"] = "red"
    operator.request(f"{operator.prefix}.logs.{key('log')}", json.dumps(entry).encode())
    with pytest.raises(UnsupportedFormatError, match="colour"):
        log.configure(lambda options: attrs.evolve(options, ttl=1.0))
    assert stored_entry(nats_location) == entry
    with pytest.raises(UnsupportedFormatError, match="colour"):
        wait_for(lambda: not append_to(log, 0, [Frame(1, 0, b"a")]))
