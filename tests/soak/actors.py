"""The soak's processes. To add one, write a function of a `User` and mark it with `@actor`.

An actor works until `user.steps` ends, which SIGTERM asks for. SIGINT raises in it wherever it is.
Either way its manager is then closed, and a new process takes its place.
"""

import asyncio
import atexit
import contextlib
import faulthandler
import functools
import os
import pathlib
import random
import signal
import sys
import time
import warnings

import attrs

from kvlog import Cursor, LaneLostError, ReadMarker, aio
from tests.soak.ledger import Ledger
from tests.soak.user import (
    EXPIRING_KEYS,
    GROUP,
    JOBS,
    KEYS,
    LONG_TIMEOUTS,
    PATIENCE,
    TIMED,
    User,
    unique,
)
from tests.support.logs import named
from tests.support.stores import store_of

EVERY_SIGNAL = ("SIGINT", "SIGTERM", "SIGKILL", "SIGSTOP")
_LEAST_ROW_BYTES = 11


@attrs.frozen
class Actor:
    function: object
    processes: int
    signals: tuple[str, ...]
    """It gets one of these at random. SIGSTOP is followed by SIGCONT."""
    interval: float
    """The mean time between its signals, in seconds."""
    forks: str
    """How `os.fork` forks there: a key of `FORKS`."""
    needs_folder: bool


ACTORS = {}


def actor(processes=1, signals=EVERY_SIGNAL, interval=1.5, forks="with hooks", needs_folder=False):
    def register(function):
        made = Actor(function, processes, signals, interval, forks, needs_folder)
        ACTORS[function.__name__] = made
        return function

    return register


def actor_of(name):
    return ACTORS[name.partition("#")[0]]


def keep_writing(user, logs):
    for _ in user.steps(0.02):
        user.write(user.random.choice(logs))


@actor(processes=2)
def producer(user):
    """Three threads write to every log, and so does a signal handler."""
    logs = user.open_all(**user.sending())
    signal.signal(signal.SIGVTALRM, lambda *_: user.stopping or user.add_in_a_handler(logs[0]))
    # However it is interrupted: once the interpreter's handlers are gone, the timer would kill it.
    atexit.register(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    for _ in range(2):
        user.in_thread(keep_writing, user, logs)
    keep_writing(user, logs)


@actor(processes=2, signals=("SIGTERM", "SIGKILL", "SIGSTOP"), interval=1)
def forgetter(user):
    """Two threads that wait for no future. SIGTERM ends it on the spot, as it does any script."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logs = user.open_all()

    def keep_adding():
        for _ in user.steps(0.01):
            add = user.random.choice([user.add_and_go_on] * 4 + [user.add_many_and_go_on])
            add(user.random.choice(logs))

    user.in_thread(keep_adding)
    keep_adding()


@actor(interval=3)
def forker(user):
    """Forks at any instant of its other threads' writing and reading."""
    logs = user.open_all(**user.sending())
    logs[0].register_reader(named(GROUP), user.reader(logs[0], GROUP))
    user.in_thread(keep_writing, user, logs)
    keep_forking(user, logs)


@actor(interval=3, forks="without kvlog's hooks")
def silent_forker(user):
    forker(user)


@actor(interval=3, forks="in C")
def master(user):
    """Forks as uWSGI's master does."""
    keep_forking(user, user.open_all(**user.sending()))


def keep_forking(user, logs):
    for _ in user.steps(0.2):
        user.add_and_go_on(logs[0])
        fork_a_writer(user, logs)
        user.did(f"forks {actor_of(user.name).forks}")


def fork_a_writer(user, logs):
    """The child writes a little or nothing, and leaves its last message to its exit."""
    seed = user.random.random()
    last, [content] = user.offer(logs[0])
    writes = user.random.choice([0, 1, 5])
    if (pid := os.fork()) == 0:
        signal.alarm(PATIENCE)
        user.after_fork(seed)
        for _ in range(writes):
            user.write(user.random.choice(logs))
        if writes:
            user.returned(logs[0], last, logs[0].add(content))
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
        log.register_reader(named(GROUP), user.reader(log, GROUP), concurrency=2)
        for log in user.open_all(read_batch_size=user.random.choice([10, 10_000]))
    ]
    keep_running(user, subscriptions)


