"""Sends the lines of files through a Kafka producer to `kvlog serve`, which is killed midway.

An embedded reader and a Kafka consumer group both read them, and what each has got is compared with
the files. Exits 1 if they differ.
"""

import argparse
import contextlib
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import Consumer, Producer

from demo import files
from kvlog import LogManager, Message, ReadMarker
from tests.kafka.server import ServerProcess

TOPIC, PARTITIONS, MEMBERS = "lines", 4, 2
PATIENCE_SECONDS = 120

Arrived = dict[tuple[int, int], bytes]
"""By partition and offset. A record that is stored twice has two places."""


class Collector:
    """An embedded `MessageReader`, which reads the folder and never talks to the server."""

    def __init__(self) -> None:
        self.arrived: Arrived = {}

    def read(self, message: Message[bytes]) -> None:
        self.arrived[message.partition, message.offset] = message.content


def consume(settings: dict[str, object], arrived: Arrived, stop: threading.Event) -> None:
    group = {"group.id": "kafka-group", "auto.offset.reset": "earliest"}
    with contextlib.closing(Consumer(settings | group | {"heartbeat.interval.ms": 200})) as member:
        member.subscribe([TOPIC])
        while not stop.is_set():
            for record in member.consume(1000, 0.1):
                if not record.error():
                    arrived[record.partition(), record.offset()] = record.value()


def produce(
    settings: dict[str, object], paths: list[Path], lines: int, server: ServerProcess
) -> int:
    """Returns how many lines were confirmed."""
    errors = []
    producer = Producer(settings | {"enable.idempotence": True, "compression.type": "lz4"})
    sent = 0
    for file, path in enumerate(paths):
        for value in files.numbered(file, 0, files.lines_of(path)):
            producer.produce(TOPIC, value, str(file), on_delivery=lambda e, _: errors.append(e))
            sent += 1
            while len(producer) > 50_000 or (sent == lines // 2 and not errors):
                producer.poll(0.01)
            if sent == lines // 2:
                server.kill()
                print(f"The server is killed with SIGKILL after {sent:,} lines, and starts again.")
                server.start()
    producer.flush(PATIENCE_SECONDS)
    return errors.count(None)


def run(paths: list[Path], lines: int, folder: str) -> bool:
    embedded, group, stop = Collector(), Arrived(), threading.Event()
    with (
        LogManager(folder) as manager,
        ServerProcess(folder) as server,
        ThreadPoolExecutor() as pool,
    ):
        log = manager.open_log(TOPIC, partitions=PARTITIONS)
        print(f"kvlog serve listens at {server.address}.")
        print(f"confluent-kafka sends it {lines:,} lines of {len(paths):,} files.", flush=True)
        settings = {"bootstrap.servers": server.address, "log_level": 0}
        reader = log.register_reader(ReadMarker.from_identifier_or_start("embedded"), embedded)
        members = [pool.submit(consume, settings, group, stop) for _ in range(MEMBERS)]
        try:
            confirmed = produce(settings, paths, lines, server)
            print(f"{confirmed:,} lines are confirmed.", flush=True)
            reader.wait_until_caught_up(PATIENCE_SECONDS)
            deadline = time.monotonic() + PATIENCE_SECONDS
            while len(group) < len(embedded.arrived) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            stop.set()
        for member in members:
            member.result()
    sound = confirmed == lines
    for who, arrived in ("The embedded reader", embedded.arrived), ("The Kafka group", group):
        found = files.compare(paths, list(arrived.values()))
        print(
            f"{who}: {len(arrived):,} read, {found.lost:,} lost, {found.repeated:,} stored twice, "
            f"{found.wrong:,} wrong."
        )
        sound &= found.ok and not found.repeated
    print("Every line arrived, once." if sound else "FAILED: this is not what the files hold.")
    return sound


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m demo.kafka", description=__doc__)
    files.add_argument(parser)
    paths, lines = files.chosen(parser, parser.parse_args().files)
    if any(len(line) > 900_000 for path in paths for line in files.lines_of(path)):
        parser.error(
            "a line has over 900,000 bytes, which is too much for a Kafka client's defaults"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="kvlog-demo-") as folder:
            return 0 if run(paths, lines, folder) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
