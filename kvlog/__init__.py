"""A durable, partitioned message log: Kafka's model with SQLite's set-up."""

import importlib
from typing import TYPE_CHECKING

from kvlog.checking import RepairReport, VerifyReport, repair, verify
from kvlog.codecs import JsonCodec, MsgpackCodec, TextCodec
from kvlog.copying import CopiedLog, CopyProgress, CopyReport, copy
from kvlog.dead_letters import dead_letter_log
from kvlog.log import Log
from kvlog.manager import LogManager
from kvlog.outbox import Outbox
from kvlog.persistor import ExternalPersistor
from kvlog.retention import Trimmed
from kvlog.sending.bulk import Transaction
from kvlog.status import LaneStatus, LogStatus, MarkerLaneStatus, MarkerStatus
from kvlog_readers.callbacks import BatchReader, MessageReader
from kvlog_readers.markers import ReadMarker
from kvlog_readers.messages import Batch, Codec, Message
from kvlog_readers.subscription import Subscription
from kvlog_store.errors import (
    ConfigError,
    CorruptionError,
    IncompatibleMarkerError,
    KvlogError,
    LogClosedError,
    LogFullError,
    LogNotFoundError,
    MessageTooLargeError,
    StoreError,
)
from kvlog_store.findings import Finding, Loss, RepairedLog, VerifiedLog
from kvlog_store.queue import DiskQueue

__all__ = [
    "Batch",
    "BatchReader",
    "Codec",
    "ConfigError",
    "CopiedLog",
    "CopyProgress",
    "CopyReport",
    "CorruptionError",
    "DiskQueue",
    "ExternalPersistor",
    "Finding",
    "IncompatibleMarkerError",
    "JsonCodec",
    "KvlogError",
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
    "MsgpackCodec",
    "Outbox",
    "ReadMarker",
    "RepairReport",
    "RepairedLog",
    "StoreError",
    "Subscription",
    "TextCodec",
    "Transaction",
    "Trimmed",
    "VerifiedLog",
    "VerifyReport",
    "copy",
    "dead_letter_log",
    "repair",
    "verify",
]

if TYPE_CHECKING:
    from kvlog import aio as aio
else:

    def __getattr__(name):
        if name == "aio":  # on first use, since it loads asyncio
            return importlib.import_module("kvlog.aio")
        raise AttributeError(f"module 'kvlog' has no attribute {name!r}")