def keep_running(user, subscriptions):
    for _ in user.steps(0.1):
        try:
            user.random.choice(subscriptions).wait(0)  # raises what has stopped it
        except TimeoutError:
            continue
        raise AssertionError("a subscription has ended by itself")


@actor(processes=2, interval=3)
def job_worker(user):
    """Runs the jobs of each order on threads."""

    def run(log, marker, message):
        with user.job(log, marker, message) as seconds:
            time.sleep(seconds)

    subscriptions, sizes = [], {name: user.random.choice([10, 10_000]) for name, _ in JOBS.values()}
    for marker, (name, _) in JOBS.items():
        log = user.open(name, read_batch_size=sizes[name])
        reader = functools.partial(run, log, marker)
        subscriptions.append(log.register_reader(named(marker), reader, **user.job_options(marker)))
    keep_running(user, subscriptions)


@actor(signals=("SIGTERM", "SIGKILL", "SIGSTOP"), interval=3)
def async_job_worker(user):
    """A member of the same groups, on an event loop."""

    async def run(log, marker, message):
        with user.job(log, marker, message) as seconds:
            await asyncio.sleep(seconds)

    async def main():
        async with aio.LogManager(user.location) as manager:
            subscriptions = []
            for marker, (name, _) in JOBS.items():
                log = await manager.open_log(name, **LONG_TIMEOUTS)
                reader, options = functools.partial(run, log, marker), user.job_options(marker)
                subscriptions.append(await log.register_reader(named(marker), reader, **options))
            for _ in user.steps(0):
                with contextlib.suppress(TimeoutError):
                    await user.random.choice(subscriptions).wait(0.1)
                    raise AssertionError("a subscription has ended by itself")

    asyncio.run(main())


@actor()
def consumer(user):
    """A member of the same groups, which commits all, a part or none of what it has polled."""
    consumers = [(log, log.consumer(named(GROUP))) for log in user.open_all()]
    for _ in user.steps(0.02):
        for log, member in consumers:
            limit = user.random.choice([1, 20, 1000])
            if not (messages := member.poll(limit, min_messages=min(5, limit), timeout=0.002)):
                continue
            user.saw(log, messages, GROUP)
            user.did("polls of a group's consumer")
            try:
                if (choice := user.random.random()) < 0.6:
                    member.commit()
                elif choice < 0.8:
                    member.commit(user.random.choice(messages))
            except LaneLostError:
                if user.in_folder:  # where lanes change hands only in a poll
                    raise


