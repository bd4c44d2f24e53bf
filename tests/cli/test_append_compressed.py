import bz2
import gzip
import io
import lzma
import os
import random
import sys
import tarfile
import tracemalloc
import zipfile

import pytest

from kvlog.cli import compression, lines
from tests.cli.verbs import finish, stored
from tests.support.logs import numbered

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def zstd_with_checksum(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


PACK = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd_with_checksum}
NAME = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd"}
each_suffix = pytest.mark.parametrize("suffix", PACK)


def lines_of(file):
    return [line for run, _ in lines.runs_of_lines(str(file)) for line in run]


@each_suffix
def test_it_is_unpacked_by_its_suffix(spawn, folder, file_of, suffix):
    sent = numbered(1000)
    file = file_of(PACK[suffix](b"\r\n".join(sent)), f"input.{suffix.upper()}")
    finish(spawn("append", folder, "log", file))
    assert stored(folder) == sent


@each_suffix
@pytest.mark.parametrize("block_bytes", [1, 7, 1 << 20])
def test_every_member_is_read(file_of, monkeypatch, suffix, block_bytes):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", block_bytes)
    padding = bytes(8) if suffix in ("gz", "xz") else b""
    parts = b"a\nb", b"", b"c\n" + b"d" * 500, b"\n"
    file = file_of(b"".join(PACK[suffix](part) + padding for part in parts), f"input.{suffix}")
    assert lines_of(file) == [b"a", b"bc", b"d" * 500]


def test_zstds_skippable_frames_are_skipped(file_of):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0note"
    assert lines_of(file_of((skippable + zstd.compress(b"a\n")) * 2, "input.zst")) == [b"a", b"a"]


@each_suffix
def test_no_cut_or_changed_byte_gives_other_lines(file_of, suffix):
    first, second = PACK[suffix](b"one\ntwo\n"), PACK[suffix](b"three\n")
    whole = first + second
    for at in range(len(whole)):
        if at != len(first):
            with pytest.raises(compression.UnpackError):
                lines_of(file_of(whole[:at], f"input.{suffix}"))
        changed = whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]
        try:
            found = lines_of(file_of(changed, f"input.{suffix}"))
        except compression.UnpackError:
            continue
        assert found == [b"one", b"two", b"three"]  # such as a change to gzip's time


@each_suffix
def test_a_bad_file_is_named_and_none_of_it_is_stored(cli, folder, file_of, monkeypatch, suffix):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 100)
    whole = PACK[suffix](random.Random(0).randbytes(2000).hex("\n", 4).encode())
    other = "xz" if suffix == "gz" else "gz"
    for data, cause in [
        (whole + whole[:-1], f"its {NAME[suffix]} data is cut short"),
        (whole + b"some more lines\n", f"its {NAME[suffix]} data cannot be unpacked"),
        (b"plain\n", f"it is not {NAME[suffix]} data"),
        (PACK[other](b"a\n"), f"this is {NAME[other]} data"),
        (PACK[suffix](whole), f"this is {NAME[suffix]} data"),
        (b"", "it is empty"),
    ]:
        file = file_of(data, f"input.{suffix}")
        assert cause in cli("append", folder, "log", file, status=1).complaint
    assert not folder.exists()


@each_suffix
def test_without_its_suffix_it_is_refused_by_name(cli, spawn, folder, file_of, suffix):
    data, hint = PACK[suffix](b"a\n"), f"pipe it through '{NAME[suffix]} -dc'"
    assert hint in cli("append", folder, "log", file_of(data), status=1).complaint
    assert hint in finish(spawn("append", folder, "log"), 1, input=data).complaint
    assert not folder.exists()


def test_archives_of_files_are_refused_by_name(cli, folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "a\n")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"), io.BytesIO())
    for name, cause in ("a.zip", "a zip archive"), ("a.tar.gz", "a tar archive"):
        assert cause in cli("append", folder, "log", tmp_path / name, status=1).complaint


def test_text_that_starts_like_an_archive_is_text(file_of):
    assert lines_of(file_of(b"BZh9 PK\nustar")) == [b"BZh9 PK", b"ustar"]


def test_a_named_pipe_is_read_once(spawn, folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.gz")
    process = spawn("append", folder, "log", pipe)
    pipe.write_bytes(gzip.compress(b"a\nb\n"))
    finish(process)
    assert stored(folder) == [b"a", b"b"]


@each_suffix
def test_memory_does_not_follow_the_unpacked_size(file_of, monkeypatch, suffix):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 1 << 16)
    pack = {**PACK, "xz": lambda data: lzma.compress(data, preset=0)}[suffix]
    file = file_of(pack((b"x" * 1023 + b"\n") * 8192), f"input.{suffix}")
    tracemalloc.start()
    try:
        assert sum(len(run) for run, _ in lines.runs_of_lines(str(file))) == 8192
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
