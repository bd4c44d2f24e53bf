"""Real processes on the public API, killed with SIGKILL at moments that nobody chooses."""

import collections
import itertools
import logging
import multiprocessing
import os
import random
import signal
import time

from kvlog import LogManager, ReadMarker
from tests.simulator.ledger import require
from tests.support.waiting import wait_for

_FORK = multiprocessing.get_context("fork")
_MARKER = ReadMarker.from_identifier_or_start("audit")
_ROLES = ("producers", "producers", "readers", "readers")
PATIENCE_SECONDS = 300  # only a hang takes this long, also on a busy machine
_GROUP = 3  # messages in a transaction


def _content(sender, number):
    return b"%d %d " % (sender, number) + b"." * (6000 if number % 23 == 0 else number * 37 % 200)


def _identify(content):
    sender, number = map(int, content.split()[:2])
    require(content == _content(sender, number), "invented a message")
    return sender, number


class _Round:
    """One log. Each process has a number, under which it counts what it has confirmed or read."""

    def __init__(self, folder, seed, kills):
        self.chance = random.Random(seed)
        self.location = f"{folder}/data"
        self.journal = f"{folder}/handled"
        self.options = {
            "partitions": 2,
            "timeslice": self.chance.choice([1, 3600]),
            "durable": seed % 2 == 0,
            "delete_when_read": seed % 3 == 0,
            "read_interval": 0.002,
            "read_batch_size": 20,
            "max_write_time": PATIENCE_SECONDS,
        }
        self.progress = _FORK.RawArray("q", kills + 2 * len(_ROLES))
        self.senders = []
        self._numbers = itertools.count()

    def start(self, role):
        number = next(self._numbers)
        if role == "producers":
            self.senders.append(number)
        process = _FORK.Process(target=self._work, args=(role, number), daemon=True)
        process.start()
        return process, number

    def _work(self, role, number):
        logging.getLogger("kvlog").disabled = True
        delay = 0.001 * (number % 2)
        log = LogManager(self.location).open_log("log", send_delay=delay, **self.options)
        if role == "readers":
            journal = os.open(self.journal, os.O_WRONLY | os.O_APPEND)

            def reader(message):
                os.write(journal, b"%7d %7d\n" % _identify(message.content))

            subscription = log.register_reader(_MARKER, reader)
            self.progress[number] = 1
            subscription.wait()
        for first in itertools.count(0, _GROUP):
            contents = [_content(number, first + index) for index in range(_GROUP)]
            with log.transaction(str(number)) as transaction:
                for content in contents:
                    transaction.add(content)
            self.progress[number] = first + _GROUP

    def check(self):
        with LogManager(self.location) as manager:
            log = manager.open_log("log", **self.options)
            stored = [_identify(message.content) for message in log.read()]
            last = []
            log.drain(_MARKER, lambda message: last.append(_identify(message.content)))
            require(log.status().markers["audit"].missed == 0, "files went before they were read")
        with open(self.journal) as journal:
            handled = [tuple(map(int, line.split())) for line in journal] + last
        firsts = list(dict.fromkeys(handled))
        require(set(stored) <= set(firsts), "the reader skipped a message")
        require(len(stored) == len(set(stored)), "a message is stored twice")
        require(self.options["delete_when_read"] or len(stored) == len(firsts), "lost a message")
        for sender in self.senders:
            numbers = [number for source, number in firsts if source == sender]
            require(numbers == list(range(len(numbers))), "a hole, or the wrong order")
            require(len(numbers) >= self.progress[sender], "lost a confirmed message")
            require(len(numbers) % _GROUP == 0, "only a part of a transaction")
        return sum(self.progress[sender] for sender in self.senders), len(handled) - len(firsts)


def kill_round(folder, seed, kills):
    """Kill at least `kills` producers and readers of one log, check it, and return the counts."""
    round_ = _Round(folder, seed, kills)
    chance, counts = round_.chance, collections.Counter()
    open(round_.journal, "w").close()
    running = {}

    def kill(place):
        process, _ = running.pop(place)
        process.kill()
        process.join()
        require(process.exitcode == -signal.SIGKILL, f"one of the {_ROLES[place]} failed")
        counts[f"SIGKILLs of {_ROLES[place]}"] += 1

    try:
        while counts.total() < kills:
            for place in sorted(set(range(len(_ROLES))) - set(running)):
                running[place] = round_.start(_ROLES[place])
            victim = chance.randrange(len(_ROLES))
            process, number = running[victim]
            if chance.random() < 0.8:  # otherwise it may die while it opens or recovers the log
                wait_for(
                    lambda p=process, n=number: round_.progress[n] or not p.is_alive(),
                    PATIENCE_SECONDS,
                )
            time.sleep(chance.uniform(0, 0.02))
            everyone = chance.random() < 0.1 or counts.total() >= kills - len(_ROLES)
            for place in list(running) if everyone else [victim]:
                kill(place)
    finally:
        for process, _ in running.values():
            process.kill()
            process.join()
    counts["messages confirmed amid SIGKILLs"], counts["messages repeated"] = round_.check()
    return counts
