"""`DiskQueue`: a plain FIFO on one page file."""

from kvlog_store.queue.handle import DiskQueue

__all__ = ["DiskQueue"]
