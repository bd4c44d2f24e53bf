"""Writes messages of every kind into a folder, with all that is random or timed held still."""

import datetime
import os
import random
import sys

import freezegun

import kvlog
from kvlog_store.build import COMPILED

NOON = datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)
SIZES = [0, 1, 31, 32, 100, 255, 256, 513, 4000, 4047, 4048, 4049, 8200, 65535, 65536, 300_000]


def fill(log, chance, clock):
    def content():
        return chance.randbytes(chance.choice(SIZES) if chance.random() < 0.1 else 100)

    for step in range(60):
        clock.tick(chance.choice([-1, 0, 2]))
        key = chance.choice([None, b"", "key", f"key {step}"])
        log.add(content(), key).result()
        for number in range(chance.choice([1, 20, 200])):
            log.add(content(), key if step % 2 else f"key {number}")
        log.flush()
        log.add_many([bytes([step]) * chance.choice(SIZES[:7])] * 40 * step, key).result()
        log.add(content(), key, headers={"step": str(step)}, event_time=NOON)
        log.add(content(), key, headers=[("a", b"\xff"), ("a", None)], idempotency_key=str(step))
        log.delete(f"key {step}")
        with log.transaction(key, partition=0) as transaction:
            transaction.add(content())
            transaction.add(content(), headers={"last": "yes"})


def main(folder):
    chance = random.Random(1)
    os.urandom = random.Random(2).randbytes
    # Only a caller sends a batch, so each holds the same messages in every run.
    options = {"durable": False, "send_delay": 3600, "send_batch_size": 100_000}
    with freezegun.freeze_time(NOON) as clock, kvlog.LogManager(f"{folder}/logs") as manager:
        fill(manager.open_log("one", **options), chance, clock)
        fill(manager.open_log("many", partitions=3, buckets=2, **options), chance, clock)
        fill(manager.open_log("packed", compression="zstd", **options), chance, clock)
    with kvlog.DiskQueue(f"{folder}/queue") as queue:
        for _ in range(500):
            queue.enqueue(chance.randbytes(chance.choice(SIZES[:10])))
            if chance.random() < 0.3:
                queue.dequeue()
    print(COMPILED)


if __name__ == "__main__":
    main(sys.argv[1])
