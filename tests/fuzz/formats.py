"""Targets for the decoders that do no I/O. Most forge the checksum, to reach what is behind it."""

import contextlib
import functools
import struct
from unittest import mock

import msgspec
import xxhash

from kvlog import ConfigError, CorruptionError, Cursor, UnsupportedFormatError
from kvlog.keys import runs
from kvlog_readers.messages import LogTag
from kvlog_store.build import COMPILED
from kvlog_store.folder import settings, tables
from kvlog_store.folder.holes import Holes, SparseFile
from kvlog_store.folder.lane_files import Ends, Spans
from kvlog_store.folder.positions import STORED
from kvlog_store.format import (
    binary,
    compression,
    fragments,
    frames,
    journal,
    journal2,
    merging,
    metadata,
)
from kvlog_store.format.frames import Body, ExtendedBody, Frame, encode_frame
from kvlog_store.format.pages import EMPTY_PAGE, PAGE_BYTES
from kvlog_store.nats import chain
from kvlog_store.nats.entry import Entry
from kvlog_store.queue import packing, state
from kvlog_store.records import LogIdentity, MarkerRecord, Progress, StoredOptions
from kvlog_store.released_markers import current
from kvlog_store.rows import Rows, decode_rows
from tests.fuzz.edits import edited, scripts
from tests.fuzz.registry import target
from tests.support.merging import placed, rows

HEADER = metadata.Header(0, 1, 10**6, 5, 0, 0, 0)
BODIES = [
    Body("s", 1, [b"alone"]),
    Body("sender " * 6, 2**40, [bytes(300)], b"key"),
    Body("é", 300, [b""], b"", headers=[{"a": "b"}]),
    Body("s", [1, 5], [b"a", b"b"], [b"k", None], headers=[None, {"a": "b"}], audience="m"),
    ExtendedBody("s", 0, [b"a", b""], b"k", event_times=[7, None], tombstones=[False, True]),
    ExtendedBody("s", 0, [b"a"], raw_headers=[[("a", None)]], offsets=[2], idempotency_keys=["i"]),
]
FRAMES = [encode_frame(body, 0) for body in BODIES]
MERGED = merging.merged(
    placed([encode_frame(BODIES[index], index * 999) for index in (2, 0, 4, 1)]), compress=False
)


def refusing():
    return contextlib.suppress(CorruptionError, UnsupportedFormatError)


@target(lambda: [bytes([at, 9]) + bytes(range(100, 150)) for at in (0, 10, 11, 46, 47, 255)])
def numbers(data):
    start, stop = struct.unpack("bb", data[:2].ljust(2))
    data = data[2:]
    if not (COMPILED or 0 <= start <= min(stop, len(data) - 40) <= stop <= len(data)):
        return  # the interpreter has checks of its own

    def outcome(function, *arguments):
        with contextlib.suppress(IndexError):
            return function(data, *arguments)

    def unpacked(layout):
        fits = 0 <= start <= len(data) - struct.calcsize(layout)
        return struct.unpack_from(layout, data, start) if fits else None

    piece = data[start:stop] if 0 <= start <= stop <= len(data) else None
    assert outcome(binary.cut, start, stop) == piece
    assert outcome(binary.is_ascii, start, stop) == (None if piece is None else piece.isascii())
    assert outcome(binary.pair_at, start) == unpacked("<HH")
    assert outcome(binary.envelope_at, start) == unpacked("<QQQqq")


def check_body(frame):
    with refusing():
        body = frames.decode_body(frame)
        offsets = list(frames.offsets_of(frame, body))
        assert len(body.contents) == len(frames.keys_of(body)) == len(offsets) == frame.count
        assert offsets == sorted(set(offsets) & set(range(frame.span)))
        assert len(frames.senders_of(body)) == len(frames.times_of(0, body)) == frame.count


@target(lambda: [bytes([frame.span]) + frame.body for frame in FRAMES + MERGED])
def bodies(data):
    check_body(Frame(data[0] % 8 if data else 1, 0, data[1:]))


