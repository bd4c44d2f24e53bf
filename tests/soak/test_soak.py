"""A short soak, and that each of its checks can fail."""

import contextlib

import pytest

from tests.soak.checks import CHECKS, faults
from tests.soak.ledger import Ledger, read_ledger
from tests.soak.supervisor import run_round


@pytest.mark.timeout(400)
def test_a_few_seconds_of_everything_at_once(tmp_path, folder):
    needed = ["messages safe on return", "jobs done", "messages scheduled"]
    counts, found = run_round(tmp_path, str(folder), seed=0, seconds=4, needed=needed)
    errors = (tmp_path / "stderr").read_text()[-5000:]
    assert {check: each[:3] for check, each in found.items()} == {}, errors
    assert 0 < counts["messages confirmed"] <= counts["messages delivered"]
    assert [name for name in needed if not counts[name]] == []


def seen(*rows, marker="latecomer", log="kept"):
    return {"kind": "seen", "log": log, "marker": marker, "rows": list(rows)}


def offered(*names, log="kept", atomic=False):
    return {"kind": "offered", "log": log, "names": names, "atomic": atomic}


def confirmed(*names):
    return {"kind": "confirmed", "names": names}


def caught_up(marker="latecomer", log="kept"):
    return [
        {"kind": "catching_up", "id": marker},
        {"kind": "caught_up", "id": marker, "log": log, "marker": marker},
    ]


def keyed(row, key="k", *, log="compacted", deleted=False, count=None, text=None):
    """A message is offered and confirmed."""
    details = {"key": key, "deleted": deleted, "count": count, "idempotency_key": text, "time": 0}
    offer = [offered(row[0], log=log), {"kind": "keyed", "name": row[0], **details}]
    return [*offer, seen(row, log=log), confirmed(row[0])]


def looked_up(*names, how="get", log="compacted", time=0):
    found = {"kind": "looked_up", "id": 1, "log": log, "key": "k", "how": how, "names": names}
    return [{"kind": "beginning", "id": 1}, found | {"time": time}]


def job(offset):
    place = {"lane": 0, "key": "k", "offset": offset}
    return [{"kind": "beginning", "id": offset}, {"kind": "job", "id": offset, "scope": 1, **place}]


def attempt(number, time):
    return {"kind": "attempt", "marker": "m", "name": "a", "attempt": number, "time": time}


def counted(*counts):
    rows = zip((A, B), counts, strict=True)
    return [e for row, n in rows for e in keyed(row, "counter", log="conditional", count=n)]


