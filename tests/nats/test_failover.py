"""Four producers and a group of three workers on three nodes, while things fail.

KVLOG_FAILOVER_ROUNDS=N repeats the failures N times, and also freezes each node in turn.
"""

import collections
import os
import signal

import pytest

from kvlog import LogManager, StoreError
from tests.support.processes import running
from tests.support.waiting import wait_for

ROUNDS = int(os.environ.get("KVLOG_FAILOVER_ROUNDS", "1"))

PRODUCER = """
    import select
    url, name, report = sys.argv[1:]
    with LogManager(url, sender_id=name) as manager, open(report, "w", buffering=1) as confirmed:
        log = manager.open_log("orders", create=False)
        n = 0
        while not select.select([sys.stdin], [], [], 0.01)[0]:
            batch = {}
            for n in range(n + 1, n + 11):
                padding = " " * (700_000 if n % 1000 == 0 else 80)
                batch[n] = log.add(f"{name}:{n}{padding}".encode(), key=str(n % 17))
            for number, future in batch.items():
                try:
                    future.result()
                    print(f"{name}:{number}", file=confirmed)
                except StoreError as error:
                    with open(report + ".errors", "a") as errors:
                        print(f"{name}:{number} {error}", file=errors)
"""

WORKER = """
    import logging, threading
    url, report = sys.argv[1:]
    logging.basicConfig(filename=report + ".log")
    freeze = threading.Event()

    def handle(message):
        print(message.content.strip().decode(), file=handled)
        if freeze.is_set():
            freeze.clear()
            subscription.close()
            os.kill(os.getpid(), signal.SIGSTOP)

    with open(report, "w", buffering=1) as handled, LogManager(url) as manager:
        log = manager.open_log("orders", create=False)
        subscription = log.register_reader(ReadMarker.from_identifier_or_start("billing"), handle)
        if sys.stdin.readline() == "freeze\\n":
            freeze.set()
            subscription.wait()
"""


def tell(process, line):
    print(line, file=process.stdin, flush=True)


def finish(processes):
    for process in processes:
        tell(process, "stop")
    assert [process.wait(60) for process in processes] == [0] * len(processes)


def wait_for_flow(reports):
    """Until each of these processes has done some more."""
    sizes = {report: report.stat().st_size for report in reports}
    wait_for(lambda: all(r.stat().st_size > size + 1000 for r, size in sizes.items()), 90)


def lose_a_node(cluster, node):
    cluster.kill(node)
    wait_for(cluster.has_leader, 60)


def lines(reports):
    return {line for report in reports for line in report.read_text().splitlines()}


@pytest.mark.timeout(300 * ROUNDS)
@pytest.mark.long
def test_nothing_is_lost_doubled_or_reordered(own_server, cleanup, tmp_path):
    cluster = own_server(3)
    # Shorter than an election, so that each failover also moves lanes between workers.
    url = f"{cluster.url}&lease=3"
    log = cleanup.enter_context(LogManager(url)).open_log("orders", partitions=3, buckets=2)
    hasty = cleanup.enter_context(LogManager(url)).open_log("hasty", max_write_time=1)
    confirmed = [tmp_path / f"p{n}" for n in range(4)]
    handled = [tmp_path / f"w{n}" for n in range(3)]
    for report in confirmed + handled:
        report.touch()
    producers = [cleanup.enter_context(running(PRODUCER, url, r.name, r)) for r in confirmed]
    workers = [cleanup.enter_context(running(WORKER, url, report)) for report in handled]
    wait_for_flow(confirmed + handled)

    for _ in range(ROUNDS):
        for node in cluster.nodes:
            lose_a_node(cluster, node)
            wait_for_flow(confirmed + handled)
            cluster.start(node)
            if ROUNDS > 1:
                cluster.pause(node)
                wait_for_flow(confirmed + handled)
                cluster.resume(node)
                cluster.start()

        cluster.kill()
        with pytest.raises(StoreError, match=r"gave up on nats://.* after 1 s: no server"):
            hasty.add(b"while down").result(timeout=5)
        cluster.start()
        wait_for_flow(confirmed + handled)
        assert hasty.add(b"back").result().content == b"back"

    # One worker freezes in a callback. When it wakes, it tries to save and then ends.
    def marker():
        return log.status().markers["billing"]

    stale = workers.pop()
    tell(stale, "freeze")
    assert os.WIFSTOPPED(os.waitpid(stale.pid, os.WUNTRACED)[1])
    wait_for(lambda: len(marker().owners) == 2)
    wait_for_flow(confirmed + handled[:2])
    finish(producers)
    wait_for(lambda: marker().lag == 0, 60)
    finish(workers)
    before, warnings = marker(), tmp_path / "w2.log"
    takeovers = warnings.read_text().count("taken over")
    stale.send_signal(signal.SIGCONT)
    assert stale.wait(60) == 0
    assert warnings.read_text().count("taken over") > takeovers
    assert marker() == before

    stored, by_sender_and_lane = [], collections.defaultdict(list)
    for message in log.read():
        stored.append(message.content.strip().decode())
        sender, number = stored[-1].split(":")
        by_sender_and_lane[sender, message.partition, message.bucket].append(int(number))
    assert len(stored) == len(set(stored)) == log.status().messages
    # Every outage here is shorter than `max_write_time`.
    assert lines(tmp_path.glob("*.errors")) == set()
    assert lines(confirmed) == set(stored) == lines(handled)
    assert len(by_sender_and_lane) == 4 * 6
    assert all(numbers == sorted(numbers) for numbers in by_sender_and_lane.values())
    assert [message.content for message in hasty.read()] == [b"back"] * ROUNDS

    def lane_states(node):
        streams = sorted(cluster.streams(node).items())
        return str([s["state"] for name, s in streams if name[-1].isdigit()])

    wait_for(lambda: len(set(map(lane_states, cluster.nodes))) == 1)
    print(f"{len(stored)} stored")
