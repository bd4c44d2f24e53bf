"""Fresh interpreters, with kills, forks, threads, signals and compaction beside each other."""

import contextlib
import itertools
import random

import pytest

import kvlog
from tests.keys.verbs import numbers, open_log
from tests.support.nats_cluster import NatsCluster
from tests.support.processes import run, running
from tests.support.waiting import wait_for

COUNTER = """
    with LogManager(sys.argv[1]) as manager, open(sys.argv[2], "a", buffering=1) as confirmed:
        log = manager.open_log("log", create=False)
        while True:
            last = log.get("counter")
            value, offset = (int(last.content), last.offset) if last else (0, -1)
            log.add(b"noise", f"other-{value % 50}")
            try:
                log.add(b"%d" % (value + 1), "counter", expected_offset=offset).result()
            except ConflictError:
                continue
            print(value + 1, file=confirmed)
"""


class Counters:
    """Four processes that raise one counter."""

    def __init__(self, location, folder, stack):
        self._start = lambda n: stack.enter_context(running(COUNTER, location, self.reports[n]))
        self.reports = [folder / f"confirmed-{n}" for n in range(4)]
        for report in self.reports:
            report.touch()
        self.processes = list(map(self._start, range(4)))

    def confirmed(self, reports=None):
        return [int(line) for r in reports or self.reports for line in r.read_text().split()]

    def wait_for_counts(self, count, by=range(4)):
        reports = [self.reports[n] for n in by]
        goal = len(self.confirmed(reports)) + count

        def have_counted():
            assert [process.poll() for process in self.processes] == [None] * 4
            return len(self.confirmed(reports)) >= goal

        wait_for(have_counted, 90)

    def kill_and_replace(self, n):
        self.processes[n].kill()
        self.processes[n].wait()
        self.processes[n] = self._start(n)

    def check(self, log):
        for process in self.processes:
            process.kill()
            process.wait()
        stored, confirmed = numbers(log.read(key="counter")), self.confirmed()
        assert stored == list(range(1, len(stored) + 1))
        assert stored == numbers(m for m in log.read() if m.key == b"counter")
        assert len(confirmed) == len(set(confirmed))
        assert set(confirmed) <= set(stored)


def test_a_counter_has_no_gap_and_no_repeat_through_kills(folder, tmp_path):
    with open_log(folder) as log, contextlib.ExitStack() as stack:
        counters, chance = Counters(folder, tmp_path, stack), random.Random(1)
        for _ in range(8):
            counters.wait_for_counts(1, by=[victim := chance.randrange(4)])
            counters.kill_and_replace(victim)
        counters.wait_for_counts(100)
        counters.check(log)


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("nats_program")
@pytest.mark.long
def test_a_counter_has_no_gap_and_no_repeat_through_a_failover(tmp_path):
    with NatsCluster(tmp_path / "nats", 3, sync=True) as cluster, contextlib.ExitStack() as stack:
        log = stack.enter_context(open_log(cluster.url))
        counters = Counters(cluster.url, tmp_path, stack)
        counters.wait_for_counts(30)
        counters.kill_and_replace(0)
        [lane] = [stream for name, stream in cluster.streams().items() if name.endswith("_0")]
        cluster.kill(int(lane["cluster"]["leader"][-1]))
        counters.wait_for_counts(30)
        counters.check(log)


@pytest.mark.parametrize("fork_hooks", [True, False])
def test_forked_children_and_their_threads_store_each_message_once(folder, fork_hooks):
    code = """
        import threading, warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        log = LogManager(sys.argv[1]).open_log("log", partitions=2, send_delay=0)
        def add_all():
            for n in range(60):
                added = log.add(b"%d" % n, f"k{n % 5}", idempotency_key=str(n))
                assert added.result().content == b"%d" % n
        log.add(b"0", "k0", idempotency_key="0")
        log.get("k0")
        children = []
        for _ in range(3):
            if (pid := os.fork()) == 0:
                threads = [threading.Thread(target=add_all) for _ in range(2)]
                [thread.start() for thread in threads]
                add_all()
                [thread.join() for thread in threads]
                os._exit(log.get("k4").content != b"59")
            children.append(pid)
        add_all()
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 3
    """
    assert run(code, folder, fork_hooks=fork_hooks).stderr == ""
    with open_log(folder) as log:
        assert sorted(numbers(log.read())) == list(range(60))


def test_interrupts_at_any_moment_spoil_no_condition_and_no_lookup(folder):
    code = """
        import random
        class Interrupt(BaseException):
            pass
        def interrupt(*_):
            raise Interrupt
        signal.signal(signal.SIGALRM, interrupt)
        import gc
        gc.disable()  # a collection may run any callback in this thread, and swallow the interrupt
        with LogManager(sys.argv[1]) as manager:
            log, chance = manager.open_log("log", durable=False), random.Random(1)
            n, offset, interrupts = 0, -1, 0
            while interrupts < 400 or n <= 50:
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                    while True:
                        conditions = {"expected_offset": offset, "idempotency_key": str(n)}
                        added = log.add(b"%d" % n, "a", **conditions)
                        assert log.get("a") == added.result()
                        n, offset = n + 1, added.result().offset
                except Interrupt:
                    interrupts += 1
            log.flush()
            found = [int(message.content) for message in log.read(key="a")]
            assert found == list(range(len(found))) and len(found) - n in (0, 1)
    """
    run(code, folder)


def test_readers_see_every_key_beside_writers_compaction_and_erasing(folder):
    writer = """
        log = LogManager(sys.argv[1]).open_log("log")
        for n in range(1, 10**9):
            for key in range(20):
                log.add(b"%d" % n + b" " * 300, f"k{key}")
            log.add(b"0", "erased").result()
    """
    upkeep = """
        log = LogManager(sys.argv[1]).open_log("log")
        while True:
            log.compact()
            log.erase("erased")
            print(flush=True)
    """
    reader = """
        import collections, select
        with LogManager(sys.argv[1], read_only=True) as manager:
            log, seen = manager.open_log("log"), collections.Counter()
            consumer = log.consumer(ReadMarker.from_start())
            offset = -1
            while not select.select([sys.stdin], [], [], 0)[0]:
                for key in ("k0", "k19"):
                    assert (value := int(log.get(key).content)) >= seen[key]
                    seen[key] = value
                    assert int(list(log.read(key=key))[-1].content) >= value
                assert len({message.key for message in log.read()} - {b"erased"}) == 20
                for message in consumer.poll(timeout=0):
                    assert message.offset > offset
                    offset = message.offset
                assert consumer.missed == 0
                assert not (damage := verify(sys.argv[1]).damage), damage
                print(flush=True)
    """
    with open_log(folder, compact=True, timeslice=0.05) as log:
        for key in range(20):
            log.add(b"0", f"k{key}")
    with running(writer, folder) as writing, running(reader, folder) as reading:
        for _ in range(3):
            with running(upkeep, folder) as rewriting:  # and then it is killed
                for process in itertools.islice(itertools.cycle([rewriting, reading]), 30):
                    assert process.stdout.readline() == "\n"
        print(file=reading.stdin, flush=True)
        assert (reading.wait(60), writing.poll()) == (0, None)
    with open_log(folder) as log:
        log.erase("erased")
        log.compact()
        assert log.status().messages == len(list(log.read())) == 20
    assert kvlog.verify(folder).ok