A, B = ["a", "sender", 0, 0, 0], ["b", "sender", 1, 0, 1]
ADDED = [offered("a"), confirmed("a"), offered("b"), confirmed("b")]
CREATED = {"kind": "marker", "log": "queue", "marker": "new"}
QUEUED = [offered("a", log="queue"), confirmed("a")]
RETURNED, OVER = [offered("a"), {"kind": "returned", "names": ["a"]}], {"kind": "over"}
ERASED = [{"kind": "erasing", "id": 2, "key": "k"}, {"kind": "erased", "id": 2}]
SCHEDULED = [offered("a", log="timed"), {"kind": "scheduled", "names": ["a"], "due": 5}]
PUT_OFF = {"kind": "put_off", "marker": "m", "name": "a", "attempt": 1, "due": 7}
CASES = [
    (None, [*SCHEDULED, attempt(1, 5), PUT_OFF, attempt(1, 6), attempt(2, 7)]),
    ("nothing_is_delivered_before_its_time", [*SCHEDULED, attempt(1, 4.9)]),
    ("nothing_is_delivered_before_its_time", [*SCHEDULED, seen(A, log="timed") | {"time": 4.9}]),
    ("a_retry_waits_for_its_time", [attempt(1, 5), PUT_OFF, attempt(2, 6.9)]),
    ("a_retry_waits_for_its_time", [attempt(1, 5), PUT_OFF, attempt(3, 8)]),
    (None, [*ADDED, seen(A), seen(A, B), *caught_up()]),
    (None, [*QUEUED, CREATED, *caught_up("new", "queue")]),
    ("markers_get_what_is_confirmed", [CREATED, *QUEUED, *caught_up("new", "queue")]),
    ("markers_get_what_is_confirmed", [*ADDED, seen(A), *caught_up()]),
    (None, [*RETURNED, *caught_up(), OVER]),
    (None, [*RETURNED, OVER, seen(A), *caught_up()]),
    ("markers_get_what_add_has_returned", [*RETURNED, OVER, *caught_up()]),
    ("nothing_fails", [{"kind": "failed", "why": "stuck"}]),
    ("only_what_was_added_is_read", [seen(A)]),
    ("an_identity_names_one_message", [*ADDED, seen(A, [*B[:2], *A[2:]])]),
    ("a_message_looks_the_same_to_all", [*ADDED, seen(A, [*A[:2], *B[2:]], marker=None)]),
    ("a_lane_keeps_its_order", [*ADDED, seen(B, A)]),
    ("a_lane_keeps_its_order", [offered("a", "b"), seen(B, A)]),
    ("a_message_looks_the_same_to_all", [*ADDED, seen(A, marker=None), seen([*A[:4], 7])]),
    ("an_offset_names_one_message", [*ADDED, seen(A, [*B[:4], 0], marker=None)]),
    ("offsets_rise", [offered("a"), offered("b"), seen(B, A)]),
    ("a_cursor_repeats_nothing", [*ADDED, seen(A, A, marker="cursor-1")]),
    ("a_transaction_is_whole_or_absent", [offered("a", "b", atomic=True), seen(A)]),
    (None, [*ADDED, seen(B, A, marker="jobs by key"), *job(0), *job(1)]),
    ("jobs_keep_the_order_of_their_key", [*job(1), *job(0)]),
    ("jobs_of_one_key_never_overlap", [job(1)[0], *job(0), job(1)[1]]),
    (None, counted(1, 2)),
    ("a_counter_has_no_gap_and_no_repeat", counted(1, 1)),
    ("a_counter_has_no_gap_and_no_repeat", counted(1, 3)),
    ("what_was_refused_is_not_stored", [*keyed(A), {"kind": "refused", "name": "a"}]),
    ("an_idempotency_key_names_one_message", [*keyed(A, text="x"), *keyed(B, text="x")]),
    ("a_lookup_gives_only_its_key_in_order", [*keyed(A, "other"), *looked_up("a")]),
    (None, [*keyed(A), *keyed(B), *looked_up("b", how="read")]),
    (None, [*keyed(A), *keyed(B, deleted=True), *looked_up()]),
    (None, [*keyed(A), *ERASED, *looked_up()]),
    ("a_lookup_misses_nothing", [*keyed(A), *keyed(B, deleted=True), *looked_up("a")]),
    ("a_lookup_misses_nothing", [*keyed(A, deleted=True), *ERASED, *keyed(B), *looked_up()]),
    (
        "a_lookup_misses_nothing",
        [*keyed(A), *keyed(B), *looked_up("b", how="read", log="conditional")],
    ),
    (None, [*keyed(A), *keyed(B, deleted=True), *looked_up(how="table")]),
    ("a_lookup_misses_nothing", [*keyed(A), *keyed(B, deleted=True), *looked_up("a", how="table")]),
    (None, [*keyed(A, log="expiring"), *looked_up(log="expiring", time=1)]),
    ("a_lookup_misses_nothing", [*keyed(A, log="expiring"), *looked_up(log="expiring", time=0.9)]),
    ("a_message_looks_the_same_to_all", [*keyed(A, text="a"), *keyed(["a", *B[1:]], text="a")]),
    ("what_was_erased_is_never_found", [*keyed(A), *ERASED, *looked_up("a")]),
    ("markers_get_what_is_confirmed", [*keyed(A), *caught_up("group", "compacted")]),
]


@pytest.mark.parametrize(("check", "entries"), CASES)
def test_a_check_finds_its_fault(tmp_path, check, entries):
    with contextlib.closing(Ledger(tmp_path / "ledger")) as ledger:
        for entry in entries:
            ledger.record(**entry)
    found = faults(read_ledger(tmp_path / "ledger"))
    assert check in found if check else found == {}


def test_each_check_has_a_case():
    assert {each.__name__ for each in CHECKS} <= {check for check, _ in CASES}