@target(lambda: [encode_frame(frames.only(body, 0), 0).body for body in BODIES])
def merged_bodies(data):
    """A body is merged with its neighbours without a change, or is left alone."""
    lane = placed([FRAMES[0], Frame(1, 7, data), FRAMES[0]])
    made = merging.merged(lane, compress=False)
    assert made == lane or rows(made) == rows(lane)


def _compressed_seeds():
    plain = [bytes([len(body.contents), 0, 1]) + msgspec.msgpack.encode(body) for body in BODIES]
    return plain + [seed[:2] + b"\0" + compression.compress(seed[3:]) for seed in plain]


@target(_compressed_seeds)
def compressed_bodies(data):
    """The input is either what a frame unpacks to, or the zstd frame itself."""
    (count, flags, pack), payload = data[:3].ljust(3, b"\0"), data[3:]
    size = len(payload) if pack else payload[5] if len(payload) > 5 else 0  # as zstd states it
    prefix = struct.pack("<BIII", frames.FLAGGED, flags | 32, count % 8, size)
    check_body(Frame(count % 8, 0, prefix + (compression.compress(payload) if pack else payload)))


def without_checksums():
    return mock.patch.object(fragments, "_hash", lambda *_: 0)  # noqa: PT008 - a Mock is slow


@functools.cache
def page_sample(choice):
    sizes = [[20] * 70, [4000, 30, 30], [13_000, 5, 4100], [0, 4040, 9000]][choice]
    stored = [Frame(1 + n % 2, n, bytes([n]) * size) for n, size in enumerate(sizes)]
    with without_checksums():
        data, watermark = fragments.pack(bytearray(EMPTY_PAGE), HEADER.start, stored)
    return bytes(data), watermark


