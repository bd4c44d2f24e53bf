"""Arbitrary bytes give a value or `CorruptionError`, and damaged ones never a wrong value."""

import contextlib
import struct
import tempfile

import attrs
import msgspec
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from kvlog_store.errors import CorruptionError, UnsupportedFormatError
from kvlog_store.folder import tables
from kvlog_store.folder.damage.salvage import Salvage
from kvlog_store.format import fragments, metadata
from kvlog_store.format.frames import Body, ExtendedBody, Frame, decode_body, encode_frame
from kvlog_store.format.metadata import Header, State
from kvlog_store.format.options import decode_options
from kvlog_store.format.pages import EMPTY_PAGE, PAGE_BYTES
from kvlog_store.records import MarkerRecord, Progress, StoredOptions

HEADER = Header(0, 1, 10**6, 5, 0, 0, 0)

sizes = st.lists(st.integers(0, 60) | st.integers(3900, 4200) | st.integers(0, 13_000), max_size=8)
offsets = st.integers(0, 4) | st.integers(4060, 4095) | st.integers(0, 4095)
scribbles = st.lists(
    st.tuples(st.integers(0, 30), offsets, st.binary(min_size=1, max_size=4)), max_size=3
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=12,
)
packed = values.map(msgspec.msgpack.encode) | st.binary()


def build(lengths):
    frames = [
        encode_frame(Body("s", n, [bytes([n + 1]) * length]), n) for n, length in enumerate(lengths)
    ]
    data, watermark = fragments.pack(bytearray(EMPTY_PAGE), HEADER.start, frames)
    expected = [(HEADER.position + n, n, frame.body) for n, frame in enumerate(frames)]
    return bytes(data), watermark, expected


def scribbled(data, marks):
    result = bytearray(data)
    for page, offset, noise in marks:
        start = (page * PAGE_BYTES + offset) % len(data)
        result[start : start + len(noise)] = noise
    return bytes(result[: len(data)])


def plain(frame):
    return frame.position, frame.timestamp_us, bytes(frame.body)


def walk(data, position, end, page=1):
    """The frames, and whether the walk came to its end."""

    def read(first, count):
        return data[(first - 1) * PAGE_BYTES :][: count * PAGE_BYTES]

    found = []
    with contextlib.suppress(CorruptionError):
        for frame, *_ in fragments.Walk(read, "file", page, 0, position, end):
            found.append(plain(frame))
        return found, True
    return found, False


def salvage(data):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(2 * PAGE_BYTES) + data)
        return [plain(saved.frame) for saved in Salvage(file.fileno()).frames(0, None)]


@given(sizes)
def test_pages_give_back_their_frames(lengths):
    data, watermark, expected = build(lengths)
    assert walk(data, HEADER.position, watermark) == (expected, True)
    assert salvage(data) == expected


@given(sizes, st.integers(0, 30))
def test_a_walk_finds_its_footing_at_any_page(lengths, page):
    data, watermark, expected = build(lengths)
    found, ended = walk(data, None, watermark, page % watermark.page + 1)
    assert ended
    assert found == expected[len(expected) - len(found) :]


@given(sizes, scribbles, st.none() | st.integers(0, 40_000))
def test_damaged_pages_give_a_prefix_and_an_error(lengths, marks, length):
    data, watermark, expected = build(lengths)
    found, ended = walk(scribbled(data, marks)[:length], HEADER.position, watermark)
    assert found == (expected if ended else expected[: len(found)])


@given(sizes, st.integers(0, 30), offsets, st.integers(1, 255))
def test_one_bad_byte_costs_a_salvage_at_most_one_frame(lengths, page, offset, noise):
    data, _, expected = build(lengths)
    found = salvage(scribbled(data, [(page, offset, bytes([noise]))]))
    assert found == [frame for frame in expected if frame in found]
    assert len(found) >= len(expected) - 1


@given(st.binary(max_size=200), st.binary(max_size=40), st.integers(0, 5), st.integers(1, 3))
def test_arbitrary_pages_hold_no_frame(records, slots, count, copies):
    page = (b"\xd7" + records).ljust(4094 - len(slots), b"\0") + slots + struct.pack("<H", count)
    assert walk(page * copies, None, None) == ([], False)
    assert salvage(page * copies) == []


@given(scribbles, st.none() | st.integers(0, 500))
def test_a_metadata_page_is_right_or_refused(marks, length):
    state = State(build([5000])[1], HEADER.start, 7, sealed=False)
    page = metadata.encode_metadata_page(HEADER, state)[: metadata.METADATA_BYTES]
    damaged = scribbled(page, marks)[:length]
    with contextlib.suppress(CorruptionError):
        assert metadata.decode_header(damaged, "file") == HEADER
    with contextlib.suppress(CorruptionError):
        assert metadata.decode_state(damaged, "file") == state


@given(packed | st.tuples(st.text(), values, st.lists(st.binary()), values), st.integers(1, 3))
def test_any_body_decodes_to_its_count_or_is_refused(body, count):
    data = body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
    with contextlib.suppress(CorruptionError, UnsupportedFormatError):
        assert len(decode_body(Frame(count, 0, data)).contents) == count


