"""kvlog and the bare loop, behind the face that every contender has."""

import itertools
import os
from typing import ClassVar

from benchmarks.data import batched
from kvlog import DiskQueue, LogManager

BUFFERED = {"send_delay": 0.005}


class Store:
    """Made with `(path, durable)`. `write_each` and `write_batches` return once all is confirmed.

    They take what `prepare_each` and `prepare_batches` made before the clock started. `scan` gives
    every content as bytes, in order.
    """

    def prepare_each(self, contents):
        return contents

    def prepare_batches(self, contents, size):
        return batched(self.prepare_each(contents), size)

    def sequences(self, contents):
        """The parts of one writer's contents that each keep their order."""
        return [contents]

    def close(self):
        self.db.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Kvlog(Store):
    """Waits for each call's confirmation before the next."""

    options: ClassVar = {}

    def __init__(self, path, durable, **options):
        self.db = LogManager(path)
        self.log = self.db.open_log("bench", durable=durable, **self.options, **options)

    def write_each(self, contents):
        add = self.log.add
        for content in contents:
            add(content).result()

    def write_batches(self, batches):
        for batch in batches:
            self.log.add_many(batch).result()

    def scan(self):
        return itertools.chain.from_iterable(batch.contents for batch in self.log.read_batches())

    def write_pairs(self, pairs):
        for key, content in pairs:
            self.log.add(content, key)
        self.log.flush()

    def scan_pairs(self):
        return ((each.key, each.content) for batch in self.log.read_batches() for each in batch)

    def visit_pairs(self):
        """Read each key and content in a loop, as a program would, and return the last."""
        for batch in self.log.read_batches():
            for message in batch:
                key, content = message.key, message.content
        return key, content


class KvlogPartitioned(Kvlog):
    """A message's key is its first byte."""

    options: ClassVar = {"partitions": 16}

    def write_each(self, contents):
        add = self.log.add
        for content in contents:
            add(content, content[:1]).result()

    def sequences(self, contents):
        by_key = {}
        for content in contents:
            by_key.setdefault(content[:1], []).append(content)
        return list(by_key.values())


class KvlogUnwaited(Kvlog):
    """Waits once, at the end."""

    def write_each(self, contents):
        add = self.log.add
        for content in contents:
            add(content)
        self.log.flush()


class KvlogBuffered(KvlogUnwaited):
    options = BUFFERED


class KvlogImmediate(KvlogUnwaited):
    options: ClassVar = {"send_delay": 0}


class KvlogQueue(Store):
    def __init__(self, path, durable):
        assert not durable
        self.db = DiskQueue(path)

    def write_each(self, contents):
        enqueue = self.db.enqueue
        for content in contents:
            enqueue(content)

    def write_batches(self, batches):
        for batch in batches:
            self.db.enqueue_many(batch)

    def scan(self):
        return iter(self.db.dequeue, None)


class KvlogQueueMany(KvlogQueue):
    def scan(self):
        return itertools.chain.from_iterable(iter(lambda: self.db.dequeue_many(1000), []))


class Bare(Store):
    """No framing, checksum or lock, so it has to be told the size of a message."""

    def __init__(self, path, durable, size=100):
        self.db = open(path, "a+b")  # noqa: SIM115
        self.durable, self.size = durable, size

    def prepare_batches(self, contents, size):
        return [b"".join(batch) for batch in batched(contents, size)]

    def write_each(self, blocks):
        fd, durable = self.db.fileno(), self.durable
        for block in blocks:
            os.write(fd, block)
            if durable:
                os.fdatasync(fd)

    write_batches = write_each

    def scan(self):
        self.db.seek(0)
        return iter(lambda: self.db.read(self.size), b"")
