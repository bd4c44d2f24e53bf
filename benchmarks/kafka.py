"""Measure `kvlog serve` beside librdkafka's mock broker, and with idle consumers."""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks import machine
from kvlog_store.build import COMPILED
from tests.kafka.server import ServerProcess
from tests.support.waiting import wait_for

PARTITIONS = 4
"""As the mock broker gives each topic."""
RECORDS_A_PARTITION = 35_000
"""The mock broker drops what is past 5 MB."""
BLOCK = 1000
LEAST_RATIO, MOST_PERCENT, MOST_MEGABYTES = 0.5, 5, 150
MOCK = """
import sys, confluent_kafka
host = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
[broker] = host.list_topics().brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""
START = """
import sys, time, confluent_kafka
started = time.perf_counter()
from kvlog.kafka import Broker
with Broker(sys.argv[1]) as broker:
    client = confluent_kafka.Producer({"bootstrap.servers": broker.bootstrap_servers})
    assert client.list_topics("t").topics["t"].partitions
    print(time.perf_counter() - started)
    del client
"""


@contextlib.contextmanager
def mock_broker(_folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", MOCK], **pipes) as process:
        yield process.stdout.readline().strip()


@contextlib.contextmanager
def kvlog_broker(folder):
    with (
        tempfile.TemporaryDirectory(prefix="kvlog-bench-", dir=folder) as location,
        ServerProcess(location, "--partitions", PARTITIONS) as server,
    ):
        yield server.address


def produce(address, topics, values):
    """Idempotent and with acks=all, until the last record is confirmed."""
    settings = {"enable.idempotence": True, "delivery.report.only.error": True}
    failures = []
    settings |= {"bootstrap.servers": address, "on_delivery": lambda e, _: failures.append(e)}
    producer = Producer(settings | {"queue.buffering.max.messages": 0})
    for topic in topics:  # connecting, and getting a producer id, are not timed
        producer.list_topics(topic)
    producer.produce("warm-up", b"")
    producer.flush()
    started = time.perf_counter()
    for topic in topics:
        for at in range(0, len(values), BLOCK):
            partition = at // BLOCK % PARTITIONS
            for value in values[at : at + BLOCK]:
                producer.produce(topic, value, partition=partition)
    if producer.flush(120) or failures:
        raise RuntimeError(f"records were not confirmed: {failures[:1]}")
    return len(topics) * len(values) / (time.perf_counter() - started)


def consume(address, topics, values):
    # By default librdkafka pauses for a second when its queue is full, which would hide the broker.
    settings = {"bootstrap.servers": address, "group.id": "g", "fetch.queue.backoff.ms": 5}
    got, count = [], len(topics) * len(values)
    with contextlib.closing(Consumer(settings | {"fetch.wait.max.ms": 10})) as consumer:
        consumer.list_topics()
        started, deadline = time.perf_counter(), time.monotonic() + 120
        consumer.assign([TopicPartition(t, n, 0) for t in topics for n in range(PARTITIONS)])
        while len(got) < count and time.monotonic() < deadline:
            got += [each.value() for each in consumer.consume(min(1000, count - len(got)), 1)]
        seconds = time.perf_counter() - started
    if sorted(got) != sorted(values * len(topics)):
        raise RuntimeError("what was consumed is not what was produced")
    return count / seconds


def throughput(options):
    values = [b"%0100d" % number for number in range(PARTITIONS * RECORDS_A_PARTITION)]
    topics = [f"t{number}" for number in range(options.topics)]
    rates = {produce: [], consume: []}
    for turn in range(options.rounds):
        found = {}
        for broker in (mock_broker, kvlog_broker)[:: (-1) ** turn]:
            with broker(options.folder) as address:
                found[broker] = {work: work(address, topics, values) for work in rates}
        for work, pairs in rates.items():
            pairs.append((found[kvlog_broker][work], found[mock_broker][work]))
    for work, pairs in rates.items():
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios = sorted(own / mock for own, mock in pairs)
        ratio = statistics.median(ratios)
        print(
            f"{work.__name__}: {ours:,.0f} records a second, the mock broker {theirs:,.0f}; "
            f"ratio {ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
            f"target {LEAST_RATIO}: {verdict(ratio >= LEAST_RATIO)}"
        )


def idle(options):
    """Consumers with librdkafka's defaults, in groups of four on one topic of four partitions."""
    with contextlib.ExitStack() as running:
        location = running.enter_context(tempfile.TemporaryDirectory(dir=options.folder))
        server = running.enter_context(ServerProcess(location, "--partitions", PARTITIONS))
        address = {"bootstrap.servers": server.address}
        producer = Producer(address | {"log_level": 0})
        producer.list_topics("t")
        consumers = []
        for number in range(options.consumers):
            consumer = Consumer(address | {"group.id": f"g{number // PARTITIONS}"})
            consumers.append(running.enter_context(contextlib.closing(consumer)))
            consumer.subscribe(["t"])

        def settled():
            shares = [each.poll(0) or len(each.assignment()) for each in consumers]
            return shares == [1] * len(consumers)

        wait_for(settled, 120)
        time.sleep(2)  # for their first offsets
        before, started = cpu_seconds(server.process.pid), time.monotonic()
        time.sleep(options.seconds)
        percent = 100 * (cpu_seconds(server.process.pid) - before) / (time.monotonic() - started)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        megabytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
        for partition in range(PARTITIONS):  # to show that they were all waiting
            producer.produce("t", b"wake", partition=partition)
        producer.flush()
        if any((message := each.poll(30)) is None or message.error() for each in consumers):
            raise RuntimeError("an idle consumer did not get the next record")
    print(
        f"{options.consumers} idle consumers: {percent:.1f}% of a core and {megabytes:.0f} MB; "
        f"target under {MOST_PERCENT}% and {MOST_MEGABYTES} MB: "
        f"{verdict(percent < MOST_PERCENT and megabytes < MOST_MEGABYTES)}"
    )


def start(options):
    """What the pytest fixture does, in a new interpreter."""
    seconds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.folder) as location:
            seconds.append(float(subprocess.check_output([sys.executable, "-c", START, location])))
    print(
        f"start: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f}, from the import "
        f"to a first topic; target under 1 s: {verdict(max(seconds) < 1)}"
    )


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def verdict(met):
    return "met" if met else "MISSED"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kafka", description=__doc__)
    add = parser.add_argument
    add("--only", choices=["throughput", "idle", "start"])
    add("--rounds", type=int, default=5, help="of throughput and start (%(default)s)")
    add("--topics", type=int, default=6, help="each of 140,000 records (%(default)s)")
    add("--consumers", type=int, default=200, help="idle ones, a multiple of 4 (%(default)s)")
    add("--seconds", type=float, default=20, help="for which they idle (%(default)s)")
    add("--folder", type=Path, default="/var/tmp", help="on the disk to measure (%(default)s)")
    options = parser.parse_args()
    if min(options.rounds, options.topics, options.consumers, options.seconds) <= 0:
        parser.error("each number must be above 0")
    if options.consumers % PARTITIONS:
        parser.error(f"--consumers must be a multiple of {PARTITIONS}")
    if not options.folder.is_dir() or machine.file_system(options.folder) in ("tmpfs", "ramfs"):
        parser.error(f"{options.folder} is not a folder on a disk")
    print(f"kvlog is {'' if COMPILED else 'not '}compiled, on {os.cpu_count()} cores.")
    for case in throughput, idle, start:
        if options.only in (None, case.__name__):
            case(options)


if __name__ == "__main__":
    main()