@actor(interval=3)
def scheduler(user):
    """Schedules jobs, now and then too many for a marker's record, and polls for them too."""
    log = user.open(TIMED, **user.sending())
    markers = store_of(log).markers
    with log.consumer(named(GROUP)) as member:
        for step, _ in enumerate(user.steps(0.1)):
            if step % 40 == 0:
                user.schedule(log, markers.inline_bytes // _LEAST_ROW_BYTES, 2)
            user.schedule(log, user.random.choice([1, 3]), user.random.choice([0, 0.05, 0.5, 2]))
            if any(record.progress.row_log for record in markers.load(GROUP)):
                user.did("polls with a row log")
            user.saw(log, member.poll(timeout=0), GROUP)
            try:
                member.commit()
            except LaneLostError:
                if user.in_folder:
                    raise


@actor(interval=3)
def follower(user):
    """Keeps its own place as a cursor's text, and goes on from there in each way."""
    log, name = user.open("kept"), f"cursor-{unique()}"
    text = str(log.cursor("start"))
    for _ in user.steps(0.2):
        with log.consumer(ReadMarker.from_cursor(Cursor.parse(text))) as member:
            user.saw(log, member.poll(user.random.randint(1, 50), timeout=0.05), name)
            cursor = member.cursor
        with user.catching_up(log, name):
            messages = list(log.read(after=cursor))
            user.saw(log, messages, name)
        text = str(functools.reduce(Cursor.after, messages, cursor))
        user.did("resumptions from a cursor")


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


@actor(processes=2, interval=3)
def counter(user):
    """Raises a counter by `expected_offset`, and repeats a series of adds by `idempotency_key`."""
    log = user.open("conditional", **user.sending())
    user.in_thread(keep_repeating, user, log)
    for _ in user.steps(0.02):
        last = user.get(log, "counter")
        count, offset = (int(last.headers["count"]), last.offset) if last else (0, -1)
        raised = user.put(log, "counter", count=count + 1, expected_offset=offset)
        user.did("conditional adds stored" if raised else "conditional adds in conflict")


def keep_repeating(user, log):
    """Like a pipeline that is not sure how far it had come, it starts a little way back."""
    for _ in user.steps(0.02):
        key = user.random.choice("abc")
        last = user.get(log, key)
        newest = int(last.headers["count"]) if last else 0
        for count in range(max(1, newest - user.random.randrange(3)), newest + 3):
            stored = user.put(log, key, count=count, idempotency_key=f"{key}{count}")
            user.did("idempotent adds stored" if stored else "idempotent adds repeated")


@actor(processes=2, interval=3)
def updater(user):
    """Changes, deletes and looks up keys of the compacted log, and is in its worker group."""
    log = user.open("compacted", **user.sending())
    log.register_reader(named(GROUP), user.reader(log, GROUP))
    user.in_thread(keep_looking_up, user, log, KEYS)
    for _ in user.steps(0.01):
        user.put(log, skewed(user.random, KEYS), deleted=user.random.random() < 0.3)


def skewed(chance, keys):
    """The later keys are seldom written, so that their messages grow old."""
    return chance.choices(keys, [1 / n**2 for n in range(1, len(keys) + 1)])[0]


def keep_looking_up(user, log, keys):
    for _ in user.steps(0.03):
        user.random.choice([user.get, user.read_key])(log, user.random.choice(keys))


@actor(processes=2, interval=3)
def repeater(user):
    """Sends the changes of the last seconds over and over, to a log that compacts and expires."""
    log = user.open("expiring")
    log.register_reader(named(GROUP), user.reader(log, GROUP))
    user.in_thread(keep_looking_up, user, log, EXPIRING_KEYS)
    for _ in user.steps(0.02):
        number = int(time.time() * 50) - user.random.choice([0, user.random.randrange(200)])
        chance, name = random.Random(number), f"change-{number}"
        key, deleted = skewed(chance, EXPIRING_KEYS), chance.random() < 0.3
        user.put(log, key, deleted=deleted, name=name, idempotency_key=name)
        if user.in_folder and user.random.random() < 0.05:
            log.compact()


@actor(interval=3)
def tabulator(user):
    """Keeps a table of the expiring log by a cursor, and reads the compacted one afresh."""
    expiring, compacted = user.open("expiring"), user.open("compacted")
    table, cursor = {}, expiring.cursor("start")
    for _ in user.steps(0.6):
        cursor = user.update_table(expiring, EXPIRING_KEYS, table, cursor)
        if user.in_folder:
            user.update_table(compacted, KEYS, {}, compacted.cursor("start"))


@actor(interval=1, needs_folder=True)
def remover(user):
    """Compacts and erases all the time, so that it is often stopped in the midst of that."""
    log = user.open("compacted")
    for _ in user.steps(0.1):
        if log.compact().messages:
            user.did("compactions that removed messages")
        user.erase(log, user.random.choice(KEYS))
        secret = os.urandom(6).hex()
        user.put(log, secret)
        user.erase(log, secret)
        for path in files_with(pathlib.Path(user.location, "compacted.kvlog"), secret.encode()):
            user.record("failed", why=f"{path} holds the erased key {secret}")


def files_with(folder, data):
    for parent, _, names in os.walk(folder):
        for path in (pathlib.Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if data in path.read_bytes():
                    yield path


def main(location, ledger, name, seed):
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # shows where a stuck process is, and ends it
    user = User(location, Ledger(ledger), name, seed)

    def interrupt(*_):
        if not user.stopping:
            user.stopping = user.interrupted = True
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, lambda *_: setattr(user, "stopping", True))
    with user.reporting():
        try:
            os.write(1, b"ready\n")
            actor_of(name).function(user)
            user.stopping = True
        except KeyboardInterrupt:
            user.did("interrupts caught")
    with user.reporting():
        user.close()
