"""Compressed input: knowing it by its first bytes, and unpacking it in bounded memory.

The standard library's file classes are not used, since those of bz2 and lzma take a damaged later
member for the end of the file.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import attrs

from kvlog_store.errors import StoreError
from kvlog_store.format.compression import zstd

_SLICE_BYTES = 16 * 1024
"""The input is fed in slices, since each member's end copies the rest of one."""
_XZ_MEMORY_BYTES = 256 * 1024 * 1024
"""Four times what `xz -9` needs. zstd has a limit of its own, of 128 MiB."""


class UnpackError(Exception):
    """The input is not what its name says, or not whole."""


class _Decompressor(Protocol):
    """Unpacks one member."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


_Started = tuple[_Decompressor, type[Exception]]
"""A new decompressor, and the error that it raises."""


def _gzip() -> _Started:
    return zlib.decompressobj(16 + zlib.MAX_WBITS), zlib.error


def _bzip2() -> _Started:
    import bz2

    return bz2.BZ2Decompressor(), OSError


def _xz() -> _Started:
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY_BYTES), lzma.LZMAError


def _zstd() -> _Started:
    return zstd().ZstdDecompressor(), zstd().ZstdError


@attrs.frozen
class Compression:
    name: str
    """Also that of its usual program."""
    magic: bytes
    """A pattern for its first bytes."""
    start: Callable[[], _Started]
    padded: bool = False
    """Whether zeros may follow a member."""


_BY_SUFFIX = {
    ".gz": Compression("gzip", rb"\x1f\x8b\x08", _gzip, padded=True),
    ".bz2": Compression("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", _bzip2),
    ".xz": Compression("xz", rb"\xfd7zXZ\x00", _xz, padded=True),
    ".zst": Compression("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
}
_OTHER_ARCHIVES = {
    "zip": rb"PK\x03\x04",
    "tar": rb"[^\n]{257}ustar(\x00|  \x00)",
    "lz4": rb"\x04\x22\x4d\x18",
    "7z": rb"7z\xbc\xaf\x27\x1c",
}


def compression_of(path: str) -> Compression | None:
    return _BY_SUFFIX.get(os.path.splitext(path)[1].lower())


def check_not_packed(head: bytes) -> None:
    """`head` is the start of what is about to be taken for lines."""
    for suffix, kind in _BY_SUFFIX.items():
        if re.match(kind.magic, head):
            raise UnpackError(
                f"this is {kind.name} data; pipe it through '{kind.name} -dc', "
                f"or give it as a file whose name ends in {suffix}"
            )
    for name, magic in _OTHER_ARCHIVES.items():
        if re.match(magic, head):
            raise UnpackError(f"this is a {name} archive; unpack it first")


def unpack(blocks: Iterable[bytes], kind: Compression, block_bytes: int) -> Iterator[bytes]:
    """The content of every member, in blocks of less than twice `block_bytes`."""
    unpacker = _Unpacker(kind, block_bytes)
    for block in blocks:
        gathered = bytearray()
        for start in range(0, len(block), _SLICE_BYTES):
            for piece in unpacker.feed(block[start : start + _SLICE_BYTES]):
                gathered += piece
                if len(gathered) >= block_bytes:
                    yield bytes(gathered)
                    gathered.clear()
        yield bytes(gathered)
    unpacker.finish()


class _Unpacker:
    def __init__(self, kind: Compression, piece_bytes: int) -> None:
        self._kind = kind
        self._piece_bytes = piece_bytes
        self._head = b""
        try:
            self._member, self._error = kind.start()
        except (ImportError, StoreError) as error:
            raise UnpackError(f"this Python cannot unpack {kind.name}: {error}") from None

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._head = self._head or data
        while True:
            if self._member.eof:
                if not (data := data.lstrip(b"\0") if self._kind.padded else data):
                    return
                self._member, _ = self._kind.start()
            try:
                piece = self._member.decompress(data, self._piece_bytes)
            except self._error as error:
                raise self._refusal(f"cannot be unpacked ({error})") from None
            yield piece
            if self._member.eof:
                data = self._member.unused_data
            else:
                # zlib hands back the input that it has not used, and the others keep it.
                data = getattr(self._member, "unconsumed_tail", b"")
                if not data and not piece:
                    return

    def finish(self) -> None:
        if not self._member.eof:
            raise self._refusal("is cut short")

    def _refusal(self, problem: str) -> UnpackError:
        name = self._kind.name
        if not self._head:
            return UnpackError(f"it is empty, which no whole {name} file is")
        if re.match(self._kind.magic, self._head):
            return UnpackError(f"its {name} data {problem}")
        check_not_packed(self._head)
        return UnpackError(f"its name says {name}, but it is not {name} data")
