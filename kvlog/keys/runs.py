"""The parts of an index: sorted tables from hashes to the frames that may hold them.

An *entry* is 64 bits: the top of a hash, and then a frame's number within the run. A *probe* is a
hash with all those low bits set, so that it sorts just after its entries.

A run never changes. Its file is blocks of entries, blocks of each frame's position and place, and
a footer. Every part has a checksum that depends on the run and on where the part lies. So a file is
never synced: whatever is wrong with it is noticed when that part is read.
"""

import array
import bisect
import collections
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import xxhash

from kvlog_store.protocol import Cache

FRAME_BITS = 28
FRAME_MASK = (1 << FRAME_BITS) - 1

_BLOCK_WORDS = 512
_CHECKSUM_BYTES = 8
_BLOCK_BYTES = 8 * _BLOCK_WORDS + _CHECKSUM_BYTES
_CHUNK_BLOCKS = 32
_FRAME_BLOCKS = 8
"""Read together, since a key's frames are spread over all of them."""
_LONGEST_FOOTER_BYTES = 4 * 1024 * 1024
_CACHED_BLOCKS = 8192
"""32 MiB, for all the logs of a process."""
_VERSION = xxhash.xxh3_64_intdigest(b"kvlog index 2 " + sys.byteorder.encode())
_NAME = re.compile(r"([0-9]{1,19})-([0-9]{1,19})-([0-9]{1,12})-([0-9a-f]{12})")

Words: TypeAlias = "array.array[int]"
Location = tuple[int, int]
"""A position in a frame, and the frame's place. Without a place, any of its positions will do."""

_cached: collections.deque[tuple[list["Words | None"], int]] = collections.deque()


class UnreadableRunError(Exception):
    """The run with this name has gone, or is damaged."""


class Anchor(msgspec.Struct, frozen=True, array_like=True):
    """The last settled frame that was indexed. A lane that has it has the history before it too."""

    position: int
    end: int
    place: int
    identity: str


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """What a run covers."""

    start: int
    previous: str | None
    """The identity of the anchor of the run before."""
    anchor: Anchor
    stamp: int
    """Stands for the rewrites and repairs that the lane had been through."""
    entries: int
    frames: int


class RunName(NamedTuple):
    start: int
    end: int
    footer_at: int
    token: int

    @classmethod
    def new(cls, extent: Extent) -> "RunName":
        size = _section_bytes(extent.entries) + _section_bytes(2 * extent.frames)
        return cls(extent.start, extent.anchor.end, size, int.from_bytes(os.urandom(6)))

    @classmethod
    def parse(cls, text: str) -> "RunName | None":
        if match := _NAME.fullmatch(text):
            return cls(int(match[1]), int(match[2]), int(match[3]), int(match[4], 16))
        return None

    def __str__(self) -> str:
        return f"{self.start}-{self.end}-{self.footer_at}-{self.token:012x}"

    def checksum(self, data: bytes, offset: int) -> bytes:
        return xxhash.xxh3_64_digest(data, _VERSION ^ (self.token + offset))


_decode_footer = msgspec.msgpack.Decoder(tuple[Extent, bytes]).decode


