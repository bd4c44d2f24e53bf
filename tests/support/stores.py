"""A small vocabulary for tests of the Store protocol."""

from kvlog_store.protocol import AppendRequest


def append_to(log, lane, frames, expected_end=None):
    """Store frames in one lane, and return their offsets or raise the request's error."""
    [result] = log.append([AppendRequest(lane, frames, expected_end)])
    return result.confirmed()


def store_of(log):
    """The `LogStore` behind a `Log` of either API."""
    return log._handle.use().store
