import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import kvlog
from kvlog import LogManager, LogNotFoundError
from tests.support.logs import contents, drained
from tests.support.waiting import wait_for


def add(location, items, name="log", **options):
    with LogManager(location) as manager:
        log = manager.open_log(name, send_delay=0, **options)
        for item in items:
            log.add(item, key=item[:2], headers={"size": str(len(item))})


def stored(location, name="log"):
    with LogManager(location, read_only=True) as manager:
        return [
            (
                m.content,
                m.key,
                dict(m.headers),
                m.timestamp,
                m.sender_id,
                m.id,
                m.partition,
                m.bucket,
            )
            for m in manager.open_log(name).read()
        ]


def status(location, name="log"):
    with LogManager(location, read_only=True) as manager:
        return manager.open_log(name).status()


def read(location, marker="m", name="log"):
    with LogManager(location) as manager:
        return drained(manager.open_log(name), marker)


def notes(report):
    return " ".join(note for log in report.logs for note in log.notes)


def kept(location, name="log"):
    """The contents, or None without the log."""
    with contextlib.suppress(LogNotFoundError), LogManager(location, read_only=True) as manager:
        return contents(manager.open_log(name).read())
    return None


def lags(location, name="log"):
    """By marker, or None without the log."""
    with contextlib.suppress(LogNotFoundError):
        return {marker: each.lag for marker, each in status(location, name).markers.items()}
    return None


@contextlib.contextmanager
def open_log(location, name="log", **options):
    with LogManager(location) as manager:
        yield manager.open_log(name, **options)


@contextlib.contextmanager
def following(*arguments, **options):
    """Gives a future, which has the report once the block has ended."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(kvlog.copy, *arguments, stop=stop, **options)
        try:
            yield future
        finally:
            stop.set()
            if future.done():
                future.result()  # its error says more than that of a wait
    future.result()


def wait_until_kept(location, wanted, name="log"):
    wait_for(lambda: kept(location, name) == wanted)
