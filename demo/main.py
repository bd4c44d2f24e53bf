"""Runs the demo, and says what it counted."""

import argparse
import contextlib
import itertools
import os
import secrets
import signal
import sys
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

from demo import files, roles
from demo.children import DemoError, child
from demo.roles import MARKER, PRODUCERS, Job
from kvlog import KvlogError, Log, LogManager

PARTITIONS, BUCKETS = 4, 2


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m demo",
        description="A process appends the lines of files to a log, and meanwhile forks three "
        "more that append through the same log. A reader is killed partway, and resumes. What "
        "arrived is compared with the files; exits 1 if they differ.",
    )
    files.add_argument(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--location", metavar="URL", help="by default, a temporary folder")
    where.add_argument("--cluster", action="store_true", help="start three NATS nodes to run on")
    options = parser.parse_args(arguments)
    paths, lines = files.chosen(parser, options.files)
    if str(options.location).lower().startswith("memory://"):
        parser.error("processes cannot share a memory:// location")

    try:
        with contextlib.ExitStack() as cleanup:
            former = signal.signal(signal.SIGTERM, signal.default_int_handler)
            cleanup.callback(signal.signal, signal.SIGTERM, former)
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvlog-demo-")))
            location = options.location or str(scratch / "data")
            if options.cluster:
                location = _start_cluster(scratch / "nats", cleanup)
            elif "://" not in location and not os.path.exists(location):
                cleanup.callback(_remove_if_empty, location)
            job = Job(
                location=location, log=f"demo-{secrets.token_hex(4)}", paths=paths, lines=lines
            )
            manager = cleanup.enter_context(LogManager(location))
            log = manager.open_log(job.log, partitions=PARTITIONS, buckets=BUCKETS)
            cleanup.callback(manager.delete_log, job.log)
            return 0 if _run(job, log, scratch) else 1
    except (DemoError, KvlogError, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _start_cluster(folder: Path, cleanup: contextlib.ExitStack) -> str:
    from tests.support.nats_cluster import NatsCluster

    try:
        cluster = NatsCluster(folder, nodes=3)  # type: ignore[no-untyped-call]
        url = cleanup.enter_context(cluster).url
    except RuntimeError as error:
        raise DemoError(str(error)) from None
    _say(f"Started three NATS nodes at {url}.")
    return f"{url}&lease=4"  # how long a killed reader keeps its lanes


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _run(job: Job, log: Log[bytes], scratch: Path) -> bool:
    _say(
        f"{PRODUCERS} processes append {job.lines:,} lines of {len(job.paths):,} "
        f"file{'s' * (len(job.paths) != 1)} to a log of {PARTITIONS} partitions and "
        f"{BUCKETS} buckets."
    )
    sent, write_seconds = _produce(job, log)
    before, read_seconds = _read_until_killed(job, scratch / "before")
    unread = log.status().markers[MARKER].lag
    _say(f"  Its marker had passed {sent - unread:,}. A new reader resumes from there.")
    after = _read_the_rest(job, scratch / "after")
    _say(f"  It read {len(after):,} messages.")

    found = files.compare(job.paths, before + after)
    _say("\nCompared with the files:")
    _say(f"  sent      {sent:>11,}")
    _say(f"  lost      {found.lost:>11,}")
    _say(f"  wrong     {found.wrong:>11,}")
    _say(f"  repeated  {found.repeated:>11,}  (read before the kill, but after the marker)")
    _say(f"  appended  {sent / write_seconds:>11,.0f}  messages a second, confirmed")
    _say(f"  read      {len(before) / read_seconds:>11,.0f}  messages a second, until the kill")
    if not found.ok or sent != job.lines:
        _say("FAILED: what arrived is not what the files hold.")
    elif len(after) != unread:
        _say("FAILED: the new reader did not resume from the marker.")
    else:
        _say("Every line arrived.")
        return True
    return False


def _produce(job: Job, log: Log[bytes]) -> tuple[int, float]:
    own, *others = [
        list(files.share(job.paths, min(500, job.batch_size), producer, PRODUCERS))
        for producer in range(PRODUCERS)
    ]
    _say(f"  The first has the log open, and forks the other {len(others)} while it writes.")
    started = time.perf_counter()
    adding = (log.add_many(messages, key) for key, messages in own)
    with contextlib.ExitStack() as running:
        confirmations: list[Future[int]] = []
        producers = []
        for blocks in others:
            confirmations += itertools.islice(adding, 1)  # not waited for: the fork may cut in
            producers.append(running.enter_context(child(roles.produce, log, blocks, fork=True)))
        confirmations += adding
        counts = [sum(confirmation.result() for confirmation in confirmations)]
        counts += [producer.report() for producer in producers]
        seconds = time.perf_counter() - started
    _say(f"  Confirmed: {' + '.join(f'{count:,}' for count in counts)}.")
    return sum(counts), seconds


def _read_until_killed(job: Job, journal: Path) -> tuple[list[bytes], float]:
    with child(roles.read, job, journal, job.lines // 2) as reader:
        reader.report()
        started = time.perf_counter()
        if reader.report() != "partway":
            raise DemoError("the reader reached the log's end before half the lines had arrived")
        seconds = time.perf_counter() - started
        reader.process.kill()
    if reader.process.exitcode != -signal.SIGKILL:
        raise DemoError("the reader ended before it was killed")
    arrived = files.lines_of(journal)
    _say(f"A reader is killed with SIGKILL after {len(arrived):,} messages.")
    return arrived, seconds


def _read_the_rest(job: Job, journal: Path) -> list[bytes]:
    with child(roles.read, job, journal, None) as reader:
        reader.report()
        reader.report()
    return files.lines_of(journal)


def _say(line: str) -> None:
    print(line, flush=True)
