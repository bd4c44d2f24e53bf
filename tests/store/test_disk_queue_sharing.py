"""DiskQueue among threads, processes and signals."""

import concurrent.futures
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import signal
import threading

import pytest

from kvlog_store.errors import LogClosedError, StoreBusyError
from kvlog_store.fs import disk
from kvlog_store.fs.locks import locked
from kvlog_store.queue import DiskQueue
from tests.support.waiting import wait_for

FORK = multiprocessing.get_context("fork")
EACH = 1500


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "queue.dq")


def record(sender, number):
    return b"%d %d " % (sender, number) + b"x" * (number * 37 % 300)


def give_and_take(queue, sender):
    taken = []
    for number in range(0, EACH, 3):
        queue.enqueue(record(sender, number))
        queue.enqueue_many([record(sender, number + 1), record(sender, number + 2)])
        taken += [queue.dequeue(), *queue.dequeue_many(1)]
    return taken


def assert_each_once_in_order(shares, senders):
    everything = [record(sender, number) for sender in range(senders) for number in range(EACH)]
    assert sorted(itertools.chain(*shares)) == sorted(everything)
    for share, sender in itertools.product(shares, range(senders)):
        numbers = [int(item.split()[1]) for item in share if item.startswith(b"%d " % sender)]
        assert numbers == sorted(numbers)


def in_processes(work, count):
    results, start = FORK.Queue(), FORK.Barrier(count)

    def run(index):
        start.wait()
        results.put(work(index))

    processes = [FORK.Process(target=run, args=(index,), daemon=True) for index in range(count)]
    for process in processes:
        process.start()
    shares = [results.get(timeout=60) for _ in processes]
    for process in processes:
        process.join()
    return shares


def test_threads_share_one_object(path):
    with DiskQueue(path) as queue, concurrent.futures.ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(give_and_take, [queue] * 4, range(4)))
        assert_each_once_in_order([*shares, queue.dequeue_many(4 * EACH)], 4)


def test_processes_create_it_at_once(path):
    def work(sender):
        with DiskQueue(path) as queue:
            return give_and_take(queue, sender)

    shares = in_processes(work, 6)
    with DiskQueue(path) as queue:
        assert_each_once_in_order([*shares, queue.dequeue_many(6 * EACH)], 6)
    assert os.listdir(os.path.dirname(path)) == ["queue.dq"]


def test_children_use_an_inherited_queue(path):
    with DiskQueue(path) as queue:
        shares = in_processes(lambda sender: give_and_take(queue, sender), 4)
        assert_each_once_in_order([*shares, queue.dequeue_many(4 * EACH)], 4)


def test_fork_while_a_thread_is_inside_a_call(path, monkeypatch):
    inside, forked = threading.Event(), threading.Event()
    with DiskQueue(path) as queue:
        with monkeypatch.context() as patch:
            patch.setattr(disk, "sync", lambda *_: (inside.set(), forked.wait()))
            thread = threading.Thread(target=queue.sync)
            thread.start()
            inside.wait()
        child = FORK.Process(target=queue.enqueue, args=(b"child",), daemon=True)
        child.start()
        forked.set()
        thread.join()
        child.join(30)
        assert queue.dequeue() == b"child"


def test_one_user_closes_and_another_goes_on(path):
    with DiskQueue(path) as staying:
        for number in range(60):
            staying.enqueue(record(0, number))
            with DiskQueue(path) as visiting:
                visiting.enqueue(record(1, number))
                assert visiting.dequeue() is not None
            assert len(staying) == number + 1
        assert staying.dequeue_many(99) == [record(s, n) for n in range(30, 60) for s in (0, 1)]


def test_a_held_lock_is_waited_for_and_never_overridden(path, monkeypatch):
    monkeypatch.setattr("kvlog_store.queue.locked._LOCK_TIMEOUT_SECONDS", 0.05)
    with DiskQueue(path) as queue:
        with locked(path, 1), pytest.raises(StoreBusyError, match="stayed locked"):
            queue.enqueue(b"refused")
        assert queue.dequeue() is None


def append_next(queue, chance):
    first = queue.num_items
    if chance.random() < 0.9:
        queue.enqueue(record(0, first))
    else:
        queue.enqueue_many(record(0, first + step) for step in range(40))


def assert_unbroken(queue):
    end, unread = queue.num_items, len(queue)
    assert queue.dequeue_many(end) == [record(0, number) for number in range(end - unread, end)]


def test_sigkill_at_any_moment(path):
    confirmed = FORK.RawValue("q", 0)

    def churn(seed):
        chance, queue = random.Random(seed), DiskQueue(path)
        while True:
            append_next(queue, chance)
            confirmed.value = queue.num_items
            queue.dequeue()

    with DiskQueue(path) as survivor:
        for seed in range(40):
            goal = survivor.num_items + 100
            child = FORK.Process(target=churn, args=(seed,), daemon=True)
            child.start()
            wait_for(lambda goal=goal: confirmed.value > goal)
            child.kill()
            child.join()
            with DiskQueue(path) if seed % 2 else contextlib.nullcontext(survivor) as queue:
                assert queue.num_items >= confirmed.value
                assert_unbroken(queue)


def test_keyboard_interrupt_at_any_moment(path):
    def work(_):
        chance = random.Random(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        gc.disable()  # a collection may run any callback in this thread, and swallow the interrupt
        with DiskQueue(path) as queue, DiskQueue(path) as other:
            for _ in range(3000):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-4))
                    while True:
                        append_next(queue, chance)
                        queue.dequeue()
                except KeyboardInterrupt:
                    assert_unbroken(chance.choice([queue, other]))
            return queue.num_items

    assert in_processes(work, 1)[0] > 0


def test_a_signal_handler_that_interrupts_a_call(path, monkeypatch):
    queue = DiskQueue(path)
    queue.enqueue(b"kept")

    def handler(*_):
        with pytest.raises(StoreBusyError, match="signal handler"):
            queue.enqueue(b"refused")
        queue.close()

    previous = signal.signal(signal.SIGUSR1, handler)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "sync", lambda *_: signal.raise_signal(signal.SIGUSR1))
        queue.sync()
    signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(LogClosedError):
        queue.dequeue()
    queue.close()
    with DiskQueue(path) as queue:
        assert queue.dequeue_many(9) == [b"kept"]
