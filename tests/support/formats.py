"""Verbs for logs of an older or a newer format than this kvlog's own."""

import contextlib
import json
import struct
import sys
import tarfile
from pathlib import Path

import msgspec
import pytest
import xxhash

from kvlog_store.format.frames import Frame
from kvlog_store.locations import open_store
from tests.support.processes import running


@contextlib.contextmanager
def opened(location, name="log", *, create=None, read_only=False):
    """A `LogStore` of its own."""
    with (
        contextlib.closing(open_store(location, read_only=read_only)) as store,
        contextlib.closing(store.open_log(name, create, store.timeouts)) as log,
    ):
        yield log


def unpack(sample, folder):
    """The location in one of the archives of `tests/data`."""
    with tarfile.open(Path(__file__).parents[1] / f"data/{sample}.tar.gz") as tar:
        tar.extractall(folder, filter="data")
    return folder / "data"


@contextlib.contextmanager
def open_in_older_release(log_folder, lock="flock"):
    """A process that holds what those releases hold. Only the second ever locks a byte."""
    code = """
        import fcntl, struct, xxhash
        folder, lock = sys.argv[1:]
        if lock == "flock":
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        else:
            location, entry = os.path.split(folder)
            at = xxhash.xxh3_64_intdigest(entry.encode(), os.stat(folder + "/live").st_ino) >> 2
            byte = struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, at, 1, 0)
            fcntl.fcntl(os.open(location, os.O_RDONLY), 37, byte)  # F_OFD_SETLK
        print("open", flush=True)
        input()
    """
    if lock == "byte" and sys.platform != "linux":
        pytest.skip("an opening locks a byte only on Linux")
    with running(code, log_folder, lock) as process:
        assert process.stdout.readline() == "open\n"
        yield


def identity_of(location, name="log"):
    with opened(location, name, read_only=True) as log:
        return log.identity


def edit_settings(log_folder, options=(), **fields):
    """Change `log.json` as a newer kvlog would, with a right checksum."""
    path = log_folder / "log.json"
    stored = json.loads(path.read_bytes()) | fields
    stored["options"].update(options)
    del stored["checksum"]
    checksum = xxhash.xxh3_64_hexdigest(msgspec.json.encode(stored, order="sorted"))
    path.write_text(json.dumps({**stored, "checksum": checksum}))


def frame_with_a_newer_flag(timestamp_us=0):
    return Frame(1, timestamp_us, struct.pack("<BII", 0xC1, 1 << 20, 1) + b"anything at all")


def frame_with_a_newer_column(timestamp_us=0):
    columns = ["sender", 0, [b"content"], None, 1, None, None, ["newer"]]
    return Frame(1, timestamp_us, msgspec.msgpack.encode(columns))
