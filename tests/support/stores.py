"""A small vocabulary for tests of the Store protocol."""

from kvlog_store.folder.log import FolderLog
from kvlog_store.protocol import AppendRequest, Save


def append_to(log, lane, frames, expected_end=None):
    """Store frames in one lane, and return their offsets or raise the request's error."""
    [result] = log.append([AppendRequest(lane, frames, expected_end)])
    return result.confirmed()


def append_to_files(log, lane, frames):
    """Store frames in a folder as a large commit does: as they are, and past the journal."""
    log.lanes.change(log.lanes.checkpointer.write, AppendRequest(lane, frames), [], True)


def store_of(log):
    """The `LogStore` behind a `Log` of either API."""
    return log._handle.use().store


def checkpoint(log):
    """Move what a folder's journal has into the page files. It takes a `Log` or a `LogStore`."""
    store = store_of(log) if hasattr(log, "_handle") else log
    if isinstance(store, FolderLog):
        store.lanes.change(store.lanes.checkpointer.checkpoint)


def saves(markers, lease, progress):
    """Save one lane. False if it has a new owner."""
    return not markers.save([Save(lease, progress)])
