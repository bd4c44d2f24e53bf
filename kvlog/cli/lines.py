"""The input of `append`: files and pipes as runs of lines, in bounded memory."""

import codecs
import errno
import os
import select
import stat
from collections.abc import Generator, Iterator

from kvlog import ConfigError
from kvlog.cli import stopping
from kvlog.cli.compression import check_not_packed, compression_of, unpack
from kvlog.validation import MAX_CONTENT_BYTES
from kvlog_store.clock import Deadline

STDIN = "-"

_BLOCK_BYTES = 1024 * 1024
_GATHER_SECONDS = 0.01
"""A pipe gives 64 KiB at a time, and each commit costs a sync."""
_STOP_CHECK_SECONDS = 0.1
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_TOO_LONG = "it is longer than a message's line may be, {:,} bytes"
_CR_ALONE = "its lines end in CR alone; turn each CR into LF first, as tr(1) can"


class BadLineError(Exception):
    """The line after those that were given cannot be stored."""


def size_of(path: str) -> int | None:
    """None for a pipe or a compressed file. Raises if `path` cannot be read, and opens nothing."""
    try:
        info = os.stat(0 if path == STDIN else path)
        if stat.S_ISDIR(info.st_mode):
            raise OSError(errno.EISDIR, "it is a folder")
        if path != STDIN and not os.access(path, os.R_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise ConfigError(f"cannot read {describe(path)}: {error.strerror}") from None
    return info.st_size if stat.S_ISREG(info.st_mode) and not compression_of(path) else None


def describe(path: str) -> str:
    return "standard input" if path == STDIN else path


def runs_of_lines(
    path: str, longest: int = MAX_CONTENT_BYTES, *, linger: bool = True
) -> Generator[tuple[list[bytes], int], None, None]:
    """Lines without their endings, as soon as they are whole, and the bytes that they took.

    With `linger`, it waits a moment for a pipe to give more.
    """
    for number, text in enumerate(_whole_lines(_unpacked_blocks(path, linger), longest)):
        size = len(text)
        if number == 0:
            if text.startswith(_WIDE_MARKS):
                raise BadLineError("this is UTF-16 or UTF-32; save it as UTF-8")
            check_not_packed(text)
            if b"\n" not in text and b"\r" in text[:-1]:  # with no LF, this is the whole input
                raise BadLineError(_CR_ALONE)
            text = text.removeprefix(codecs.BOM_UTF8)
        lines = (text.replace(b"\r\n", b"\n") if b"\r" in text else text).split(b"\n")
        del text
        if not lines[-1]:
            lines.pop()
        if lines and len(lines[0]) > longest:  # the others lie within one block
            raise BadLineError(_TOO_LONG.format(longest))
        yield lines, size


def _whole_lines(blocks: Iterator[bytes], longest: int) -> Iterator[bytes]:
    started: list[bytes] = []
    started_bytes, first = 0, True
    for block in blocks:
        if end := block.rfind(b"\n") + 1:
            started.append(block[:end])
            yield _take(started)
            started_bytes, first = 0, False
        started.append(block[end:])
        started_bytes += len(block) - end
        if started_bytes > longest + len(codecs.BOM_UTF8 + b"\r"):
            cr_alone = first and any(b"\r" in piece for piece in started[:-1])
            raise BadLineError(_CR_ALONE if cr_alone else _TOO_LONG.format(longest))
    yield _take(started)


def _take(pieces: list[bytes]) -> bytes:
    whole = b"".join(pieces)
    pieces.clear()
    return whole


def _unpacked_blocks(path: str, linger: bool) -> Iterator[bytes]:
    if not (kind := compression_of(path)):
        yield from _blocks(path, linger)
        return
    # A checksum comes after the lines that it covers, and a stored line cannot be taken back.
    if os.path.isfile(path):
        for _ in unpack(_blocks(path, linger), kind, _BLOCK_BYTES):
            stopping.check()
    for block in unpack(_blocks(path, linger), kind, _BLOCK_BYTES):
        yield block
        stopping.check()


def _blocks(path: str, linger: bool) -> Iterator[bytes]:
    with open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN) as file:
        descriptor = file.fileno()
        regular = stat.S_ISREG(os.fstat(descriptor).st_mode)

        def ready(seconds: float | None) -> bool:
            return regular or bool(select.select([descriptor], [], [], seconds)[0])

        while True:
            stopping.check()  # every whole line that was taken from the input is stored by now
            if not ready(_STOP_CHECK_SECONDS):
                continue
            pieces, room, gathered = [], _BLOCK_BYTES, Deadline(_GATHER_SECONDS)
            while piece := os.read(descriptor, room):
                pieces.append(piece)
                room -= len(piece)
                if not room or gathered.passed() or not ready(gathered.left() if linger else 0):
                    break
            yield _take(pieces)
            if not piece:
                return
