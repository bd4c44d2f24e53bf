"""A lane as a chain of NATS messages. Pure functions, no I/O.

- Every message has a head: the state of the whole lane once that message is stored.
- A message is stored only on top of the head that it was made from. So heads never fork, and the
  last one alone tells the lane's counts.
- A batch is one or more frames, cut into parts that fit a message. Its parts are consecutive, and
  only the last one moves the lane's end. Parts that another writer cut short count for nothing.
- A message without a batch records a gap or a new start. The last message is never purged.
"""

import re
from collections.abc import Iterator, Sequence

import msgspec
import xxhash
from msgspec.structs import replace

from kvlog_store.errors import CorruptionError, StoreError
from kvlog_store.format import merging
from kvlog_store.format.frames import Frame
from kvlog_store.format.holes import widened
from kvlog_store.nats.layout import RECORD_VERSION, check_format
from kvlog_store.records import SparseSpan

HEADER = "Kvlog-Head"
# The server's max_payload counts headers, and a head with `_MAX_GAPS` gaps must fit.
HEADER_ROOM_BYTES = 24 * 1024
_MAX_GAPS = 500
_FRAME_OVERHEAD_BYTES = 32
_HEADER_LINE = re.compile(rb"\r\n%s: ?([^\r]*)\r\n" % HEADER.encode())


class Head(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    # This message.
    seq: int = 0
    token: str = ""
    """Random, and the same for the parts of one batch. By it a writer knows its own message."""
    part: int = 0
    parts: int = 1
    checksum: int = 0
    """Of the payload."""

    # The lane before it.
    position: int = 0
    bytes_before: int = 0
    newest_before_us: int | None = None

    # The lane after it.
    end: int = 0
    bytes: int = 0
    """Of every frame's body ever appended."""
    newest_us: int | None = None
    disorder_us: int = 0
    start: int = 0
    start_bytes: int = 0
    start_seq: int = 1
    gaps: tuple[tuple[int, int], ...] = ()
    sparse: SparseSpan | None = None
    """One span covers all the holes that a copy has brought, however many they are."""

    @property
    def unfinished(self) -> bool:
        return self.part + 1 < self.parts

    @property
    def may_be_merged(self) -> bool:
        """Whether its batch is small enough to be one merged frame."""
        return self.end - self.position > 1 and self.bytes - self.bytes_before <= merging.MOST_BYTES

    @property
    def first_part_seq(self) -> int:
        return self.seq - self.part

    @property
    def resume_seq(self) -> int:
        """Where the batch that will hold position `end` may begin."""
        return self.first_part_seq if self.unfinished else self.seq + 1

    def continues(self, before: "Head") -> bool:
        """Whether this message was made for the lane as `before` left it."""
        found = self.position, self.bytes_before, self.newest_before_us
        return found == (before.end, before.bytes, before.newest_us)

    def reaches(self, timestamp_us: int) -> bool:
        return self.newest_us is not None and self.newest_us >= timestamp_us


def follow(base: Head) -> Head:
    """The head of a next message that changes nothing."""
    return replace(
        base,
        seq=base.seq + 1,
        part=0,
        parts=1,
        position=base.end,
        bytes_before=base.bytes,
        newest_before_us=base.newest_us,
    )


def with_frames(head: Head, frames: Sequence[Frame]) -> Head:
    newest_us = frames[0].earliest_us if head.newest_us is None else head.newest_us
    disorder_us = head.disorder_us
    for frame in frames:
        disorder_us = max(disorder_us, frame.disorder_after(newest_us))
        newest_us = max(newest_us, frame.timestamp_us)
    return replace(
        head,
        end=head.end + sum(frame.span for frame in frames),
        bytes=head.bytes + sum(len(frame.body) for frame in frames),
        newest_us=newest_us,
        disorder_us=disorder_us,
        sparse=widened(head.sparse, head.end, frames),
    )


def with_gap(head: Head, end: int) -> Head:
    if head.start == head.end:
        return replace(head, start=end, end=end)
    if head.gaps and head.gaps[-1][1] == head.end:
        return replace(head, end=end, gaps=(*head.gaps[:-1], (head.gaps[-1][0], end)))
    if len(head.gaps) >= _MAX_GAPS:
        raise StoreError(f"a lane on NATS holds at most {_MAX_GAPS} gaps; copy to a new log")
    return replace(head, end=end, gaps=(*head.gaps, (head.end, end)))


def with_start(head: Head, start: int, start_bytes: int, start_seq: int) -> Head:
    for gap_start, gap_end in head.gaps:
        if gap_start <= start < gap_end:
            start = gap_end
    gaps = tuple(gap for gap in head.gaps if gap[0] > start)
    return replace(head, start=start, start_bytes=start_bytes, start_seq=start_seq, gaps=gaps)


def encode_head(head: Head) -> str:
    text = msgspec.json.encode(head)
    return f"{RECORD_VERSION} {xxhash.xxh3_64_hexdigest(text)} {text.decode()}"


def decode_head(value: bytes, where: str) -> Head:
    try:
        version, checksum, text = value.split(b" ", 2)
        check_format(int(version), where)
        if xxhash.xxh3_64_hexdigest(text).encode() == checksum:
            return msgspec.json.decode(text, type=Head)
    except (ValueError, msgspec.DecodeError):
        pass
    raise CorruptionError(f"its {HEADER} header is missing or damaged", where)


def head_in(headers: bytes, seq: int, where: str) -> Head:
    """From the raw headers of the message stored at `seq`."""
    line = _HEADER_LINE.search(headers)
    head = decode_head(line[1] if line else b"", where)
    if head.seq != seq:
        raise CorruptionError(f"it was written as message {head.seq}", where)
    return head


checksum = xxhash.xxh3_64_intdigest
_encode_batch = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(list[tuple[int, int, memoryview]]).decode


def batches(frames: Sequence[Frame], limit_bytes: int, slice_us: int) -> Iterator[list[Frame]]:
    """Runs of frames of one timeslice that fit the limit together. A larger frame goes alone."""
    batch: list[Frame] = []
    total = 0
    for frame in frames:
        size = len(frame.body) + _FRAME_OVERHEAD_BYTES
        if batch and (
            total + size > limit_bytes
            or frame.timestamp_us // slice_us != batch[0].timestamp_us // slice_us
        ):
            yield batch
            batch, total = [], 0
        batch.append(frame)
        total += size
    if batch:
        yield batch


def encode_batch(frames: Sequence[Frame], part_bytes: int) -> list[bytes]:
    whole = _encode_batch([(frame.span, frame.timestamp_us, frame.body) for frame in frames])
    return [whole[at : at + part_bytes] for at in range(0, len(whole), part_bytes)]


def holds_one_frame(first_part: bytes) -> bool:
    return first_part.startswith(b"\x91")


def decode_batch(last: Head, payload: bytes, where: str) -> list[Frame]:
    """`payload` is that of all the parts, and `last` the last part's head."""
    try:
        rows = _decode_batch(payload)
    except msgspec.DecodeError as error:
        raise CorruptionError("its batch cannot be decoded", where) from error
    frames = []
    position = last.position
    for count, timestamp_us, body in rows:
        frames.append(Frame(count, timestamp_us, body, position))
        position += count
    if position != last.end:
        raise CorruptionError("its batch has a wrong count", where)
    return frames