COLUMNS = {
    "raw_headers": st.none() | st.lists(st.tuples(st.text(), st.none() | st.binary()), max_size=2),
    "event_times": st.none() | st.integers(-(2**62), 2**62),
    "tombstones": st.booleans(),
    "offsets": st.integers(0, 1000),
    "idempotency_keys": st.none() | st.text(),
}


@st.composite
def extended_bodies(draw):
    count, columns = draw(st.integers(1, 3)), {}
    for name in sorted(draw(st.sets(st.sampled_from(list(COLUMNS)), min_size=1))):
        sized = {"min_size": count, "max_size": count, "unique": name == "offsets"}
        columns[name] = draw(st.lists(COLUMNS[name], **sized))
    columns.get("offsets", []).sort()
    return ExtendedBody("s", 0, [b"content"] * count, **columns)


def with_prefix(frame, flags=None, count=None):
    _, old_flags, old_count = struct.unpack_from("<BII", frame.body)
    prefix = struct.pack("<BII", 0xC1, old_flags ^ (flags or 0), count or old_count)
    return Frame(frame.span, 0, prefix + frame.body[9:])


@given(extended_bodies())
def test_an_extended_body_comes_back_and_has_a_flag_for_each_column(body):
    frame = encode_frame(body, 0)
    flags = sum(1 << bit for bit, name in enumerate(COLUMNS) if getattr(body, name) is not None)
    assert struct.unpack_from("<BII", frame.body) == (0xC1, flags, len(body.contents))
    assert frame.span == (body.offsets[-1] + 1 if body.offsets else len(body.contents))
    assert decode_body(frame) == body


@given(extended_bodies(), st.integers(0, 31))
def test_an_unknown_flag_is_unsupported_and_a_wrong_one_is_damage(body, bit):
    with pytest.raises(CorruptionError if bit <= len(COLUMNS) + 1 else UnsupportedFormatError):
        decode_body(with_prefix(encode_frame(body, 0), flags=1 << bit))


@given(extended_bodies(), st.sampled_from(["ids", "keys", "headers", *COLUMNS]))
def test_a_column_or_a_count_that_does_not_fit_is_damage(body, name):
    count = len(body.contents)
    with pytest.raises(CorruptionError):
        decode_body(with_prefix(encode_frame(body, 0), count=count + 1))
    filler = {"ids": range(count + 1), "offsets": range(count + 1), "tombstones": [True] * 4}
    setattr(body, name, list(filler.get(name, [None] * 4)))
    with pytest.raises(CorruptionError):
        decode_body(encode_frame(body, 0))


@pytest.mark.parametrize(("offsets", "span"), [([1, 1], 2), ([2, 1], 3), ([-1, 0], 1), ([0, 2], 2)])
def test_offsets_must_rise_within_the_span(offsets, span):
    frame = encode_frame(ExtendedBody("s", 0, [b"a", b"b"], offsets=offsets), 0)
    with pytest.raises(CorruptionError):
        decode_body(Frame(span, 0, frame.body))


@given(extended_bodies(), values)
def test_a_further_column_is_unsupported(body, column):
    frame = encode_frame(body, 0)
    longer = msgspec.msgpack.encode([*msgspec.msgpack.decode(frame.body[9:]), column])
    with pytest.raises(UnsupportedFormatError):
        decode_body(Frame(frame.span, 0, frame.body[:9] + longer))


@given(extended_bodies(), scribbles, st.none() | st.integers(1, 60))
def test_any_extended_body_decodes_to_even_columns_or_is_refused(body, marks, length):
    frame = encode_frame(body, 0)
    with contextlib.suppress(CorruptionError, UnsupportedFormatError):
        found = decode_body(Frame(frame.span, 0, scribbled(frame.body, marks)[:length]))
        columns = [c for c in msgspec.structs.astuple(found) if isinstance(c, list)]
        assert {len(column) for column in columns} == {len(found.contents)}
        assert 0 < len(found.contents) <= frame.span


@given(st.sampled_from([*attrs.fields_dict(StoredOptions), "newer"]), values)
def test_any_option_comes_back_as_it_was_or_is_unsupported(name, value):
    with contextlib.suppress(UnsupportedFormatError):
        found = getattr(decode_options({name: value}, "log"), name)
        assert found == (float(value) if isinstance(found, float) else value)


@given(st.integers(0, 2**63), st.none() | st.text(max_size=60), scribbles)
def test_a_marker_row_is_right_or_refused(position, error, marks):
    record = MarkerRecord(progress=Progress(position=position, error=error), owner="o")
    row = tables.encode_row(record)
    assert tables.decode_row(scribbled(row, marks), MarkerRecord) in (record, None)
    assert tables.decode_row(scribbled(row[:512], marks) + row[512:], MarkerRecord) == record


@given(packed, st.booleans())
def test_any_marker_record_decodes_or_is_refused(data, checksummed):
    prefix = struct.pack("<QI", xxhash.xxh3_64_intdigest(data), len(data)) if checksummed else b""
    assert isinstance(tables.decode_row(prefix + data, MarkerRecord), MarkerRecord | None)
