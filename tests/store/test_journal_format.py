"""What the journal's decoder takes for an end, and what for damage."""

import hypothesis
import pytest
from hypothesis import strategies as st

from kvlog_store.format.frames import Frame
from kvlog_store.format.journal import Ring, decode, encode_entry, encode_header

RING = Ring(0x01234567, 1000, 0)


def journal(*bodies, ring=RING, start=0, synced=True, epoch=1, over=b""):
    """A header and these entries, written `over` an earlier file."""
    header, mark = encode_header(ring, start, 0), start
    data = bytearray(header + over[len(header) :])
    for position, body in enumerate(bodies):
        frame, at = Frame(1, 7, body), ring.offset(mark)
        entry = encode_entry(ring, mark, mark if synced else start, epoch, 0, position, frame)
        data = data.ljust(at, b"\0")
        data[at : at + len(entry)] = entry
        mark = ring.after(mark, len(entry))
    return bytes(data)


def outcome(data):
    contents = decode(data)
    return [frame.body for frame in contents.frames.get(0, [])], contents.damaged_at


@pytest.mark.parametrize(
    "later", [{"ring": Ring(1, 1000, 0)}, {"start": 1000}], ids=["ring", "lap"]
)
def test_what_an_earlier_ring_or_lap_has_left_is_ignored(later):
    assert outcome(journal(b"x", over=journal(b"a", b"b", b"c"), **later)) == ([b"x"], None)


def test_entries_go_on_from_the_start_after_one_that_hangs_over_the_end():
    assert outcome(journal(b"a", b"b" * 200, b"c", start=900)) == ([b"a", b"b" * 200, b"c"], None)


def test_what_lay_after_a_torn_entry_does_not_follow_the_one_that_replaced_it():
    torn = journal(b"torn", b"stale", synced=False).replace(b"torn", b"TORN")
    assert (outcome(torn), decode(torn).epoch) == (([], None), 1)
    assert outcome(journal(b"next", epoch=2, over=torn)) == ([b"next"], None)


def test_a_bad_entry_is_damage_only_if_a_later_one_says_that_it_was_synced():
    for synced, expected in [
        (False, ([b"first"], None)),
        (True, ([b"first", b"third"], len(journal(b"first")))),
    ]:
        data = journal(b"first", b"second", b"third", synced=synced)
        assert outcome(data.replace(b"second", b"SECOND")) == expected


def test_a_message_that_holds_the_journal_is_no_part_of_it():
    data = journal(b"a", journal(b"a", b"b", b"c") + b"torn")
    assert outcome(data.replace(b"torn", b"TORN")) == ([b"a"], None)


@hypothesis.given(st.lists(st.binary(max_size=20), min_size=2, max_size=5), st.data())
def test_a_changed_byte_loses_nothing_in_silence_but_the_last_entry(bodies, draws):
    data = bytearray(journal(*bodies))
    at = draws.draw(st.integers(0, len(data) - 1))
    data[at] ^= draws.draw(st.integers(1, 255))
    found, damaged_at = outcome(bytes(data))
    if at >= len(journal(*bodies[:-1])):
        assert (found, damaged_at) == (bodies[:-1], None)
    else:
        assert damaged_at <= at
        assert len(found) >= len(bodies) - 1
