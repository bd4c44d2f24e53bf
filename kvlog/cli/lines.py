"""The input of `append`: files and pipes as runs of lines, in bounded memory."""

import codecs
import errno
import io
import itertools
import os
import re
import select
import stat
from collections.abc import Generator, Iterator

from kvlog import ConfigError
from kvlog.cli import stopping
from kvlog.cli.compression import check_not_packed, compression_of, unpack
from kvlog.cli.csv_rows import QuoteError, has_cr_between_rows, rows_of
from kvlog.validation import MAX_CONTENT_BYTES
from kvlog_store.clock import Deadline

STDIN = "-"

_BLOCK_BYTES = 1024 * 1024
_GATHER_SECONDS = 0.01
"""A pipe gives 64 KiB at a time, and each commit costs a sync."""
_STOP_CHECK_SECONDS = 0.1
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_HEAD_BYTES = 16 * 1024
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ud800-\udfff]")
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


def is_table(path: str) -> bool:
    name = os.path.splitext(path)[0] if compression_of(path) else path
    return name.lower().endswith((".csv", ".tsv"))


def runs_of_lines(
    path: str, longest: int = MAX_CONTENT_BYTES, *, linger: bool = True, table: bool = False
) -> Generator[tuple[list[bytes], int], None, None]:
    """Lines without their endings, as soon as they are whole, and about the bytes that they took.

    With `linger`, it waits a moment for a pipe to give more. In a `table`, a line break between
    quotes stays in its row.
    """
    # A checksum comes after the lines that it covers, and a stored line cannot be taken back.
    if compression_of(path) and os.path.isfile(path):
        good = 0
        try:
            for run in _runs(path, longest, linger, table):
                good += lines_in(run) if table else len(run)
        except BadLineError as error:
            where = f"the file is checked first, and line {good + 1} is refused: " if good else ""
            raise BadLineError(f"{where}{error}") from None
    for run in _runs(path, longest, linger, table):
        yield run, sum(map(len, run)) + len(run)


def lines_in(rows: list[bytes]) -> int:
    return len(rows) + sum(row.count(b"\n") for row in rows)


def _runs(path: str, longest: int, linger: bool, table: bool) -> Iterator[list[bytes]]:
    blocks = _blocks(path, linger)
    if kind := compression_of(path):
        blocks = unpack(blocks, kind, _BLOCK_BYTES)
    runs = _split(_after_checked_head(blocks, table), longest, keep_cr=table)
    try:
        yield from map(_without_cr, rows_of(runs, longest)) if table else runs
    except QuoteError as error:
        raise BadLineError(error) from None


def _after_checked_head(blocks: Iterator[bytes], table: bool) -> Iterator[bytes]:
    head = b""
    for block in blocks:
        head += block
        if b"\n" in block or len(head) >= _HEAD_BYTES:
            break
    check_not_packed(head)
    if head.startswith(_WIDE_MARKS) or _is_wide(head[:_HEAD_BYTES]):
        raise BadLineError("this is UTF-16 or UTF-32; save it as UTF-8, as iconv(1) can")
    head = head.removeprefix(codecs.BOM_UTF8)
    if table and has_cr_between_rows(head.partition(b"\n")[0]):  # an LF between quotes hides it
        raise BadLineError(_CR_ALONE)
    return itertools.chain([head], blocks)


def _is_wide(head: bytes) -> bool:
    """Without a mark. A line may be binary, so a zero byte alone proves nothing."""
    if b"\0" not in head:
        return False
    is_narrow = not _CONTROL.search(head.replace(b"\0", b"").decode(errors="surrogateescape"))
    for encoding in "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be":
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head)
        except UnicodeDecodeError:
            continue
        if len(text) > 1 and not _CONTROL.search(text):
            mostly_ascii = 2 * len(text.encode("ascii", "ignore")) > len(text)
            if mostly_ascii or (not is_narrow and ("\n" in text or " " in text)):
                return True
    return False


def _split(blocks: Iterator[bytes], longest: int, *, keep_cr: bool) -> Iterator[list[bytes]]:
    """Only a run's first line can be longer than a block."""
    started, first = io.BytesIO(), True  # unlike a join, it gives its bytes without a copy
    for block in blocks:
        stopping.check()
        lines = block.split(b"\n")
        started.write(lines[0])
        if started.tell() > longest and started.getvalue()[longest:] != b"\r":
            cr_alone = first and started.getvalue().find(b"\r", 0, longest) >= 0
            raise BadLineError(_CR_ALONE if cr_alone else _TOO_LONG.format(longest))
        if len(lines) > 1:
            lines[0], started, first = started.getvalue(), io.BytesIO(), False
            started.write(lines.pop())
            has_cr = lines[0].endswith(b"\r") or b"\r" in block
            yield _without_cr(lines) if has_cr and not keep_cr else lines
    if last := started.getvalue():
        if first and last.find(b"\r", 0, -1) >= 0:
            raise BadLineError(_CR_ALONE)
        if len(last) > longest:
            raise BadLineError(_TOO_LONG.format(longest))
        yield [last]


def _without_cr(lines: list[bytes]) -> list[bytes]:
    return [line.removesuffix(b"\r") for line in lines]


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
            yield b"".join(pieces)
            if not piece:
                return
