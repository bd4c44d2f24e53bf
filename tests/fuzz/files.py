"""Targets that damage real files, and use them through the public API."""

import contextlib
import functools
import logging
import tempfile
from pathlib import Path
from unittest import mock

import kvlog
from kvlog_store.folder.damage.salvage import Salvage
from kvlog_store.format import fragments
from kvlog_store.format.pages import EMPTY_PAGE, MAPPED_BYTES
from kvlog_store.fs import disk
from tests.fuzz.edits import edited, scripts
from tests.fuzz.formats import FRAMES, HEADER
from tests.fuzz.registry import target

CONTENTS = [bytes([n]) * size for n, size in enumerate([5, 100, 100, 9000, 0, 300] * 3)]


@contextlib.contextmanager
def scratch():
    """A folder in which nothing is synced or logged."""
    with (
        tempfile.TemporaryDirectory(prefix="kvlog-fuzz-") as folder,
        mock.patch.object(disk, "_flush"),
        mock.patch.object(logging.getLogger("kvlog"), "disabled", True),
    ):
        yield Path(folder)


@functools.cache
def queue_samples():
    """Open and closed."""
    with scratch() as folder:
        with kvlog.DiskQueue(folder / "queue") as queue:
            queue.enqueue_many([content[:3000] for content in CONTENTS[:12]])
            queue.sync()
            queue.enqueue(queue.dequeue())
            in_use = (folder / "queue").read_bytes()
        return in_use, (folder / "queue").read_bytes()


@target(scripts)
def queue_files(data):
    with scratch() as folder, contextlib.suppress(kvlog.KvlogError):
        (folder / "queue").write_bytes(edited(queue_samples()[sum(data[:1]) % 2], data[1:]))
        with kvlog.DiskQueue(folder / "queue") as queue:
            assert queue.peek() == queue.dequeue()
            assert len(queue) >= 0
            queue.enqueue(b"last")
            assert queue.dequeue_many(10_000)[-1] == b"last"


@target(scripts)
def salvage(data):
    sound, _ = fragments.pack(bytearray(EMPTY_PAGE), HEADER.start, FRAMES * 8)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(MAPPED_BYTES) + edited(sound, data[1:]))
        for saved in Salvage(file.fileno()).frames(0, None):
            assert saved.frame.body in [frame.body for frame in FRAMES]


@functools.cache
def log_sample():
    """The files of a log with two lanes, holes, a marker, an index and entries in its journal."""
    with scratch() as folder:
        with kvlog.LogManager(folder) as manager:
            log = manager.open_log("log", partitions=2, send_delay=0)
            for n, content in enumerate(CONTENTS):
                log.add(content, f"key {n % 5}", headers={"n": str(n)} if n % 4 else None)
            log.drain(kvlog.ReadMarker.from_identifier_or_start("marker"), lambda message: None)
            log.erase("key 0")
            log.get("key 1")
            for content in CONTENTS[:3]:
                log.add(content, "key 1")
            paths = sorted(path for path in (folder / "log.kvlog").rglob("*") if path.is_file())
            files = [(path.relative_to(folder), path.read_bytes()) for path in paths]
        return [(name, data) for name, data in files if data]


def _log_seeds():
    return [bytes([n]) + script[1:] for n in range(len(log_sample())) for script in scripts()[1:3]]


@target(_log_seeds)
def log_folders(data):
    """One file is damaged. No message is invented, and a repair leaves a sound log."""
    sample = log_sample()
    with scratch() as folder:
        for n, (name, sound) in enumerate(sample):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            damaged = n == sum(data[:1]) % len(sample)
            (folder / name).write_bytes(edited(sound, data[1:]) if damaged else sound)
        with contextlib.suppress(kvlog.KvlogError):
            kvlog.verify(folder)
            with kvlog.LogManager(folder) as manager:
                log = manager.open_log("log")
                for message in [*log.read(key="key 1"), *log.read()]:
                    assert message.content in CONTENTS
                log.status()
        with contextlib.suppress(kvlog.UnsupportedFormatError):
            kvlog.repair(folder)
            assert kvlog.verify(folder).ok
