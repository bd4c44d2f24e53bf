"""The soak's processes. To add one, write a function of a `User` and mark it with `@actor`.

An actor works until `user.steps` ends, which SIGTERM asks for. SIGINT raises in it wherever it is.
Either way its manager is then closed, and a new process takes its place.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import warnings

import attrs

from tests.soak.ledger import Ledger
from tests.soak.user import GROUP, PATIENCE, User, marker_named, unique

EVERY_SIGNAL = ("SIGINT", "SIGTERM", "SIGKILL", "SIGSTOP")


@attrs.frozen
class Actor:
    function: object
    processes: int
    signals: tuple[str, ...]
    """It gets one of these at random. SIGSTOP is followed by SIGCONT."""
    interval: float
    """The mean time between its signals, in seconds."""


ACTORS = {}


def actor(processes=1, signals=EVERY_SIGNAL, interval=1.5):
    def register(function):
        ACTORS[function.__name__] = Actor(function, processes, signals, interval)
        return function

    return register


def keep_writing(user, logs):
    for _ in user.steps(0.02):
        user.write(user.random.choice(logs))


@actor(processes=2)
def producer(user):
    """Three threads write to every log, and so does a signal handler."""
    logs = user.open_all(send_delay=user.random.choice([0.001, 0.005, 0.05]))
    signal.signal(signal.SIGVTALRM, lambda *_: user.stopping or user.add_and_go_on(logs[0]))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    for _ in range(2):
        user.in_thread(keep_writing, user, logs)
    try:
        keep_writing(user, logs)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@actor(interval=3)
def forker(user):
    """Forks at any instant of its other threads' writing and reading."""
    logs = user.open_all()
    logs[0].register_reader(marker_named(GROUP), user.reader(logs[0], GROUP))
    user.in_thread(keep_writing, user, logs)
    for _ in user.steps(0.2):
        fork_a_writer(user, logs, os.fork)
        user.did("forks with hooks")


@actor(interval=3)
def hookless_forker(user):
    """Forks in C, as uWSGI does. Python survives that only while no other thread is busy."""
    logs = user.open_all(send_delay=600)
    for _ in user.steps(0.2):
        user.add(user.random.choice(logs))
        user.add_and_go_on(logs[0])
        fork_a_writer(user, logs, ctypes.PyDLL(None).fork)
        user.did("forks without hooks")


def fork_a_writer(user, logs, fork):
    """The child writes a little or nothing, and leaves its last message to its exit."""
    seed = user.random.random()
    last, [content] = user.offer(logs[0])
    writes = user.random.choice([0, 1, 5])
    if (pid := fork()) == 0:
        signal.alarm(PATIENCE)
        user.after_fork(seed)
        for _ in range(writes):
            user.write(user.random.choice(logs))
        if writes:
            logs[0].add(content)
        sys.exit()
    user.write(user.random.choice(logs))
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        user.record("failed", why=f"{user.name}'s child {pid} ended with status {status}")
    elif writes:
        user.record("confirmed", names=last)


@actor(processes=2)
def subscriber(user):
    """A member of each log's worker group."""
    subscriptions = [
        log.register_reader(marker_named(GROUP), user.reader(log, GROUP), concurrency=2)
        for log in user.open_all(read_batch_size=user.random.choice([10, 10_000]))
    ]
    for _ in user.steps(0.1):
        try:
            user.random.choice(subscriptions).wait(0)  # raises what has stopped it
        except TimeoutError:
            continue
        raise AssertionError("a subscription has ended by itself")


@actor(processes=2, signals=("SIGSTOP",) * 50 + ("SIGKILL",), interval=0.01)
def trimmer(user):
    """Trims all the time, so that it is often paused between deciding and removing."""
    logs = [*user.open_all(), *[user.open("quiet")] * 50]
    for _ in user.steps(0):
        if user.random.choice(logs).trim().messages:
            user.did("trims that removed messages")


@actor(interval=4)
def newcomer(user):
    """New markers beside busy producers and a worker group."""
    log = user.open("queue")
    for _ in user.steps(0.5):
        with new_marker(user, log):
            user.pause(0.5)


@actor(interval=4)
def quick_newcomer(user):
    """New markers on a log whose only other marker passes each message at once."""
    log = user.open("quiet")
    for _ in user.steps(0.1):
        with new_marker(user, log):
            user.catch_up(log, GROUP)
            user.pause(0.3)


@contextlib.contextmanager
def new_marker(user, log):
    """Create a marker and add a message. After the block, read it and delete the marker."""
    user.create_marker(log, f"{user.name}-{unique()}")
    user.add(log)
    user.did("new markers")
    yield
    for marker in log.marker_names():
        if marker.startswith(user.name):  # also those that a killed predecessor has left
            user.catch_up(log, marker)
            log.delete_marker(marker)


def main(location, ledger, name, seed):
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # shows where a stuck process is, and ends it
    user = User(location, Ledger(ledger), name, seed)

    def interrupt(*_):
        if not user.stopping:
            user.stopping = True
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, lambda *_: setattr(user, "stopping", True))
    with user.reporting():
        try:
            os.write(1, b"ready\n")
            ACTORS[name.partition("#")[0]].function(user)
            user.stopping = True
        except KeyboardInterrupt:
            user.did("interrupts caught")
    with user.reporting():
        user.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