@target(scripts)
def pages(data):
    choice = data[0] if data else 0
    sound, end = page_sample(choice % 4)
    file = edited(sound, data[1:])

    def read(first, count):
        return file[(first - 1) * PAGE_BYTES :][: count * PAGE_BYTES]

    with without_checksums():
        for page, position in ((1, HEADER.position), (1 + choice // 4 % 5, None)):
            with contextlib.suppress(CorruptionError):
                for frame, *_ in fragments.Walk(read, "file", page, 0, position, end):
                    assert position in (None, frame.position)
                    position = frame.end
                assert position in (None, end.position)
        found = fragments.find_watermark(read, "file", HEADER.start)
    assert found == end or file != sound
    fragments.unfinished_frame(read, 1, choice // 4, HEADER.position, end)
    with contextlib.suppress(CorruptionError):
        assert len(fragments.cut_page(read(found.page, 1), found, "file")) == PAGE_BYTES


def _metadata_seeds():
    current = metadata.State(page_sample(0)[1], HEADER.start, 7, sealed=False)
    return [metadata.encode_metadata_page(HEADER, current)[: metadata.METADATA_BYTES]]


@target(_metadata_seeds)
def metadata_pages(data):
    forged = bytearray(data)
    for start, layout in (
        (metadata.HEADER_AT, metadata._HEADER),
        (metadata.STATE_AT, metadata._STATE),
    ):
        if (stop := start + layout.size) <= len(data):
            forged[stop : stop + 8] = xxhash.xxh3_64_digest(data[start:stop])
    for page in (data, bytes(forged)):
        with refusing():
            header = metadata.decode_header(page, "file")
            assert struct.pack("<I", header.lane) in page
        with refusing():
            assert metadata.encode_state(*metadata.decode_state(page, "file"))[:80] in page


RECORDS = {
    MarkerRecord: MarkerRecord(progress=Progress(position=3, ahead=1, error="no")),
    Ends: Ends(),
    Holes: Holes(files=(SparseFile(1, 0, 9, 2, 0),)),
    Spans: ((1, 4),),
    str: "a marker's name",
}


@target(lambda: [msgspec.msgpack.encode(value) for value in RECORDS.values()])
def records(data):
    """Markers, the lanes' table, and the lists of gaps and holes."""
    sealed = struct.pack("<QI", xxhash.xxh3_64_intdigest(data), len(data)) + data
    for kind in RECORDS:
        tables.decode_row(data, kind)
        if (value := tables.decode_record(sealed, kind)) is not None:
            assert tables.decode_record(tables.encode_record(value), kind) == value


def marker_samples():
    waiting = Rows()
    waiting.put(3, 10**15), waiting.put(5, 0, 2, "no")
    released = {"position": 3, "attempts": 1, "last_error": "no [recovering]", "missed": 0}
    progress = Progress(position=3, ahead=9, recent_rows=waiting.encode() + Rows().encode([3]))
    return map(msgspec.msgpack.encode, ({"progress": released}, MarkerRecord(progress=progress)))


@target(lambda: list(marker_samples()))
def marker_rows(data):
    """Of the present format and of the released ones."""
    sealed = struct.pack("<QI", xxhash.xxh3_64_intdigest(data), len(data)) + data
    if (record := tables.decode_record(sealed, STORED)) is not None:
        with refusing():
            progress = current(record).progress
            waiting, again = decode_rows(progress, b""), Rows()
            assert all(progress.position <= offset < progress.unread for offset in waiting)
            again.apply(waiting.encode())
            assert list(again.items()) == list(waiting.items())


OPTIONS = StoredOptions(partitions=3, ttl=5.0, compression="zstd")


@target(lambda: [settings.encode_settings("log", OPTIONS, LogIdentity.new())])
def log_settings(data):
    with refusing():
        fields = settings._parse(data, "file")
        forged = {**fields, "checksum": settings._checksum(fields)}
        assert isinstance(settings.decode_settings(forged, "folder").options, StoredOptions)


@target(lambda: [str(Cursor(LogTag(7, id), (0, 2**40))).encode() for id in (None, b"abcd")])
def cursors(data):
    text = data.decode(errors="replace")
    with contextlib.suppress(ConfigError):
        assert str(Cursor.parse(text)) == text.strip()


@functools.cache
def index_sample():
    entries = [hash << runs.FRAME_BITS | hash % 3 for hash in range(700)]
    extent = runs.Extent(0, None, runs.Anchor(2, 3, 0, "frame"), 0, len(entries), 3)
    name = runs.RunName.new(extent)
    return name, b"".join(runs.encode_run(name, extent, [entries], [[0, 10, 1, 11, 2, 12]]))


@target(scripts)
def index_runs(data):
    """Damage may lose an answer, and never changes one."""
    name, sound = index_sample()
    runs.RunName.parse(data.decode(errors="replace"))
    with contextlib.suppress(runs.UnreadableRunError):
        run = runs.Run.in_memory(name, edited(sound, data[1:]))
        for hash in (0, 511, 512, 699):
            probe, location = hash << runs.FRAME_BITS | runs.FRAME_MASK, (hash % 3, hash % 3 + 10)
            assert list(run.locations(probe)) == [location]
            assert run.newest([probe]) == {probe: location}


@target(scripts)
def queue_pages(data):
    sizes = [[0, 1, 9], [4089], [6] * 400, [100] * 30][data[0] % 4 if data else 0]
    [sound], _, _ = packing.pack(EMPTY_PAGE, 0, 1, list(map(bytes, sizes)))
    page = edited(sound, data[1:])
    with contextlib.suppress(CorruptionError):
        count = packing.count_records(page)
        found = packing.unpack(page, count)
        assert packing.pack(EMPTY_PAGE, 0, 1, found)[0] == [packing.rewind(page, count)[0]]


@target(lambda: [state.NEW_FILE[: state.STATE.size]])
def queue_states(data):
    with contextlib.suppress(CorruptionError):
        found = state.decode_state(data[: state.STATE.size].ljust(state.STATE.size, b"\0"))
        assert 1 <= found.read_page <= found.pages


@functools.cache
def journal_sample(choice):
    """A ring in its first or a later lap, and the frames in it. Each entry knows of a sync."""
    ring = journal.Ring(77, 3 * PAGE_BYTES, 5)
    start = mark = ring.origin + choice * 5000
    file = bytearray(journal.encode_header(ring, start, 1).ljust(4 * PAGE_BYTES, b"\0"))
    stored = placed(FRAMES * 6)
    for frame in stored:
        entry = journal.encode_entry(ring, mark, mark, 1, 9, frame.position, frame)
        file[ring.offset(mark) : ring.offset(mark) + len(entry)] = entry
        mark = ring.after(mark, len(entry))
    return bytes(file), stored


@target(scripts)
def journals(data):
    """No frame is invented, and unless damage is reported only the last ones are lost."""
    sound, stored = journal_sample(data[0] % 4 if data else 0)
    contents = journal.decode(file := edited(sound, data[1:]))
    found = contents.frames.get(9, [])
    assert contents.frames.keys() <= {9}
    assert found == [frame for frame in stored if frame in found]
    assert contents.damaged_at is not None or found == stored[: len(found)]
    assert file != sound or (found, contents.damaged_at) == (stored, None)


def _journal_seeds():
    sound, _ = journal_sample(0)
    return [sound[: journal.HEADER_BYTES - 8] + sound[journal.HEADER_BYTES + 12 :][:60]]


@target(_journal_seeds)
def journal_fields(data):
    """The input is a header's fields and then an entry's."""
    header, entry = data[: journal.HEADER_BYTES - 8], data[journal.HEADER_BYTES - 8 :]
    salt = header[8:12].ljust(4)
    seed = int.from_bytes(salt, "little") ^ journal.HEADER_BYTES
    file = (
        header + xxhash.xxh3_64_digest(header) + salt + xxhash.xxh3_64_digest(entry, seed) + entry
    )
    contents = journal.decode(file)
    assert contents.damaged_at is not None or 0 <= contents.start <= contents.end
    for lane in contents.frames.values():
        assert all(0 <= frame.position <= frame.end and frame.body in entry for frame in lane)


@target(lambda: [msgspec.msgpack.encode([(0, 5, [(2, 7, b"body"), (1, 8, b"")]), (3, 0, [])])])
def journals_of_format_2(data):
    """The input is the runs of the second of three entries, and also edits of the whole."""
    file = struct.pack("<8sQQ", b"kvlogjnl", 77, xxhash.xxh3_64_intdigest(b"kvlogjnl", 77))
    for each in ([(9, 0, [(1, 0, b"first")])], msgspec.Raw(data), [(9, 1, [(1, 0, b"last")])]):
        encoded = msgspec.msgpack.encode(each)
        rest = struct.pack("<II", len(encoded), len(file)) + encoded
        file += struct.pack("<QQ", 77, xxhash.xxh3_64_intdigest(rest, 77 ^ len(file))) + rest
    for lane in journal2.decode(edited(file, data)).frames.values():
        assert all(0 <= frame.position <= frame.end <= frames.MAX_POSITION for frame in lane)
    found = journal2.decode(file).frames[9]
    assert (found[0].body, found[-1].body) == (b"first", b"last")


def _nats_seeds():
    entry = Entry.new("log", "id", OPTIONS, LogIdentity.new())
    heads = [chain.with_frames(chain.Head(gaps=((1, 2),)), FRAMES), entry]
    return [*map(msgspec.json.encode, heads), *chain.encode_batch(FRAMES[:4], 1000)]


@target(_nats_seeds)
def nats_messages(data):
    """As a head, a batch and an entry of the catalog."""
    checksum = xxhash.xxh3_64_hexdigest(data).encode()
    for value in (data, b"1 %s %s" % (checksum, data)):
        with refusing():
            chain.decode_head(value, "stream")
    with refusing():
        found = chain.decode_batch(chain.Head(position=3, end=8), data, "stream")
        assert (found[0].position, found[-1].end) == (3, 8)
    with refusing(), contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # as Table does
        Entry.check_readable(data, "stream")
