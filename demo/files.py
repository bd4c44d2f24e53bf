"""The files' lines as messages, and how those that arrived compare with them."""

import argparse
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import attrs


@attrs.frozen(kw_only=True)
class Comparison:
    lost: int
    repeated: int
    wrong: int
    """Messages that are no line of any file."""

    @property
    def ok(self) -> bool:
        return not (self.lost or self.wrong)


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="by default, Python's own sources"
    )


def chosen(parser: argparse.ArgumentParser, given: list[Path]) -> tuple[list[Path], int]:
    """The files to send, and how many lines they have."""
    paths = given or standard_library()
    for path in paths:
        if not (path.is_file() and os.access(path, os.R_OK)):
            parser.error(f"{str(path)!r} is not a file that can be read")
    lines = sum(len(lines_of(path)) for path in paths)
    if lines < 2:
        parser.error("a process can be killed partway only if the files have two lines or more")
    return paths, lines


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in root.iterdir() if top.name not in ("site-packages", "dist-packages")]
    found = [*root.glob("*.py"), *(path for top in tops for path in top.rglob("*.py"))]
    return sorted(filter(Path.is_file, found))


def lines_of(path: Path) -> list[bytes]:
    lines = path.read_bytes().split(b"\n")
    return lines if lines[-1] else lines[:-1]


def numbered(file: int, first: int, lines: list[bytes]) -> list[bytes]:
    """Each message names its file and line, so that equal lines cannot stand in for each other."""
    return [b"%d:%d:%b" % (file, number, line) for number, line in enumerate(lines, first)]


def share(
    paths: list[Path], block_lines: int, producer: int, producers: int
) -> Iterator[tuple[str, list[bytes]]]:
    """A producer's keys and messages. Blocks of lines are dealt out in turn, like cards."""
    dealt = 0
    for file, path in enumerate(paths):
        lines = lines_of(path)
        for first in range(0, len(lines), block_lines):
            if dealt % producers == producer:
                yield f"{file}:{first}", numbered(file, first, lines[first : first + block_lines])
            dealt += 1


def compare(paths: list[Path], arrived: list[bytes]) -> Comparison:
    unmatched = set(arrived)
    repeated = len(arrived) - len(unmatched)
    lost = 0
    for file, path in enumerate(paths):
        expected = set(numbered(file, 0, lines_of(path)))
        lost += len(expected - unmatched)
        unmatched -= expected
    return Comparison(lost=lost, repeated=repeated, wrong=len(unmatched))
