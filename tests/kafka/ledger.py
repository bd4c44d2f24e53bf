"""Kills `kvlog serve` and its group's members under load, and compares the log with ledgers.

Two idempotent producers, of confluent-kafka and of kafka-python, write down each confirmation. Each
member writes down what it has read before it commits. `make kafka-ledger` runs this.
"""

import argparse
import collections
import contextlib
import itertools
import random
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import confluent_kafka

import kvlog
from tests.kafka.server import ServerProcess
from tests.support.waiting import wait_for

TOPIC, GROUP, PARTITIONS, MEMBERS = "ledger", "readers", 4, 2
QUICK = {"reconnect.backoff.ms": 10, "reconnect.backoff.max.ms": 50, "log_level": 0}
QUICK |= {"retry.backoff.ms": 10, "retry.backoff.max.ms": 50}


def values(name):
    """Until a line comes on standard input."""
    for number in itertools.count():
        if number % 50 == 0 and select.select([sys.stdin], [], [], 0.005)[0]:
            print(number)
            return
        yield number % PARTITIONS, b"%b:%d" % (name, number)


def produce_with_librdkafka(address, ledger):
    def confirmed(error, message):
        if error is None:
            ledger.write(b"%d %d %b\n" % (message.partition(), message.offset(), message.value()))

    settings = {"bootstrap.servers": address, "enable.idempotence": True, "linger.ms": 1}
    producer = confluent_kafka.Producer(QUICK | settings | {"batch.num.messages": 200})
    for partition, value in values(b"librdkafka"):
        producer.produce(TOPIC, value, partition=partition, on_delivery=confirmed)
        producer.poll(0)
        while len(producer) > 3000:
            producer.poll(0.01)
    producer.flush()


def produce_with_kafka_python(address, ledger):
    import kafka

    def confirm(value, future):
        place = future.get(300)
        ledger.write(b"%d %d %b\n" % (place.partition, place.offset, value))

    options = {"reconnect_backoff_ms": 10, "reconnect_backoff_max_ms": 50, "retry_backoff_ms": 10}
    options |= {"batch_size": 2000, "compression_type": "gzip", "enable_idempotence": True}
    with kafka.KafkaProducer(bootstrap_servers=address, **options) as producer:
        sent = collections.deque()
        for partition, value in values(b"kafka-python"):
            sent.append((value, producer.send(TOPIC, value, partition=partition)))
            if len(sent) > 500:
                confirm(*sent.popleft())
        for each in sent:
            confirm(*each)


def read(address, ledger):
    settings = {"bootstrap.servers": address, "group.id": GROUP, "auto.offset.reset": "earliest"}
    settings |= {"session.timeout.ms": 1000, "heartbeat.interval.ms": 100, "fetch.wait.max.ms": 50}
    settings |= {"enable.auto.offset.store": False, "auto.commit.interval.ms": 50}
    consumer = confluent_kafka.Consumer(QUICK | settings)
    consumer.subscribe([TOPIC])
    while not select.select([sys.stdin], [], [], 0)[0]:
        got = [each for each in consumer.consume(1000, 0.05) if not each.error()]
        ledger.writelines(b"%d %d %b\n" % (m.partition(), m.offset(), m.value()) for m in got)
        ledger.flush()
        for last in {each.partition(): each for each in got}.values():
            with contextlib.suppress(confluent_kafka.KafkaException):  # it is another's by now
                consumer.store_offsets(last)


ROLES = {role.__name__: role for role in (produce_with_librdkafka, produce_with_kafka_python, read)}


def entries(paths):
    """A killed member's last line may be unfinished."""
    lines = (line for path in paths for line in path.read_bytes().split(b"\n")[:-1])
    return [(int(lane), int(at), value) for lane, at, value in map(bytes.split, lines)]


def compare(sent, stored, confirmed, consumed):
    """Each fault, and how often it has come. All but `sent` are partitions, offsets and values."""
    last, reordered = {}, 0
    for lane, _, value in sorted(stored):
        producer, number = value.split(b":")
        reordered += int(number) < last.get((lane, producer), 0)
        last[lane, producer] = int(number)
    return {
        "never confirmed": sent - len(confirmed),
        "confirmed and lost": len(set(confirmed) - set(stored)),
        "stored twice": len(stored) - len({value for *_, value in stored}),
        "out of order": reordered,
        "skipped by the group": len(set(stored) - set(consumed)),
        "read and not stored": len(set(consumed) - set(stored)),
    }


def run(folder, kills, seed, location=None):
    """Kills the server, and a member, that often each. Returns the records and the faults."""
    chance, numbers, location = random.Random(seed), itertools.count(), location or folder / "data"
    with contextlib.ExitStack() as running:

        def start(role):
            ledger = folder / f"{role.__name__}-{next(numbers)}"
            command = [sys.executable, "-m", __spec__.name, "--role", role.__name__]
            process = subprocess.Popen(
                [*command, server.address, ledger],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            running.enter_context(process)
            running.callback(process.kill)
            return process

        def progress():
            assert all(each.poll() is None for each in producers + members), "a client has ended"
            status = log.status()
            marker = status.markers.get(GROUP)
            return status.appended, sum(lane.handled for lane in marker.lanes) if marker else 0

        def wait_for_load():
            appended, handled = progress()
            wait_for(lambda: (now := progress())[0] > appended + 3000 and now[1] > handled, 120)
            time.sleep(chance.uniform(0, 0.02))

        with kvlog.LogManager(location) as manager:
            manager.open_log(TOPIC, partitions=PARTITIONS, timeslice=5)
        log = running.enter_context(kvlog.LogManager(location, read_only=True)).open_log(TOPIC)
        server = running.enter_context(ServerProcess(location, stderr=subprocess.DEVNULL))
        producers = [start(produce_with_librdkafka), start(produce_with_kafka_python)]
        members = [start(read) for _ in range(MEMBERS)]
        for kill in range(kills):
            wait_for_load()
            members.pop(chance.randrange(MEMBERS)).kill()
            members.append(start(read))
            if (
                chance.random() < 0.3
            ):  # the group gets over it by itself, before the server goes too
                wait_for_load()
            with kvlog.LogManager(location) as beside:
                if (
                    kill % 2
                ):  # with the log open elsewhere, no recovery runs when the server is back
                    beside.open_log(TOPIC)
                server.restart()
                wait_for_load()
        sent = sum(int(each.communicate(b"stop\n", 300)[0]) for each in producers)
        wait_for(lambda: log.status().markers[GROUP].lag == 0, 120)
        assert server.stop() == 0
        stored = [(each.lane, each.offset, each.content) for each in log.read()]
    faults = compare(sent, stored, entries(folder.glob("produce*")), entries(folder.glob("read-*")))
    return len(stored), faults | {"damage": len(kvlog.verify(location).damage)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kafka.ledger", description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="of each kind (%(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--location", help="an empty one; by default a temporary folder")
    parser.add_argument("--role", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        role, address, path = options.role
        with open(path, "wb") as ledger:
            return ROLES[role](address, ledger)
    with tempfile.TemporaryDirectory(prefix="kvlog-ledger-") as folder:
        records, faults = run(Path(folder), options.kills, options.seed, options.location)
    print(f"{records:,} records, {options.kills} kills of the server and as many of members:")
    print(*(f"  {count} {fault}" for fault, count in faults.items()), sep="\n")
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())
