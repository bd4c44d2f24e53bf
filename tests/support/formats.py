"""Verbs for logs of an older or a newer format than this kvlog's own."""

import contextlib
import json
import struct

import msgspec
import xxhash

from kvlog_store.format.frames import Frame
from kvlog_store.locations import open_store
from kvlog_store.records import LogIdentity, StoredOptions


@contextlib.contextmanager
def opened(location, name="log", *, create=None, identity=None, read_only=False):
    """A `LogStore` of its own."""
    with (
        contextlib.closing(open_store(location, read_only=read_only)) as store,
        contextlib.closing(store.open_log(name, create, store.timeouts, identity)) as log,
    ):
        yield log


def create_format_1(location, name="log", **options):
    with opened(location, name, create=StoredOptions(**options), identity=LogIdentity()):
        pass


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
