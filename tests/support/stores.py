"""A small vocabulary for tests of the Store protocol."""

import contextlib

from kvlog_store.locations import open_store
from kvlog_store.protocol import AppendRequest
from kvlog_store.records import LogIdentity, StoredOptions


def append_to(log, lane, frames, expected_end=None):
    """Store frames in one lane, and return their offsets or raise the request's error."""
    [result] = log.append([AppendRequest(lane, frames, expected_end)])
    return result.confirmed()


def store_of(log):
    """The `LogStore` behind a `Log` of either API."""
    return log._handle.use().store


def create_format_1(location, name, **options):
    with contextlib.closing(open_store(location, read_only=False)) as store:
        store.open_log(name, StoredOptions(**options), store.timeouts, LogIdentity()).close()