def _section_bytes(words: int) -> int:
    return 8 * words + _CHECKSUM_BYTES * -(-words // _BLOCK_WORDS)


class Run:
    def __init__(self, name: RunName, read: Callable[[int, int], bytes], *, stored: bool) -> None:
        """`read(offset, size)` gives its bytes. One that is not `stored` is only in memory."""
        self.name = name
        self.stored = stored
        self._read = read
        longest = min(name.footer_at // _BLOCK_WORDS + 512, _LONGEST_FOOTER_BYTES)
        footer = self._checked(read(name.footer_at, longest), name.footer_at)
        self.extent, fences = _decode_footer(footer)
        self._fences: Sequence[int] = array.array("Q", fences)
        """Each block's first entry."""
        self._frames_at = _section_bytes(self.extent.entries)
        frame_blocks = -(-2 * self.extent.frames // _BLOCK_WORDS)
        self._blocks: list[Words | None] = [None] * (len(self._fences) + frame_blocks)
        """Those of entries, and then those of frames, as far as they are cached."""

    @classmethod
    def in_cache(cls, cache: Cache, name: RunName) -> "Run":
        text = str(name)
        return cls(name, lambda offset, size: cache.read(text, offset, size), stored=True)

    @classmethod
    def in_memory(cls, name: RunName, data: bytes) -> "Run":
        return cls(name, lambda offset, size: data[offset : offset + size], stored=False)

    def newest(self, probes: Sequence[int]) -> dict[int, Location]:
        """The last location of each that has one."""
        if len(probes) > 1 and not isinstance(self._fences, list):
            self._fences = list(self._fences)  # bisecting an array makes an int at each step
        fences, blocks, after, found = self._fences, self._blocks, bisect.bisect, {}
        for probe in probes:
            if at := after(fences, probe):
                block = blocks[at - 1] or self._load(at - 1)
                if (entry := block[after(block, probe) - 1]) ^ probe <= FRAME_MASK:
                    found[probe] = self._location(entry & FRAME_MASK)
        return found

    def locations(self, probe: int) -> Iterator[Location]:
        """Newest first."""
        for at in reversed(range(bisect.bisect(self._fences, probe))):
            block = self._blocks[at] or self._load(at)
            yield from map(self._location, frames_of(block, probe))
            if block[0] ^ probe > FRAME_MASK:
                return

    def _location(self, frame: int) -> Location:
        at, index = divmod(2 * frame, _BLOCK_WORDS)
        at += len(self._fences)
        block = self._blocks[at] or self._load(at)
        return block[index], block[index + 1]

    def entry_chunks(self) -> Iterator[Words]:
        return self._chunks(0, self.extent.entries)

    def frame_chunks(self) -> Iterator[Words]:
        return self._chunks(self._frames_at, 2 * self.extent.frames)

    def _load(self, at: int) -> Words:
        if (among_frames := at - len(self._fences)) < 0:
            return self._keep(at, self._words(0, self.extent.entries, at, 1))
        before = among_frames % _FRAME_BLOCKS
        first, words = among_frames - before, 2 * self.extent.frames
        group = self._words(self._frames_at, words, first, _FRAME_BLOCKS)
        starts = enumerate(range(0, len(group), _BLOCK_WORDS), at - before)
        return [self._keep(n, group[start : start + _BLOCK_WORDS]) for n, start in starts][before]

    def _keep(self, at: int, block: Words) -> Words:
        self._blocks[at] = block
        _cached.append((self._blocks, at))
        if len(_cached) > _CACHED_BLOCKS:
            blocks, oldest = _cached.popleft()
            blocks[oldest] = None
        return block

    def _chunks(self, start: int, words: int) -> Iterator[Words]:
        for first in range(0, -(-words // _BLOCK_WORDS), _CHUNK_BLOCKS):
            yield self._words(start, words, first, _CHUNK_BLOCKS)

    def _words(self, start: int, words: int, first: int, blocks: int) -> Words:
        """Some blocks of the section that lies at `start` and has that many words."""
        offset = start + first * _BLOCK_BYTES
        size = min(blocks * _BLOCK_BYTES, start + _section_bytes(words) - offset)
        data, found = self._read(offset, size), array.array("Q")
        for at in range(0, size, _BLOCK_BYTES):
            found.frombytes(self._checked(data[at : at + _BLOCK_BYTES], offset + at))
        return found

    def _checked(self, part: bytes, offset: int) -> bytes:
        data = part[:-_CHECKSUM_BYTES]
        if self.name.checksum(data, offset) != part[-_CHECKSUM_BYTES:]:
            raise UnreadableRunError(self.name)
        return data


def frames_of(entries: Sequence[int], probe: int) -> Iterator[int]:
    """The frames' numbers in a probe's entries, newest first."""
    first, end = bisect.bisect_left(entries, probe - FRAME_MASK), bisect.bisect(entries, probe)
    return (entries[at] & FRAME_MASK for at in reversed(range(first, end)))


def encode_run(
    name: RunName, extent: Extent, entries: Iterable[Sequence[int]], frames: Iterable[Sequence[int]]
) -> Iterator[bytes]:
    """A run's file, from chunks of its sorted entries and of its frames' positions and places."""
    offset, fences = 0, array.array("Q")
    for section in (entries, frames):
        for words in _whole_blocks(section):
            if section is entries:
                fences += words[::_BLOCK_WORDS]
            parts = []
            for at in range(0, len(words), _BLOCK_WORDS):
                data = words[at : at + _BLOCK_WORDS].tobytes()
                parts += [data, name.checksum(data, offset)]
                offset += len(data) + _CHECKSUM_BYTES
            yield b"".join(parts)
    footer = msgspec.msgpack.encode((extent, fences.tobytes()))
    yield footer + name.checksum(footer, offset)


def _whole_blocks(chunks: Iterable[Sequence[int]]) -> Iterator[Words]:
    """The same words, cut only between blocks."""
    rest = array.array("Q")
    for chunk in chunks:
        rest += array.array("Q", chunk)
        whole = len(rest) - len(rest) % _BLOCK_WORDS
        yield rest[:whole]
        del rest[:whole]
    yield rest


def merge_sorted(sources: Iterable[Iterable[Sequence[int]]]) -> Iterator[list[int]]:
    """Merge series of sorted chunks, with no Python step for each number."""
    series = [filter(None, source) for source in sources]
    heads: list[Sequence[int]] = [()] * len(series)
    while any(heads := [head or next(rest, ()) for head, rest in zip(heads, series, strict=True)]):
        bound = min(head[-1] for head in heads if head)
        cuts = [bisect.bisect(head, bound) for head in heads]
        taken = (head[:cut] for head, cut in zip(heads, cuts, strict=True))
        yield sorted(itertools.chain.from_iterable(taken))
        heads = [head[cut:] for head, cut in zip(heads, cuts, strict=True)]
