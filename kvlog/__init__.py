"""A durable, partitioned message log: Kafka's model with SQLite's set-up."""

import importlib
from typing import TYPE_CHECKING

from kvlog.admin.family import dead_letter_log
from kvlog.codecs import JsonCodec, MsgpackCodec, TextCodec
from kvlog.log import Log
from kvlog.manager import LogManager
from kvlog.persistor import ExternalPersistor
from kvlog.producer.bulk import Transaction
from kvlog.retention import Trimmed
from kvlog.status import LaneStatus, LogStatus, MarkerLaneStatus, MarkerStatus, StuckMessage
from kvlog_readers.callbacks import BatchReader, MessageReader, Retry
from kvlog_readers.consumer import Consumer
from kvlog_readers.cursors import Cursor
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Codec, Message
from kvlog_readers.subscription import Subscription
from kvlog_store.errors import (
    ConfigError,
    ConflictError,
    CorruptionError,
    IncompatibleMarkerError,
    KvlogError,
    LaneLostError,
    LogClosedError,
    LogFullError,
    LogNotFoundError,
    MessageTooLargeError,
    MissedDeletionsError,
    StoreError,
    UnsupportedFormatError,
)

__all__ = [
    "Batch",
    "BatchReader",
    "Codec",
    "ConfigError",
    "ConflictError",
    "Consumer",
    "CopiedLog",
    "CopyProgress",
    "CopyReport",
    "CorruptionError",
    "Cursor",
    "DiskQueue",
    "ExternalPersistor",
    "Finding",
    "IncompatibleMarkerError",
    "JsonCodec",
    "KvlogError",
    "LaneLostError",
    "LaneStatus",
    "Log",
    "LogClosedError",
    "LogFullError",
    "LogManager",
    "LogNotFoundError",
    "LogStatus",
    "Loss",
    "MarkerLaneStatus",
    "MarkerStatus",
    "Message",
    "MessageReader",
    "MessageTooLargeError",
    "MissedDeletionsError",
    "MsgpackCodec",
    "Outbox",
    "ReadMarker",
    "RepairReport",
    "RepairedLog",
    "Retry",
    "StoreError",
    "StuckMessage",
    "Subscription",
    "TextCodec",
    "Transaction",
    "Trimmed",
    "UnsupportedFormatError",
    "VerifiedLog",
    "VerifyReport",
    "copy",
    "dead_letter_log",
    "repair",
    "verify",
]

if TYPE_CHECKING:
    from kvlog import aio as aio
    from kvlog import logging as logging
    from kvlog.admin.verification import RepairReport, VerifyReport, repair, verify
    from kvlog.copying import CopiedLog, CopyProgress, CopyReport, copy
    from kvlog.outbox import Outbox
    from kvlog_store.findings import Finding, Loss, RepairedLog, VerifiedLog
    from kvlog_store.queue import DiskQueue
else:
    # Loaded on first use, to keep `import kvlog` short.
    _LATER = {
        "kvlog.admin.verification": ("RepairReport", "VerifyReport", "repair", "verify"),
        "kvlog.copying": ("CopiedLog", "CopyProgress", "CopyReport", "copy"),
        "kvlog.outbox": ("Outbox",),
        "kvlog_store.findings": ("Finding", "Loss", "RepairedLog", "VerifiedLog"),
        "kvlog_store.queue": ("DiskQueue",),
    }

    def __getattr__(name):
        if name in ("aio", "logging"):
            return importlib.import_module(f"kvlog.{name}")
        for module, names in _LATER.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(module), name))
        raise AttributeError(f"module 'kvlog' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
