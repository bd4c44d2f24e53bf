"""What the journal's decoder takes for an end, and what for damage."""

import hypothesis
from hypothesis import strategies as st

from kvlog_store.format.journal import HEADER_BYTES, decode, encode_entry, encode_header

SALT = 0x0123456789ABCDEF


def journal(*bodies, salt=SALT, synced=True):
    data = encode_header(salt)
    for position, body in enumerate(bodies):
        mark = len(data) if synced else HEADER_BYTES
        data += encode_entry(salt, len(data), mark, [(0, position, [(1, 7, body)])])
    return data


def outcome(data):
    contents = decode(data)
    return [frame.body for frame in contents.frames.get(0, [])], contents.damaged_at


def test_what_an_earlier_round_has_left_is_ignored():
    old, new = journal(b"a", b"b", b"c", salt=1), journal(b"x")
    assert outcome(new + old[len(new) :]) == ([b"x"], None)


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
