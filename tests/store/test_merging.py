"""Merged frames, as the codecs see them."""

import itertools
import json
from random import Random

import pytest

from kvlog_store.format import fragments, frames, merging, metadata
from kvlog_store.format.frames import Body, Frame, decode_body, encode_frame
from kvlog_store.format.merging import merged
from kvlog_store.format.pages import EMPTY_PAGE, PAGE_BYTES
from tests.support.merging import START_US, YEAR_US, merged_at_random, placed, rows, small_frames

START = metadata.Header(0, 1, 10**6, 0, -(2**62), 0, 0).start


@pytest.fixture(params=range(8))
def random(request):
    return Random(request.param)


def singles(count, content=b"content", sender="s"):
    return placed([encode_frame(Body(sender, n, [content]), START_US + n) for n in range(count)])


def in_pages(lane):
    data, end = fragments.pack(bytearray(EMPTY_PAGE), START, lane)
    return lambda first, count: bytes(data[(first - 1) * PAGE_BYTES :][: count * PAGE_BYTES]), end


def test_messages_are_the_same_after_merging_and_after_merging_again(random):
    lane = small_frames(random, 600, steps=(0, 1, 300, -70_000, 9 * YEAR_US, -9 * YEAR_US))
    once = merged_at_random(random, lane)
    twice = merged(once, compress=True)
    assert len(twice) <= len(once) < len(lane) / 4
    assert rows(lane) == rows(once) == rows(twice)
    for frame in once + twice:
        times = [row[1] for row in rows([frame])]
        found = frame.first_us, frame.earliest_us, frame.timestamp_us
        assert found == (times[0], min(times), max(times))


def test_the_short_cut_gives_the_same_bytes(random):
    lane = small_frames(random, 600)
    views = [Frame(f.span, f.timestamp_us, memoryview(f.body), f.position) for f in lane]
    assert merged(views, compress=False) == merged(lane, compress=False)


@pytest.mark.parametrize(
    "odd",
    [
        Frame(3, 0, b""),
        Frame(1, 0, b"\x97 not a body" * 9),
        Frame(1, 0, b"\xc1\xc0\0\0\0\1\0\0\0" + bytes(200)),
        Frame(1, 0, b"\xc1\x80\0\0\0\1\0\0\0" + bytes(200)),
        Frame(2, 0, encode_frame(Body("s", 0, [b"a wrong count"]), 0).body),
        encode_frame(Body("s", 0, [Random(0).randbytes(20_000)]), 0),
        encode_frame(Body("s", 0, [b""], audience="marker"), 0),
        encode_frame(frames.ExtendedBody("s", 0, [b""], offsets=[1]), 0),
        frames.empty_frame(0, 4, 0),
    ],
)
@pytest.mark.parametrize("compress", [False, True])
def test_other_frames_pass_unchanged(odd, compress):
    lane = placed([*singles(2), odd, *singles(2)])
    before, same, after = merged(lane, compress)
    assert same is lane[2]
    assert rows([before, after]) == rows(lane[:2] + lane[3:])


def test_no_merged_frame_grows_large():
    shared_keys = [encode_frame(Body("s", 0, [b""] * 50, b"%4000d" % n), 0) for n in range(9)]
    tiny = [encode_frame(Body(str(n), 2**60, [b""] * 200), n * YEAR_US) for n in range(99)]
    made = merged(placed(shared_keys + tiny), compress=False)
    assert max(len(frame.body) for frame in made) <= merging.MOST_BYTES


def test_each_message_may_have_its_own_sender():
    lane = placed([singles(1, b"", str(n))[0] for n in range(700)])
    [frame] = merged(lane, compress=False)
    assert rows([frame]) == rows(lane)


def test_single_events_take_less_than_half_their_contents():
    random = Random(0)
    events = [
        {"order": n, "customer": f"customer-{random.randrange(10**6)}", "cents": random.random()}
        | {"state": random.choice(["paid", "sent", "lost"])}
        for n in range(3000)
    ]
    contents = [json.dumps(event).encode() for event in events]
    bodies = [Body("host-1234-0123456789abcdef", n, [each]) for n, each in enumerate(contents)]
    lane = placed([encode_frame(body, START_US + body.ids * 9973) for body in bodies])
    _, end = in_pages(merged(lane, compress=True))
    assert end.file_bytes < sum(map(len, contents)) / 2


def test_a_frame_can_be_cut_anywhere_also_with_holes(random):
    for whole in merged_at_random(random, small_frames(random, 80)):
        indexes = sorted(random.sample(range(whole.span), random.randint(0, whole.span)))
        sparse = frames.keeping(whole, decode_body(whole), indexes)
        assert rows([sparse]) == [row for n, row in enumerate(rows([whole])) if n in indexes]
        for frame, at in itertools.product(
            [whole, sparse], range(whole.position + 1, whole.end, 7)
        ):
            parts = frames.before_position(frame, at), frames.from_position(frame, at)
            spans = [(part.position, part.end) for part in parts]
            assert spans == [(frame.position, at), (at, frame.end)]
            assert rows(parts) == rows([frame])
            assert max(part.timestamp_us for part in parts) == frame.timestamp_us
            if frame is whole:
                assert all(p.timestamp_us == max(row[1] for row in rows([p])) for p in parts)


def test_a_removed_message_leaves_no_sender_behind():
    [frame] = merged(placed(singles(1, sender="erased") + singles(2)), compress=False)
    assert b"erased" not in frames.keeping(frame, decode_body(frame), [1, 2]).body


def test_a_seek_finds_the_first_message_that_reaches_a_time():
    times = [5, 3, 9, 7, 12]
    [frame] = merged(placed([encode_frame(Body("s", 0, [b""]), us) for us in times], 10), False)
    found = [frames.first_reaching(frame, us) for us in (0, 5, 6, 9, 10, 13)]
    assert found == [10, 10, 12, 12, 14, 15]


def test_merging_leaves_a_lanes_disorder_as_it_was(random):
    lane = small_frames(random, 300, steps=(5, 100, 900, -300))
    _, expected = in_pages(lane)
    read, end = in_pages(merged_at_random(random, lane))
    assert (end.newest_us, end.disorder_us) == (expected.newest_us, expected.disorder_us)
    assert fragments.find_watermark(read, "file", START) == end


@pytest.mark.parametrize("before_bytes", range(3950, 4048, 3))
def test_an_unfinished_frame_has_its_first_time_wherever_its_prefix_is_cut(before_bytes):
    first = Frame(1, 0, bytes(before_bytes))
    read, end = in_pages([first, *merged(singles(900), compress=False)])
    assert fragments.unfinished_frame(read, 1, 1, 1, end).timestamp_us == START_US
